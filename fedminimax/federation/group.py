"""A group of clients that answer one request together, and the batches of their rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.compute.engine import Engine
from fedminimax.compute.game import Buffers
from fedminimax.config.specs import Spec
from fedminimax.data import Partition
from fedminimax.data.dataset import WEIGHT, Indices
from fedminimax.data.images.augment import crop_and_flip
from fedminimax.federation.local_optimiser import OptimiserSpec, RateSchedule
from fedminimax.federation.messages import Request
from fedminimax.federation.sampling import Sampling, batch_rows, enriched_rows, hostile_clients
from fedminimax.tasks import Batch
from fedminimax.tasks.batch import Origin, Padding
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.memory import upload

VALUES_PER_FETCH = 1 << 19


@dataclass(frozen=True, kw_only=True)
class ClientSpec(Spec):
    seed: int
    batch_size: int
    positive_share: float
    augment: bool
    sampling: Sampling
    schedule: RateSchedule
    optimiser: OptimiserSpec
    measures_load: bool
    flips_labels: bool
    replies_add_up: bool
    # Whether clients with unequal batches may be in one group.
    pads: bool


class Blur(NamedTuple):
    """A secret factor on each training row's loss, and the gradients that take it."""

    factors: Tensor
    over_all_rows: bool
    in_a_single_step: bool

    def covers(self, steps: int, is_enriched: bool) -> bool:
        """The weights of an enriched batch hold the share of positives among all the rows, in every step."""
        return (steps == 1 and self.in_a_single_step) or (is_enriched and self.over_all_rows)


