"""The built-in GANs for tables, points and signals. Their generators end without an activation."""

import math

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
# A mixture's means move this factor, squared, as fast as other weights, since each has a small part of the samples.
PACE_OF_MEANS = 2
# In radians for a deviation of the data.
FREQUENCIES = (1, 3, 9, 27)
AMPLITUDE = 4
# What a generator's last layer starts with lingers as jitter, so it starts small.
FIRST_OUTPUTS = 0.1


def dense_gan(input_shape: Shape, outputs: int, latent_size: int, width: int = 128) -> nn.Module:
    size = math.prod(input_shape)
    generator = nn.Sequential(*_dense(latent_size, width, size, FIRST_OUTPUTS), nn.Unflatten(1, input_shape))
    return _pair(generator, nn.Sequential(nn.Flatten(), *_dense(size, 2 * width, outputs, last_scale=1)))


def point_gan(input_shape: Shape, outputs: int, latent_size: int, width: int = 48) -> nn.Module:
    (size,), classes = input_shape, outputs if outputs > 1 else 0
    return _pair(Mixture(latent_size, classes, size), Waves(size, width, outputs))


class Component(nn.Module):
    """It marks the largest of the noise values, among the components of the sample's class."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, latent: Tensor) -> Tensor:
        noise, classes = latent[..., : self.count], latent[..., self.count :]
        marks = torch.zeros_like(noise).scatter(-1, noise.argmax(-1, keepdim=True), 1)
        return (classes[..., None] * marks[..., None, :]).flatten(-2) if classes.shape[-1] else marks


class Spread(nn.Module):
    """It turns many uniform noise values into a few that are nearly normal, by their cosine transform.

    A network that learnt this would learn to give a constant, and leave each component a single point.
    """

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.count, self.size = count, size

    def forward(self, latent: Tensor) -> Tensor:
        places, frequencies = (
            torch.arange(n, dtype=latent.dtype, device=latent.device) for n in (self.count, self.size)
        )
        waves = (math.pi / self.count * torch.outer(places + 0.5, frequencies + 1)).cos()
        return latent[..., : self.count] @ waves * math.sqrt(6 / self.count)


class Mixture(nn.Module):
    """A generator with a component for each noise value.

    A continuous map of the noise would have to leave a trail of points between any two modes.
    """

    def __init__(self, latent_size: int, classes: int, size: int) -> None:
        super().__init__()
        components = (latent_size - classes) * max(1, classes)
        self.component = Component(latent_size - classes)
        self.means, self.log_scales = nn.Linear(components, size, bias=False), nn.Linear(components, size)
        self.spread = Spread(latent_size - classes, size)
        nn.init.normal_(self.means.weight, std=1 / PACE_OF_MEANS)
        nn.init.zeros_(self.log_scales.weight)
        nn.init.constant_(self.log_scales.bias, -1)

    def forward(self, latent: Tensor) -> Tensor:
        marks = self.component(latent)
        return PACE_OF_MEANS * self.means(marks) + self.log_scales(marks).exp() * self.spread(latent)


class Waves(nn.Module):
    """A discriminator on sines of several frequencies, which can tell a narrow mode from a broad one."""

    def __init__(self, size: int, width: int, outputs: int) -> None:
        super().__init__()
        self.phases = nn.ModuleList(nn.Linear(size, width) for _ in FREQUENCIES)
        self.logits = nn.Linear(width * len(FREQUENCIES), outputs)
        self.amplitudes = [AMPLITUDE / frequency / math.sqrt(width) for frequency in FREQUENCIES]
        for layer, frequency in zip(self.phases, FREQUENCIES, strict=True):
            assert isinstance(layer, nn.Linear)
            nn.init.normal_(layer.weight, std=frequency / math.sqrt(size))
            nn.init.uniform_(layer.bias, 0, 2 * math.pi)

    def forward(self, points: Tensor) -> Tensor:
        waves = [amplitude * layer(points).sin() for layer, amplitude in zip(self.phases, self.amplitudes, strict=True)]
        return self.logits(torch.cat(waves, 1))


def _pair(generator: nn.Module, discriminator: nn.Module) -> nn.Module:
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})


def _dense(inputs: int, width: int, outputs: int, last_scale: float) -> nn.Sequential:
    first, second, last = nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)
    # PyTorch's own weights shrink the signal at each layer, which would leave the network nearly linear.
    for layer in (first, second):
        nn.init.kaiming_normal_(layer.weight, a=0.2)
    last.weight.data *= last_scale
    return nn.Sequential(first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), last)
