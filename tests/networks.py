"""Models as users write them."""

import math
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def small(input_shape, outputs):
    return nn.Sequential(nn.Linear(input_shape[0], 4), nn.Tanh(), nn.Linear(4, outputs))


def small_double(input_shape, outputs):
    return small(input_shape, outputs).double()


def normalised(input_shape, outputs, dropout=0.2, momentum=0.1):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(input_shape), 8),
        nn.BatchNorm1d(8, momentum=momentum),
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(8, outputs),
    )


class Awkward(nn.Module):
    """Everything that has tripped a trainer that runs modules on weights of its own."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.frozen = nn.Linear(math.prod(input_shape), 6).requires_grad_(False)
        self.first, self.second, self.unused = (nn.Linear(6, 6) for _ in range(3))
        self.second.weight = self.first.weight
        self.alias = self.first
        self.frozen_norm = nn.BatchNorm1d(6).eval()
        self.recurrent = nn.GRU(3, 4, batch_first=True)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1))
        self.register_buffer("floor", torch.tensor(-math.inf))

    def forward(self, x):
        x = self.frozen_norm(self.first(self.frozen(x.mul_(2).flatten(1))))
        x = checkpoint(lambda x: self.second(x).tanh(), x, use_reentrant=False).clamp(min=self.floor)
        return self.head(self.recurrent(x.view(-1, 2, 3))[0][:, -1]).squeeze()


def gated(input_shape, outputs):
    """Takes its time while the working folder has a file named crawl."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), outputs))
    network.register_forward_pre_hook(lambda *_: time.sleep(0.02 * Path("crawl").exists()))
    return network


def plain_gan(input_shape, outputs, latent_size):
    """With no BatchNorm."""
    size = math.prod(input_shape)
    generator = nn.Sequential(nn.Linear(latent_size, size), nn.Tanh(), nn.Unflatten(1, input_shape))
    return nn.ModuleDict({"generator": generator, "discriminator": nn.Sequential(nn.Flatten(), nn.Linear(size, 1))})


def upsampling(input_shape, outputs):
    """On a GPU, the usual backward pass of the second layer adds in whatever order its threads arrive."""
    layers = [nn.Conv2d(input_shape[0], 8, 3), nn.Upsample(scale_factor=2.5, mode="bilinear"), nn.Tanh()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, outputs))


class Tokens(nn.Module):
    """A pass rescales, in place, the embedding of each token that it sees."""

    def __init__(self, input_shape, outputs, frozen=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 8, max_norm=0.5), nn.Linear(8, outputs)
        self.embedding.requires_grad_(not frozen)

    def forward(self, tokens):
        return self.head(self.embedding(tokens.long()).mean(1))


def spectral(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(input_shape[0], outputs)))


class Centred(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(math.prod(input_shape), outputs)
        self.register_buffer("centre", torch.zeros(math.prod(input_shape)))

    def forward(self, inputs):
        if self.training:
            self.centre.lerp_(inputs.flatten(1).mean(0), 0.1)
        return super().forward(inputs.flatten(1) - self.centre)
