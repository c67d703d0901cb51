"""The field of a group of clients: all that an algorithm learns of their rows.

`ExactField` measures it and `PrivateField` releases it with noise. `PersonalField` wraps either.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedminimax.compute.game import Buffers, Measurement
from fedminimax.data.dataset import Indices
from fedminimax.federation.group import Group
from fedminimax.federation.grouping import size_classes
from fedminimax.federation.load import LOAD, START_LOSS, Overshoot
from fedminimax.federation.messages import Replies, Reply
from fedminimax.tasks import Batch
from fedminimax.utils.memory import upload

# The local optimiser: from the clients' points and directions to their next points.
Move = Callable[[Tensor, Tensor], Tensor]


class Field(ABC):
    """Serves one group for one request. `track` marks a step's own pass or move, as opposed to an extra one."""

    # With a row for each client, as the tracked passes have left them.
    buffers: Buffers

    @abstractmethod
    def batches(self, steps: int) -> Iterator[Batch]:
        """Yield a batch for each step of the clients that take the most."""

    @abstractmethod
    def batch_of_round(self) -> Batch: ...

    @abstractmethod
    def on_batch(self, z: Tensor, batch: Batch, track: bool) -> Tensor: ...

    @abstractmethod
    def on_all_rows(self, z: Tensor, track: bool) -> Tensor: ...

    @abstractmethod
    def package(self, reply: Reply, logged: dict[str, Tensor]) -> Replies:
        """Return what leaves the clients. `logged` are the algorithm's own numbers for the log."""

    def change(self, z: Tensor, start: Tensor, batch: Batch) -> Tensor:
        """Return the field at z less that at `start`. Only the first is tracked."""
        return self.on_batch(z, batch, track=True).sub_(self.on_batch(start, batch, track=False))

    def moved(self, z: Tensor, direction: Tensor, move: Move, track: bool) -> Tensor:
        """Return the next points. A wrapper that keeps weights of its own moves those too."""
        return move(z, direction)


