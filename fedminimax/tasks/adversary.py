"""Projected gradient ascent on inputs within a box (Madry, Makelov, Schmidt, Tsipras, Vladu, ICLR 2018)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.data import Samples
from fedminimax.distributed.communicator import Communicator
from fedminimax.models.false_warnings import without_gradients
from fedminimax.models.recurrent import differentiable, recurrent_layers
from fedminimax.tasks.scoring import as_rows, rows_per_pass
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

# All the steps together can cross the box and a quarter more.
REACH = 2.5
ATTACK_STEPS, RESTARTS = 50, 3
ATTACK_SEED = 0  # Every run meets the same attack.
PUBLISHED_STEPS, PUBLISHED_RATE = 20, 1.0

# From the network's outputs and the labels, something about each row.
OfRows = Callable[[Tensor, Tensor], Tensor]


class Box(NamedTuple):
    """What an adversary may do to an input, in the units that the network sees."""

    radius: float
    is_image: bool

    @classmethod
    def around(cls, samples: Samples, radius: float) -> Self:
        """`radius` is for pixels of [0, 1], which the network sees on [−1, 1]. Other inputs take it as it is."""
        is_image = len(samples.shape) == 3
        return cls(2 * radius if is_image else radius, is_image)

    def perturbed(self, inputs: Tensor, delta: Tensor) -> Tensor:
        moved = inputs + delta
        # Arrays of images may have any range, and a value beyond black or white is not pulled back to them.
        return moved.clamp(inputs.clamp(max=-1), inputs.clamp(min=1)) if self.is_image and self.radius else moved


def ascent(gradient_at: Callable[[Tensor], Tensor], delta: Tensor, box: Box, steps: int) -> Tensor:
    """The perturbation after some steps along the sign of the loss's gradient."""
    size = min(REACH / steps, REACH / 2) * box.radius  # One step takes the size of Wong, Rice and Kolter (2020).
    for _ in range(steps):
        delta = (delta + size * gradient_at(delta).sign()).clamp(-box.radius, box.radius)
    return delta


@torch.enable_grad()
def gradient(losses_of: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    inputs = inputs.detach().requires_grad_()
    return torch.autograd.grad(losses_of(inputs).sum(), inputs)[0]


@dataclass(frozen=True)
class Attack:
    """On a finished network, by every rank together. Each method gives the same on any number of ranks."""

    network: nn.Module
    box: Box
    losses: OfRows
    are_wrong: OfRows
    samples: Samples
    communicator: Communicator

    def on_each(self) -> Tensor:
        """For each row, the worst outputs that any step from any start has led to."""
        return self._by_rows(self._worst_outputs)

    def shared(self) -> Iterator[Tensor]:
        """From each start, one perturbation for all the rows."""
        for restart in range(RESTARTS):
            yield ascent(self._mean_gradient, self._start(self.samples.shape, restart), self.box, ATTACK_STEPS)

    def as_published(self, penalty: float) -> Tensor:
        """Ascend from zero with the penalty for a bound, as Deng and Mahdavi do. Small gradients make it weak."""
        delta = torch.zeros_like(self._start(self.samples.shape))
        for _ in range(PUBLISHED_STEPS):
            delta = delta + PUBLISHED_RATE * (self._mean_gradient(delta) - 2 * penalty * delta)
        return delta

    def outputs_at(self, delta: Tensor) -> Tensor:
        def compute(rows: slice) -> Tensor:
            return as_rows(self.network(self.box.perturbed(self._inputs(rows), delta)), self.samples.labels[rows])

        return self._by_rows(compute)

    def _worst_outputs(self, rows: slice) -> Tensor:
        inputs, labels = self._inputs(rows), self.samples.labels[rows]
        worst = as_rows(self.network(inputs), labels).double()

        def losses_of(perturbed: Tensor) -> Tensor:
            # In single precision, a confident network's loss is flat.
            outputs = as_rows(self.network(perturbed), labels[left]).double()
            losses, kept = self.losses(outputs, labels[left]), worst[left]
            is_higher = (losses > self.losses(kept, labels[left])) & ~self.are_wrong(kept, labels[left])
            is_worse = is_higher | self.are_wrong(outputs, labels[left])
            worst[left] = outputs.detach().where(is_worse[:, None], kept)
            return losses

        def gradient_at(delta: Tensor) -> Tensor:
            return self._gradient(losses_of, self.box.perturbed(inputs[left], delta))

        for restart in range(RESTARTS):
            if (left := ~self.are_wrong(worst, labels)).any():
                start = self._start(inputs.shape, restart, rows.start)[left]
                delta = ascent(gradient_at, start, self.box, ATTACK_STEPS)
                losses_of(self.box.perturbed(inputs[left], delta))
        return worst

    def _mean_gradient(self, delta: Tensor) -> Tensor:
        total = torch.zeros_like(delta)
        for rows in self.communicator.my_pieces(len(self.samples), rows_per_pass(self.samples)):
            total += self._gradient(partial(self._losses_under, rows), delta)
        return self.communicator.sum(total) / len(self.samples)

    def _gradient(self, losses_of: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        with differentiable(recurrent_layers(self.network)):
            return gradient(losses_of, inputs)

    def _losses_under(self, rows: slice, delta: Tensor) -> Tensor:
        return self.losses(self.network(self.box.perturbed(self._inputs(rows), delta)), self.samples.labels[rows])

    @without_gradients()
    def _by_rows(self, compute: Callable[[slice], Tensor]) -> Tensor:
        return self.communicator.map_rows(compute, len(self.samples), rows_per_pass(self.samples)).double()

    def _start(self, shape: tuple[int, ...], *place: int) -> Tensor:
        draws = stream(ATTACK_SEED, "attack", *place).random(shape, dtype=np.float32)
        return self.box.radius * upload(2 * draws - 1, self.samples.device, self._dtype)

    def _inputs(self, rows: slice) -> Tensor:
        return self.samples.inputs(rows).to(self._dtype)

    @property
    def _dtype(self) -> torch.dtype:
        return next(parameter for parameter in self.network.parameters() if parameter.requires_grad).dtype
