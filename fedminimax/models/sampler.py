"""Drawing images, points or signals from a generator, with or without classes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedminimax.models.false_warnings import without_gradients
from fedminimax.utils.capacity import check_memory
from fedminimax.utils.memory import upload
from fedminimax.utils.meter import metered
from fedminimax.utils.randomness import stream

IMAGES_PER_PASS = 250


def generator_input(noise: Tensor, labels: Tensor, classes: int) -> Tensor:
    """A conditional generator gets the one-hot class after its noise. `classes` is 0 for an unconditional one."""
    return torch.cat([noise, functional.one_hot(labels, classes).to(noise.dtype)], -1) if classes else noise


def as_pixels(images: Tensor) -> Tensor:
    """From [−1, 1] to bytes."""
    return images if images.dtype == torch.uint8 else ((images + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


@dataclass(frozen=True)
class Sampler:
    generator: nn.Module
    latent_size: int
    # The training rows in each class. Empty for an unconditional generator.
    class_sizes: tuple[int, ...]

    def images(self, labels: Tensor, seed: int) -> Callable[[slice], Tensor]:
        """An image of bytes for each label, computed a slice at a time. The same seed gives the same noise."""
        check_memory(f"the noise for {len(labels):,} images", 4 * len(labels) * self.latent_size, "Draw fewer.")
        noise = stream(seed, "samples").random((len(labels), self.latent_size), dtype=np.float32) * 2 - 1
        weight = next(self.generator.parameters())

        @without_gradients()
        def compute(rows: slice) -> Tensor:
            inputs = generator_input(torch.from_numpy(noise[rows]), labels[rows], len(self.class_sizes))
            return self.finished(self.generator(inputs.to(weight)))

        return compute

    def finished(self, outputs: Tensor) -> Tensor:
        """Return the generator's outputs in the data's own form."""
        return as_pixels(outputs)

    def pieces(self, labels: Tensor, seed: int) -> Iterator[Tensor]:
        compute = self.images(labels, seed)
        slices = (slice(start, start + IMAGES_PER_PASS) for start in range(0, len(labels), IMAGES_PER_PASS))
        return metered((compute(rows).cpu() for rows in slices), "Drawing samples", len(labels), "samples")

    def in_turn(self, count: int) -> Tensor:
        """Labels that go through the classes in turn."""
        return torch.arange(count) % max(1, len(self.class_sizes))

    def as_in_the_data(self, count: int) -> Tensor:
        """Labels in the proportions of the training data."""
        ends = torch.tensor(self.class_sizes or (1,)).cumsum(0).double()
        return torch.searchsorted(ends / ends[-1], (torch.arange(count).double() + 0.5) / count)

    def grid_columns(self, count: int) -> int:
        """A near-square grid in which a column holds one class, where the classes are few enough."""
        side, classes = math.ceil(math.sqrt(count)), len(self.class_sizes)
        return classes * math.ceil(side / classes) if 0 < classes <= 2 * side else side


@dataclass(frozen=True)
class ArraySampler(Sampler):
    """Its generator gives points or signals in standard units."""

    # Those of each value of a point or each channel of a signal, or one for all.
    means: tuple[float, ...]
    deviations: tuple[float, ...]
    _uploaded: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict, init=False)

    def finished(self, outputs: Tensor) -> Tensor:
        means, deviations = self._moments_for(outputs, outputs.dim() - 1)
        return outputs * deviations + means

    def standardised(self, samples: Tensor, dimensions: int) -> Tensor:
        """The last so many `dimensions` are those of one sample."""
        means, deviations = self._moments_for(samples, dimensions)
        return (samples - means) / deviations

    def _moments_for(self, samples: Tensor, dimensions: int) -> Tensor:
        kind = (samples.device, samples.dtype)
        if kind not in self._uploaded:  # A CUDA graph can take in no upload.
            self._uploaded[kind] = upload(np.array([self.means, self.deviations]), *kind)
        return self._uploaded[kind].view(2, -1, *[1] * (dimensions - 1))
