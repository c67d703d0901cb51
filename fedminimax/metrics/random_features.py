"""A feature network that is the same everywhere, and needs neither data nor a download: untrained convolutions."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedminimax.utils.randomness import borrowed_generators

SIDE, WIDTHS, FEATURES = 32, (16, 32, 64), 128
SEED = 0


class RandomFeatures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, channels = nn.Sequential(), 3
        with borrowed_generators(SEED, torch.device("cpu")):
            for width in WIDTHS:
                self.body.extend([nn.Conv2d(channels, width, 3, 2, 1, bias=False), nn.ReLU()])
                channels = width
            values = channels * (SIDE >> len(WIDTHS)) ** 2
            self.body.extend([nn.Flatten(), nn.Linear(values, FEATURES, bias=False)])
        # NumPy guarantees RandomState's stream for ever, and PyTorch's differs between processors.
        draws = np.random.RandomState(SEED)
        for weight in self.requires_grad_(False).parameters():
            signs = 2 * draws.randint(2, size=weight.shape, dtype=np.int64) - 1
            weight.copy_(torch.from_numpy(signs * math.sqrt(2 / weight[0].numel())))  # He's scale keeps the variance.

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, and no logits, since the network knows no classes."""
        resized = functional.interpolate(pixels / 127.5 - 1, (SIDE, SIDE), mode="bilinear", antialias=True)
        features = self.body(resized.expand(-1, 3, -1, -1))
        return features, features[:, :0]