class Group:
    """Clients with the most `steps` come first, so those that still step are always the first rows."""

    def __init__(
        self,
        ids: list[int],
        steps: Indices,
        request: Request,
        spec: ClientSpec,
        engine: Engine,
        partition: Partition,
        blur: Blur | None = None,
    ) -> None:
        self.ids = ids
        self.steps = steps
        self.request = request
        self.spec = spec
        self.engine = engine
        self.game = engine.game
        self._blur = blur
        self.rows = [partition[client] for client in ids]
        # An empty group needs only the rows' shape, which a coordinator has too.
        self._train = self.game.task.dataset.train if ids else self.game.task.network_builder.trial_rows

    def __len__(self) -> int:
        return len(self.ids)

    def sizes(self) -> Indices:
        return np.array([len(rows) for rows in self.rows], dtype=np.int64)

    def buffers(self, copies: int) -> Buffers:
        """Return the server's buffers, each with so many rows."""
        return {name: buffer.expand(copies, *buffer.shape) for name, buffer in self.request.buffers.items()}

    def batches(self, counts: Indices, phase: str) -> Iterator[Batch]:
        """Yield a batch for each step. A client is in as many of them as `counts` says."""
        steps = int(counts[0])
        sizes = [min(self.spec.batch_size, len(rows)) for rows in self.rows]
        plan, weights = self._plan(counts, sizes, phase)
        padding = self.padding(np.array(sizes))
        is_taken = np.arange(steps)[:, None] < counts[: len(self)]
        stepping, of_step = is_taken.sum(1).tolist(), is_taken.nonzero()[0].tolist()
        taken = self._announced(plan[is_taken])
        # Small batches are fetched several steps at a time.
        at_a_time = max(1, VALUES_PER_FETCH // max(1, math.prod((*plan.shape[1:], *self._train.shape))))
        end = 0
        for first in range(0, steps, at_a_time):
            lengths = stepping[first : first + at_a_time]
            start, end = end, end + sum(lengths)
            rows = taken[start:end]
            fetched = self._fetch(rows, phase, of_step[start:end], self.spec.seed)
            each_step = zip(lengths, fetched.split_with_sizes(lengths), rows.split_with_sizes(lengths), strict=True)
            for step, (count, inputs, places) in enumerate(each_step, first):
                own_padding = padding and Padding(padding.weights[:count], sum(sizes[:count]))
                batch = self._batch(inputs, places, self.ids[:count], phase, step, self.spec.seed, padding=own_padding)
                if weights is not None:
                    batch = _weighed(batch, weights[:count])
                if self._blur and self._blur.covers(steps, is_enriched=weights is not None):
                    batch = _weighed(batch, self._blur.factors[places.cpu()])
                yield batch

    def batch_of(self, rows: Indices, ids: list[int], step: int, seed: int, **more: Any) -> Batch:
        """Return the batch that has a line of these training rows for each of `ids`. `seed` decides its own draws."""
        taken, phase = self._announced(rows), self.request.phase
        inputs = self._fetch(taken, phase, [step] * len(taken), seed)
        batch = self._batch(inputs, taken, ids, phase, step, seed, **more)
        return _weighed(batch, self._blur.factors[rows]) if self._blur and self._blur.over_all_rows else batch

    def padding(self, counts: Indices) -> Padding | None:
        """Return the weights that undo the filling up of batches of these sizes, or None if the sizes are equal."""
        if not len(counts) or counts.min() == counts.max():
            return None
        most = counts.max()
        weights = (np.arange(most) < counts[:, None]) * (most / counts[:, None])
        return Padding(upload(weights, self.game.task.device, self.game.dtype), int(counts.sum()))

    def on_device(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.game.task.device)

    def _plan(self, counts: Indices, sizes: list[int], phase: str) -> tuple[Indices, Tensor | None]:
        """Return the rows as [steps, clients, samples], and each sample's weight if some are drawn more often."""
        spec = self.spec
        plan = np.zeros((int(counts[0]), len(self), max(sizes, default=spec.batch_size)), dtype=np.int64)
        weights = np.ones(plan.shape[1:])
        for index, (client, rows, size) in enumerate(zip(self.ids, self.rows, sizes, strict=True)):
            steps, place = int(counts[index]), (self.request.round, phase, client)
            positive = self._too_rare(rows, size)
            if positive is None:
                plan[:steps, index, :size] = batch_rows(rows, steps, size, spec.seed, place)
            else:
                drawn = enriched_rows(rows, positive, spec.positive_share, steps, size, spec.seed, place)
                plan[:steps, index, :size], weights[index, :size] = drawn
            if size < plan.shape[2]:
                plan[:, index, size:] = rows[0]
        return plan, None if (weights == 1).all() else upload(weights, self.game.task.device, self.game.dtype)

    def _too_rare(self, rows: Indices, batch_size: int) -> NDArray[np.bool_] | None:
        """Return which of a client's rows are positive, if it has some, but fewer than --positive-share wants."""
        share = self.spec.positive_share
        if not share or not 2 <= batch_size < len(rows) or self.engine.positive_rows is None:
            return None
        positive = self.engine.positive_rows[rows]
        return positive if 0 < positive.mean() < share else None

    def _announced(self, rows: Indices) -> Tensor:
        """Tell the frozen backbones of training rows that are about to be fetched, and return those on the device."""
        for backbone in self.engine.backbones.values() if self.ids else ():
            backbone.expect(self._train, rows)
        return self.on_device(rows)

    def _fetch(self, rows: Tensor, phase: str, steps: Sequence[int], seed: int) -> Tensor:
        """Return the inputs of a matrix of rows, each line of which is for one of the `steps`."""
        return in_precision(self._train.drawn(rows, (seed, self.request.round, phase), steps), self.game.dtype)

    def _batch(
        self, inputs: Tensor, rows: Tensor, ids: list[int], phase: str, step: int, seed: int, **more: Any
    ) -> Batch:
        place = (self.request.round, phase, step)
        # A Dataset may transform its rows anew each time.
        origin = None if self._train.is_lazy else Origin.of(inputs, rows)
        return self._prepared(Batch.of(self._train, inputs, rows, ids, seed, place, origin=origin, **more))

    def _prepared(self, batch: Batch) -> Batch:
        spec, labels = self.spec, batch.labels
        if spec.flips_labels:
            hostile = hostile_clients(spec.sampling)
            lying = self.on_device(np.isin(batch.clients, hostile)).view(-1, *[1] * (labels.dim() - 1))
            batch = replace(batch, labels=torch.where(lying, self.game.task.flipped(labels), labels))
        if spec.augment:
            return replace(batch, inputs=crop_and_flip(batch.inputs, batch.streams("augmentation")))
        return batch


def _weighed(batch: Batch, factors: Tensor) -> Batch:
    weights = batch.fields.get(WEIGHT, 1) * factors.to(batch.labels.device)
    return replace(batch, fields={**batch.fields, WEIGHT: weights})
