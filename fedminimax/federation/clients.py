"""What an algorithm's client method works with."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fedminimax.compute.engine import Engine
from fedminimax.compute.game import Buffers, Measurement
from fedminimax.config.specs import Spec
from fedminimax.data import Partition
from fedminimax.data.dataset import WEIGHT, Indices
from fedminimax.data.images.augment import crop_and_flip
from fedminimax.errors import InputError
from fedminimax.federation.auto_rate import LOAD, START_LOSS, Overshoot
from fedminimax.federation.grouping import size_classes
from fedminimax.federation.local_optimiser import LocalOptimiser, OptimiserSpec, RateSchedule
from fedminimax.federation.messages import Rates, Replies, Reply, Request
from fedminimax.federation.noise import Noise
from fedminimax.federation.sampling import Sampling, batch_rows, enriched_rows, hostile_clients
from fedminimax.tasks import Batch
from fedminimax.tasks.batch import Origin, Padding
from fedminimax.tasks.task import logged
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream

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


class Clients:
    """A group of clients that step together. Points and fields are [clients, parameters] matrices.

    `len(clients)` may be 0: that is how a rank with nothing to do learns the shape of the reply.

    Methods:
        copies_of(z): Returns a matrix with z in each row.
        batches(steps): Yields a `Batch` for each step.
        field(z, batch, track=True): Returns each client's field on the batch. Pass `track=False` for a step's extra
            passes, which must not update BatchNorm.
        field_change(z, start, batch): Returns the field at z less that at `start`, sooner than two calls would.
        full_field(z): Returns each client's field on all its rows.
        step(z, direction): Returns the next point, through the local optimiser and the projection.
        unless_done(new, old): Under `with_unequal_steps`, puts `old` back into the rows of `new` whose clients have
            taken their steps, and returns it.
        random(purpose): Returns a NumPy generator for each client. A resumed run, on any ranks, gets the same draws.
        log(**scalars): Logs a number, or one for each client. Its mean becomes a column of `metrics.csv`.

    Attributes:
        ids: Each client's number.
        state: The vectors that `Algorithm.client_state` names.
        steps: The clients' own local steps, as one number or as a column.
        replies_add_up: False under a robust rule or `--dp client`, where a sum over rounds would gather errors.
        game: As the server's.

    >>> def one_step(self, clients: Clients, start: torch.Tensor) -> Reply:
    ...     z = clients.copies_of(start)
    ...     return Reply(update=clients.step(z, clients.full_field(z)) - start)
    """

    def __init__(
        self,
        ids: list[int],
        steps: Indices,
        request: Request,
        state: Mapping[str, Tensor],
        rates: Rates,
        spec: ClientSpec,
        engine: Engine,
        partition: Partition,
    ) -> None:
        """Those with the most `steps` come first, so the clients that still step are always the first rows."""
        self.game = engine.game
        self._steps, self._stepping, self._seed = steps, len(ids), spec.seed
        self.state = state
        self._ids, self._request, self._spec, self._engine = ids, request, spec, engine
        self._rows = [partition[client] for client in ids]
        # An empty group needs only the rows' shape, which a coordinator has too.
        self._train = self.game.task.dataset.train if ids else self.game.task.trial_rows()
        self._noise = Noise(ids, partial(stream, spec.seed, "noise", request.round, request.phase))
        cohort, rules = spec.sampling.clients_per_round, spec.optimiser.rules(self.game, rates, self._noise)
        self._overshoot = Overshoot(self.game, rates.primal, cohort, len(ids)) if spec.measures_load else None
        self._optimiser = LocalOptimiser(rules, self.game, rates, self._overshoot)
        self._buffers = {name: buffer.expand(len(ids), *buffer.shape) for name, buffer in request.buffers.items()}
        self._losses: list[dict[str, Tensor]] = []
        self._reports: dict[str, Tensor] = {}
        self._logged: dict[str, list[Tensor]] = {}
        self._generators: dict[str, list[np.random.Generator]] = {}
        self._gradients = 0

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def replies_add_up(self) -> bool:
        """False under a robust rule or client-level privacy, where a running sum of answers would gather errors."""
        return self._spec.replies_add_up

    @property
    def steps(self) -> int | Tensor:
        most, fewest = int(self._steps[0]), int(self._steps[-1])
        return most if most == fewest else upload(self._steps[:, None], self.game.task.device, self.game.dtype)

    @property
    def ids(self) -> list[int]:
        return list(self._ids)

    @property
    def buffers(self) -> Buffers:
        """As the tracked passes have left them."""
        return self._buffers

    def random(self, purpose: str) -> list[np.random.Generator]:
        if purpose not in self._generators:
            place = (self._request.round, self._request.phase, purpose)
            self._generators[purpose] = [stream(self._spec.seed, "client's own", *place, each) for each in self._ids]
        return self._generators[purpose]

    def log(self, **scalars: Tensor | float) -> None:
        for name, value in scalars.items():
            values = torch.as_tensor(value, dtype=self.game.dtype, device=self.game.task.device).detach()
            if values.dim() and values.shape != (len(self),):
                raise InputError(
                    f"clients.log got {name} of shape {tuple(values.shape)}. Give a number for each client."
                )
            self._logged.setdefault(logged(name), []).append(values.expand(len(self))[: self._stepping, None].clone())

    def copies_of(self, z: Tensor) -> Tensor:
        return z.repeat(len(self), 1)

    def batches(self, steps: int) -> Iterator[Batch]:
        for batch in self._batches(steps * self._steps // self._steps[0], self._request.phase):
            self._stepping = len(batch.clients)
            yield batch
        self._stepping = len(self)

    def batch_of_round(self) -> Batch:
        """One more batch, which is the same in every phase of the round."""
        return next(self._batches(np.ones_like(self._steps), "round"))

    def field(self, z: Tensor, batch: Batch, *, track: bool = True) -> Tensor:
        """Gᵢ(z; batch), at each client's own point or at one that they share.

        Pass `track=False` for a step's extra passes: they update neither the buffers nor the training loss.
        Tracking is the default because BatchNorm suffers less from two updates a step than from none.
        """
        if self._ids:
            measured = self._engine.measure(self._of_stepping(z, batch), batch, self._buffers_for(batch))
        else:
            nothing = torch.zeros_like(z.expand(0, -1))
            measured = Measurement(nothing, dict.fromkeys(self._engine.loss_names, z.new_zeros(0, 1)), self._buffers)
        self._gradients += batch.samples * self.game.task.gradients_per_sample
        if track:
            self._track(*measured)
        return self._for_all(measured.field)

    def field_change(self, z: Tensor, start: Tensor, batch: Batch) -> Tensor:
        """Gᵢ(z; batch) − Gᵢ(start; batch). Only the first is tracked."""
        if not self._ids:
            return self.field(z, batch)
        points = self._of_stepping(z, batch), self._of_stepping(start, batch)
        measured, at_start = self._engine.measure_change(*points, batch, self._buffers_for(batch))
        self._gradients += 2 * batch.samples * self.game.task.gradients_per_sample
        self._track(*measured)
        return self._for_all(measured.field.sub_(at_start))

    def full_field(self, z: Tensor, *, track: bool = False) -> Tensor:
        """Gᵢ(z) on all of each client's data. Pass `track=True` where it is a step's own pass."""
        z, buffers = z.expand(len(self), -1), dict(self._buffers)
        total, losses = torch.zeros_like(z), {name: z.new_zeros(len(self), 1) for name in self._engine.loss_names}
        for members, pieces in self._groups_of_like_size():
            ids, sizes = [self._ids[member] for member in members], [len(self._rows[member]) for member in members]
            index = self._on_device(members)
            point, own = z[index], {name: buffer[index] for name, buffer in self._buffers.items()}
            for step, piece in enumerate(pieces):
                counts = np.array([len(rows) for rows in piece])
                rows, phase = self._planned(_filled_up(piece)), self._request.phase
                inputs = self._fetch(rows, phase, [step] * len(rows))
                batch = self._batch(inputs, rows, ids, phase, step, padding=self._padding(counts))
                measured = self._engine.measure(point, batch, own)
                shares = upload((counts / sizes)[:, None], z.device, z.dtype)
                total.index_add_(0, index, measured.field.mul_(shares))
                if track:
                    own = measured.buffers
                    for name, values in measured.losses.items():
                        losses[name].index_add_(0, index, values.mean(1, keepdim=True).to(z.dtype) * shares)
            if track:
                buffers = {name: buffer.index_copy(0, index, own[name]) for name, buffer in buffers.items()}
            self._gradients += sum(sizes) * self.game.task.gradients_per_sample
        if track:
            self._track(total, losses, buffers)
        return total

    def step(self, z: Tensor, direction: Tensor) -> Tensor:
        """z − η·direction at this round's rates, through the local optimiser, projected."""
        return self.unless_done(self._optimiser.step(z, direction, remember=True, stepping=self._stepping), z)

    def look_ahead(self, z: Tensor, direction: Tensor) -> Tensor:
        """Where `step` would lead, leaving the optimiser's momentum as it is."""
        if self._overshoot:
            self._overshoot.note_field(direction[: self._stepping])
        return self.unless_done(self._optimiser.step(z, direction, remember=False, stepping=self._stepping), z)

    def unless_done(self, new: Tensor, old: Tensor | float) -> Tensor:
        if self._stepping < len(self):
            new[self._stepping :] = old[self._stepping :] if isinstance(old, Tensor) else old
        return new

    def package(self, reply: Reply) -> Replies:
        """Add to an algorithm's reply what travels with every one: buffers and reports."""
        changes: Buffers = {}
        self._reports |= {name: _mean_of_each(values, len(self)) for name, values in self._logged.items()}
        if self._overshoot and self._losses and (load := self._overshoot.load()) is not None:
            self._reports |= {LOAD: load, START_LOSS: self._losses[0]["train_loss"].mean(1)}
        if self._losses:
            for name in self._engine.loss_names:
                self._reports[name] = _mean_of_each([losses[name] for losses in self._losses], len(self))
            for name, old in self._request.buffers.items():
                if name in self._engine.constant_buffers:
                    continue
                new = self._buffers[name]
                change = new - old if old.is_floating_point() else new.long() - old.long()
                changes[name] = change.masked_fill_(new == old, 0)  # An infinite mask would give NaN.
        return Replies(self._ids, reply.vectors, changes, self._reports, self._gradients, {}, self._noise.seconds)

    def _batches(self, counts: Indices, phase: str) -> Iterator[Batch]:
        spec, steps = self._spec, int(counts[0])
        sizes = [min(spec.batch_size, len(rows)) for rows in self._rows]
        plan = np.zeros((steps, len(self), max(sizes, default=spec.batch_size)), dtype=np.int64)
        weights = np.ones(plan.shape[1:])
        is_taken = np.arange(steps)[:, None] < counts[: len(self)]
        for index, (client, rows, size) in enumerate(zip(self._ids, self._rows, sizes, strict=True)):
            own = int(counts[index])
            place, positive = (self._request.round, phase, client), self._too_rare(rows, size)
            if positive is None:
                plan[:own, index, :size] = batch_rows(rows, own, size, spec.seed, place)
            else:
                drawn = enriched_rows(rows, positive, spec.positive_share, own, size, spec.seed, place)
                plan[:own, index, :size], weights[index, :size] = drawn
            if size < plan.shape[2]:
                plan[:, index, size:] = rows[0]
        padding, stepping = self._padding(np.array(sizes)), is_taken.sum(1).tolist()
        reweighed = None if (weights == 1).all() else upload(weights, self.game.task.device, self.game.dtype)
        taken, of_step, start = self._planned(plan[is_taken]), is_taken.nonzero()[0].tolist(), 0
        # Small batches are fetched several steps at a time.
        at_a_time = max(1, VALUES_PER_FETCH // max(1, math.prod((*plan.shape[1:], *self._train.shape))))
        for first in range(0, steps, at_a_time):
            lengths = stepping[first : first + at_a_time]
            piece = slice(start, start := start + sum(lengths))
            fetched = (self._fetch(taken[piece], phase, of_step[piece]), taken[piece])
            each_step = zip(lengths, *(each.split_with_sizes(lengths) for each in fetched), strict=True)
            for step, (count, inputs, places) in enumerate(each_step, first):
                own_padding = padding and Padding(padding.weights[:count], sum(sizes[:count]))
                batch = self._batch(inputs, places, self._ids[:count], phase, step, padding=own_padding)
                if reweighed is not None:
                    batch = replace(
                        batch, fields={**batch.fields, WEIGHT: batch.fields.get(WEIGHT, 1) * reweighed[:count]}
                    )
                yield batch

    def _too_rare(self, rows: Indices, batch_size: int) -> NDArray[np.bool_] | None:
        """Which of a client's rows are positive, if it has some, but fewer than --positive-share wants in a batch."""
        share = self._spec.positive_share
        if not share or not 2 <= batch_size < len(rows) or (marks := self._engine.positive_rows) is None:
            return None
        return positive if 0 < (positive := marks[rows]).mean() < share else None

    def _of_stepping(self, z: Tensor, batch: Batch) -> Tensor:
        rows = z.expand(len(self), -1)
        return rows if len(batch.clients) == len(self) else rows[: len(batch.clients)]

    def _buffers_for(self, batch: Batch) -> Buffers:
        return {name: rows[: len(batch.clients)] for name, rows in self._buffers.items()}

    def _for_all(self, field: Tensor) -> Tensor:
        done = len(self) - field.shape[0]
        return pad(field, (0, 0, 0, done)) if done else field

    def _track(self, field: Tensor, losses: dict[str, Tensor], buffers: Buffers) -> None:
        if not self._losses:
            self._reports["field_norm"] = field.norm(dim=1)
        if self._overshoot:
            self._overshoot.note_field(field)
        self._losses.append(losses)
        if len(field) < len(self):
            buffers = {name: _with_rest(rows, self._buffers[name]) for name, rows in buffers.items()}
        self._buffers = buffers

    def _groups_of_like_size(self) -> Iterator[tuple[Indices, Iterable[Sequence[Indices]]]]:
        """Clients whose rows go through together, by their place in this group, and each one's rows in each piece."""
        sizes = np.array([len(rows) for rows in self._rows], dtype=np.int64)
        pieces = -(-sizes // self._engine.piece_size)
        kinds = np.stack([pieces, size_classes(sizes, self._spec.pads)], axis=1)
        for kind in np.unique(kinds, axis=0):
            alike, count = np.flatnonzero((kinds == kind).all(1)), int(kind[0])
            group_size = self._engine.group_size(math.ceil(sizes[alike].max() / count))
            for members in np.array_split(alike, math.ceil(len(alike) / group_size)):
                own = (self._rows[member] for member in members)
                yield members, zip(*(np.array_split(rows, count) if count > 1 else [rows] for rows in own), strict=True)

    def _padding(self, counts: Indices) -> Padding | None:
        if not len(counts) or counts.min() == (most := counts.max()):
            return None
        weights = (np.arange(most) < counts[:, None]) * (most / counts[:, None])
        return Padding(upload(weights, self.game.task.device, self.game.dtype), int(counts.sum()))

    def _on_device(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.game.task.device)

    def _planned(self, rows: Indices) -> Tensor:
        """Training rows that are about to be fetched."""
        for backbone in self._engine.backbones.values() if self._ids else ():
            backbone.expect(self._train, rows)
        return self._on_device(rows)

    def _fetch(self, rows: Tensor, phase: str, steps: Sequence[int]) -> Tensor:
        """The inputs of a matrix of rows, each line of which is for one of the `steps`."""
        return in_precision(self._train.drawn(rows, (self._seed, self._request.round, phase), steps), self.game.dtype)

    def _batch(self, inputs: Tensor, rows: Tensor, ids: list[int], phase: str, step: int, **more: Any) -> Batch:
        place = (self._request.round, phase, step)
        # A Dataset may transform its rows anew each time.
        origin = None if self._train.is_lazy else Origin.of(inputs, rows)
        return self._prepared(Batch.of(self._train, inputs, rows, ids, self._seed, place, origin=origin, **more))

    def _prepared(self, batch: Batch) -> Batch:
        spec, labels = self._spec, batch.labels
        if spec.flips_labels:
            hostile = hostile_clients(spec.sampling)
            lying = self._on_device(np.isin(batch.clients, hostile)).view(-1, *[1] * (labels.dim() - 1))
            batch = replace(batch, labels=torch.where(lying, self.game.task.flipped(labels), labels))
        if spec.augment:
            return replace(batch, inputs=crop_and_flip(batch.inputs, batch.streams("augmentation")))
        return batch


def _with_rest(first: Tensor, all_rows: Tensor) -> Tensor:
    return torch.cat([first, all_rows[len(first) :]])


def _mean_of_each(losses: Sequence[Tensor], clients: int) -> Tensor:
    """Each client's mean over the passes that it was in. A pass has rows for the first clients."""
    if all(len(rows) == clients for rows in losses):
        return torch.cat(list(losses), dim=1).mean(1)
    sums, counts = losses[0].new_zeros(clients), np.zeros(clients)
    for rows in losses:
        sums[: len(rows)] += rows.sum(1)
        counts[: len(rows)] += rows.shape[1]
    return sums / upload(counts, sums.device, sums.dtype)


def _filled_up(rows: Sequence[Indices]) -> Indices:
    """Each client's rows, with its first repeated up to the length of the longest."""
    matrix = np.empty((len(rows), max(map(len, rows))), dtype=np.int64)
    for line, own in zip(matrix, rows, strict=True):
        line[: len(own)], line[len(own) :] = own, own[0]
    return matrix
