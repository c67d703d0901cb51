"""`--personal`: layers that each client trains for itself, as in FedPer (Arivazhagan et al., 2019).

The algorithm never sees them. A field is taken with the client's own layers in their place, and is zero there. Each
local step also moves them along their own gradient, through the same optimiser, and with no correction for drift.

Under `--dp example` that gradient is a part of the noisy field. So the layers are within ε, and carry nothing exact
into later replies. Under `--dp client` they are exact, and reach the server only through replies that are clipped and
get noise.

The shared model cannot take their mean under `--dp client`, nor at real sites without masks, which would have to send
them. It then has a copy of its own, which each update moves by one step.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedminimax.compute.game import Buffers
from fedminimax.compute.personal import OWN, PersonalLayers
from fedminimax.federation.field import Field, Move
from fedminimax.federation.messages import Replies, Reply
from fedminimax.federation.steadying import Steadying
from fedminimax.tasks import Batch

# The length of that step, against the update to the shared layers. Clipped together, those keep 89% of the bound.
COPYS_SHARE = 0.5


class PersonalField(Field):
    def __init__(
        self, inner: Field, layers: PersonalLayers, weights: Tensor, statistics: Buffers, steadying: Steadying | None
    ) -> None:
        """`weights` and `statistics` are the clients' own, as the request finds them."""
        self._inner = inner
        self._layers = layers
        self._places = layers.places
        self._servers_statistics = {name: inner.buffers[name] for name in statistics}
        self.buffers = inner.buffers = inner.buffers | statistics
        self._own = self._found = weights
        self._steadying = steadying
        self._own_field = torch.zeros_like(weights)
        # The algorithm's point before its first step.
        self._start: Tensor | None = None

    def batches(self, steps: int) -> Iterator[Batch]:
        return self._inner.batches(steps)

    def batch_of_round(self) -> Batch:
        return self._inner.batch_of_round()

    def on_batch(self, z: Tensor, batch: Batch, track: bool) -> Tensor:
        return self._shared_part(self._inner.on_batch(self._with(z, self._own), batch, track), track)

    def on_all_rows(self, z: Tensor, track: bool) -> Tensor:
        return self._shared_part(self._inner.on_all_rows(self._with(z, self._own), track), track)

    def moved(self, z: Tensor, direction: Tensor, move: Move, track: bool) -> Tensor:
        if not track:
            return self._with(self._inner.moved(z, direction, move, track), z[..., self._places])
        if self._start is None and self._layers.server_has_copy:
            self._start = z.clone()
        direction = self._with(direction, self._own_field)
        if self._steadying:
            direction = self._steadying(direction)
        moved = self._inner.moved(self._with(z, self._own), direction, move, track)
        self._own = moved[:, self._places]
        return self._with(moved, z[..., self._places])

    def package(self, reply: Reply, logged: dict[str, Tensor]) -> Replies:
        if self._steadying:  # Nobody else will undo the round.
            self._own = self._own.where(self._own.isfinite().all(1, keepdim=True), self._found)
        if "update" in reply.vectors:
            reply.state = reply.state | {OWN: self._layers.packed(self._own, self.buffers)}
        replies = self._inner.package(reply, logged)
        shared = {name: rows for name, rows in replies.buffer_changes.items() if name not in self._layers.buffers}
        if self._start is None or "update" not in reply.vectors:
            return replace(replies, buffer_changes=shared)
        reply.vectors["update"] = self._with_step_of_copy(reply.vectors["update"], self._start)
        # The copy's pass is counted, and moves the copy's statistics. All else goes by the clients' own steps.
        with_copy = self._inner.package(reply, logged)
        return replace(with_copy, buffer_changes=with_copy.buffer_changes | shared, reports=replies.reports)

    def _with(self, rows: Tensor, personal: Tensor) -> Tensor:
        clients = len(self._own)
        return rows.expand(clients, -1).index_copy(1, self._places, personal.expand(clients, -1))

    def _shared_part(self, field: Tensor, track: bool) -> Tensor:
        if track:
            self._own_field = field[:, self._places]
            self.buffers = self._inner.buffers
        return field.index_fill_(1, self._places, 0)

    def _with_step_of_copy(self, updates: Tensor, start: Tensor) -> Tensor:
        """Return the updates with a step along the gradient of the server's copy, taken on one more batch."""
        self._inner.buffers = self._inner.buffers | self._servers_statistics
        gradient = self._inner.on_batch(start, self._inner.batch_of_round(), track=True)[:, self._places]
        length = COPYS_SHARE * updates[:, self._layers.shared_places].norm(dim=1, keepdim=True)
        return self._with(updates, -length * normalize(gradient, dim=1))
