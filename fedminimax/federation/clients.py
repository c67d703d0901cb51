"""What an algorithm's client method works with."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.errors import InputError
from fedminimax.federation.field import Field, mean_of_each
from fedminimax.federation.group import Group
from fedminimax.federation.load import Overshoot
from fedminimax.federation.local_optimiser import LocalOptimiser
from fedminimax.federation.messages import Rates, Replies, Reply
from fedminimax.federation.noise import Noise
from fedminimax.tasks import Batch
from fedminimax.tasks.task import logged
from fedminimax.utils.memory import upload
from fedminimax.utils.randomness import stream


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
        self, group: Group, field: Field, state: Mapping[str, Tensor], rates: Rates, overshoot: Overshoot | None
    ) -> None:
        """`overshoot` follows the steps for the automatic rate, and is the one that follows `field`."""
        spec, request = group.spec, group.request
        self.game = group.game
        self.state = state
        self._group = group
        self._field = field
        self._overshoot = overshoot
        # How many of the first clients have steps left to take.
        self._stepping = len(group)
        self._noise = Noise(group.ids, partial(stream, spec.seed, "noise", request.round, request.phase))
        rules = spec.optimiser.rules(self.game, rates, self._noise)
        self._optimiser = LocalOptimiser(rules, self.game, rates, overshoot)
        self._logged: dict[str, list[Tensor]] = {}
        self._generators: dict[str, list[np.random.Generator]] = {}

    def __len__(self) -> int:
        return len(self._group.ids)

    @property
    def replies_add_up(self) -> bool:
        """False under a robust rule or client-level privacy, where a running sum of answers would gather errors."""
        return self._group.spec.replies_add_up

    @property
    def steps(self) -> int | Tensor:
        steps = self._group.steps
        most, fewest = int(steps[0]), int(steps[-1])
        return most if most == fewest else upload(steps[:, None], self.game.task.device, self.game.dtype)

    @property
    def ids(self) -> list[int]:
        return list(self._group.ids)

    @property
    def buffers(self) -> Buffers:
        """As the tracked passes have left them."""
        return self._field.buffers

    def random(self, purpose: str) -> list[np.random.Generator]:
        if purpose not in self._generators:
            group = self._group
            place = (group.request.round, group.request.phase, purpose)
            self._generators[purpose] = [stream(group.spec.seed, "client's own", *place, each) for each in group.ids]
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
        for batch in self._field.batches(steps):
            self._stepping = len(batch.clients)
            yield batch
        self._stepping = len(self)

    def batch_of_round(self) -> Batch:
        """Return one more batch. It is the same in every phase of the round, except under `--dp example`."""
        return self._field.batch_of_round()

    def field(self, z: Tensor, batch: Batch, *, track: bool = True) -> Tensor:
        """Return Gᵢ(z; batch), at each client's own point or at one that they share.

        Pass `track=False` for a step's extra passes: they update neither the buffers nor the training loss.
        Tracking is the default because BatchNorm suffers less from two updates a step than from none.
        """
        return self._field.on_batch(z, batch, track)

    def field_change(self, z: Tensor, start: Tensor, batch: Batch) -> Tensor:
        """Return Gᵢ(z; batch) − Gᵢ(start; batch). Only the first is tracked."""
        return self._field.change(z, start, batch)

    def full_field(self, z: Tensor, *, track: bool = False) -> Tensor:
        """Return Gᵢ(z) on all of each client's data. Pass `track=True` where it is a step's own pass."""
        return self._field.on_all_rows(z, track)

    def step(self, z: Tensor, direction: Tensor) -> Tensor:
        """Return z − η·direction at this round's rates, through the local optimiser, projected."""
        return self._field.moved(z, direction, self._step, track=True)

    def look_ahead(self, z: Tensor, direction: Tensor) -> Tensor:
        """Return where `step` would lead, and leave the optimiser's momentum as it is."""
        if self._overshoot:
            self._overshoot.note_field(direction[: self._stepping])
        return self._field.moved(z, direction, partial(self._step, remember=False), track=False)

    def unless_done(self, new: Tensor, old: Tensor | float) -> Tensor:
        if self._stepping < len(self):
            new[self._stepping :] = old[self._stepping :] if isinstance(old, Tensor) else old
        return new

    def package(self, reply: Reply) -> Replies:
        """Add to an algorithm's reply what travels with it, such as buffers and reports."""
        means = {name: mean_of_each(values, len(self)) for name, values in self._logged.items()}
        replies = self._field.package(reply, means)
        return replace(replies, noise_seconds=self._noise.seconds) if self._noise.seconds else replies

    def _step(self, z: Tensor, direction: Tensor, remember: bool = True) -> Tensor:
        return self.unless_done(self._optimiser.step(z, direction, remember=remember, stepping=self._stepping), z)