class ExactField(Field):
    """The gradients of the clients' losses. Their losses and the changes of their buffers go with the reply."""

    def __init__(self, group: Group, overshoot: Overshoot | None) -> None:
        self._group = group
        self._engine = group.engine
        self._overshoot = overshoot
        self._clients = len(group)
        self._gradients_per_sample = group.game.task.gradients_per_sample
        self.buffers = group.buffers(len(group))
        self._losses: list[dict[str, Tensor]] = []
        self._reports: dict[str, Tensor] = {}
        self._gradients = 0

    def batches(self, steps: int) -> Iterator[Batch]:
        group = self._group
        return group.batches(steps * group.steps // group.steps[0], group.request.phase)

    def batch_of_round(self) -> Batch:
        return next(self._group.batches(np.ones_like(self._group.steps), "round"))

    def on_batch(self, z: Tensor, batch: Batch, track: bool) -> Tensor:
        if self._clients:
            measured = self._engine.measure(self._of_stepping(z, batch), batch, self._buffers_for(batch))
        else:
            nothing = torch.zeros_like(z.expand(0, -1))
            measured = Measurement(nothing, dict.fromkeys(self._engine.loss_names, z.new_zeros(0, 1)), self.buffers)
        self._gradients += batch.samples * self._gradients_per_sample
        if track:
            self._track(*measured)
        return self._for_all(measured.field)

    def change(self, z: Tensor, start: Tensor, batch: Batch) -> Tensor:
        """The engine takes both fields in one pass where it can."""
        if not self._clients:
            return self.on_batch(z, batch, track=True)
        points = self._of_stepping(z, batch), self._of_stepping(start, batch)
        measured, at_start = self._engine.measure_change(*points, batch, self._buffers_for(batch))
        self._gradients += 2 * batch.samples * self._gradients_per_sample
        self._track(*measured)
        return self._for_all(measured.field.sub_(at_start))

    def on_all_rows(self, z: Tensor, track: bool) -> Tensor:
        group, z, buffers = self._group, z.expand(self._clients, -1), dict(self.buffers)
        total, losses = torch.zeros_like(z), {name: z.new_zeros(len(z), 1) for name in self._engine.loss_names}
        for members, pieces in self._groups_of_like_size():
            ids, sizes = [group.ids[member] for member in members], [len(group.rows[member]) for member in members]
            index = group.on_device(members)
            point, own = z[index], {name: buffer[index] for name, buffer in self.buffers.items()}
            for step, piece in enumerate(pieces):
                counts = np.array([len(rows) for rows in piece])
                batch = group.batch_of(_filled_up(piece), ids, step, group.spec.seed, padding=group.padding(counts))
                measured = self._engine.measure(point, batch, own)
                shares = upload((counts / sizes)[:, None], z.device, z.dtype)
                total.index_add_(0, index, measured.field.mul_(shares))
                if track:
                    own = measured.buffers
                    for name, values in measured.losses.items():
                        losses[name].index_add_(0, index, values.mean(1, keepdim=True).to(z.dtype) * shares)
            if track:
                buffers = {name: buffer.index_copy(0, index, own[name]) for name, buffer in buffers.items()}
            self._gradients += sum(sizes) * self._gradients_per_sample
        if track:
            self._track(total, losses, buffers)
        return total

    def package(self, reply: Reply, logged: dict[str, Tensor]) -> Replies:
        reports = self._reports | logged
        if not self._losses:
            return Replies(self._group.ids, reply.vectors, {}, reports, self._gradients)
        load = self._overshoot.load() if self._overshoot else None
        if load is not None:
            reports |= {LOAD: load, START_LOSS: self._losses[0]["train_loss"].mean(1)}
        for name in self._engine.loss_names:
            reports[name] = mean_of_each([losses[name] for losses in self._losses], self._clients)
        return Replies(self._group.ids, reply.vectors, self._buffer_changes(), reports, self._gradients)

    def _buffer_changes(self) -> Buffers:
        changes: Buffers = {}
        for name, old in self._group.request.buffers.items():
            if name in self._engine.constant_buffers:
                continue
            new = self.buffers[name]
            change = new - old if old.is_floating_point() else new.long() - old.long()
            changes[name] = change.masked_fill_(new == old, 0)  # An infinite mask would give NaN.
        return changes

    def _of_stepping(self, z: Tensor, batch: Batch) -> Tensor:
        rows = z.expand(self._clients, -1)
        return rows if len(batch.clients) == self._clients else rows[: len(batch.clients)]

    def _buffers_for(self, batch: Batch) -> Buffers:
        return {name: rows[: len(batch.clients)] for name, rows in self.buffers.items()}

    def _for_all(self, field: Tensor) -> Tensor:
        done = self._clients - field.shape[0]
        return pad(field, (0, 0, 0, done)) if done else field

    def _track(self, field: Tensor, losses: dict[str, Tensor], buffers: Buffers) -> None:
        if not self._losses:
            self._reports["field_norm"] = field.norm(dim=1)
        if self._overshoot:
            self._overshoot.note_field(field)
        self._losses.append(losses)
        if len(field) < self._clients:
            buffers = {name: torch.cat([rows, self.buffers[name][len(rows) :]]) for name, rows in buffers.items()}
        self.buffers = buffers

    def _groups_of_like_size(self) -> Iterator[tuple[Indices, Iterable[Sequence[Indices]]]]:
        """Yield clients whose rows go through together, by their place in the group, and their rows in each piece."""
        sizes = self._group.sizes()
        pieces = -(-sizes // self._engine.piece_size)
        kinds = np.stack([pieces, size_classes(sizes, self._group.spec.pads)], axis=1)
        for kind in np.unique(kinds, axis=0):
            alike, count = np.flatnonzero((kinds == kind).all(1)), int(kind[0])
            group_size = self._engine.group_size(math.ceil(sizes[alike].max() / count))
            for members in np.array_split(alike, math.ceil(len(alike) / group_size)):
                own = (self._group.rows[member] for member in members)
                yield members, zip(*(np.array_split(rows, count) if count > 1 else [rows] for rows in own), strict=True)


def mean_of_each(values: Sequence[Tensor], clients: int) -> Tensor:
    """Return each client's mean over the passes that it was in. A pass has rows for the first clients."""
    if all(len(rows) == clients for rows in values):
        return torch.cat(list(values), dim=1).mean(1)
    sums, counts = values[0].new_zeros(clients), np.zeros(clients)
    for rows in values:
        sums[: len(rows)] += rows.sum(1)
        counts[: len(rows)] += rows.shape[1]
    return sums / upload(counts, sums.device, sums.dtype)


def _filled_up(rows: Sequence[Indices]) -> Indices:
    """Return each client's rows, with its first repeated up to the length of the longest."""
    matrix = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for line, own in zip(matrix, rows, strict=True):
        line[: len(own)], line[len(own) :] = own, own[0]
    return matrix
