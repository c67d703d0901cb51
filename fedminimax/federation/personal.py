"""`--personal`: layers that each client trains for itself, as in FedPer (Arivazhagan et al., 2019).

The algorithm never sees them. A field is taken with the client's own layers in their place, and is zero there. Each
local step also moves them along their own gradient, through the same optimiser, and with no correction for drift.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedminimax.compute.personal import OWN, PersonalLayers
from fedminimax.federation.clients import Clients
from fedminimax.federation.messages import Replies, Reply
from fedminimax.tasks import Batch


class PersonalClients(Clients):
    def __init__(self, layers: PersonalLayers, first: Tensor, *arguments: Any) -> None:
        """`first` is a z whose personal layers are those with which a client begins."""
        super().__init__(*arguments)
        self._layers, self._places = layers, layers.places
        self.own, statistics = layers.unpacked(self.state[OWN], first, self._request.buffers)
        self._buffers |= statistics
        self._own_field = torch.zeros_like(self.own)

    def field(self, z: Tensor, batch: Batch, *, track: bool = True) -> Tensor:
        return self._shared_part(super().field(self._with(z, self.own), batch, track=track), track)

    def field_change(self, z: Tensor, start: Tensor, batch: Batch) -> Tensor:
        return self.field(z, batch).sub_(self.field(start, batch, track=False))

    def full_field(self, z: Tensor, *, track: bool = False) -> Tensor:
        return self._shared_part(super().full_field(self._with(z, self.own), track=track), track)

    def step(self, z: Tensor, direction: Tensor) -> Tensor:
        moved = super().step(self._with(z, self.own), self._with(direction, self._own_field))
        self.own = moved[:, self._places]
        return self._with(moved, z[..., self._places])

    def look_ahead(self, z: Tensor, direction: Tensor) -> Tensor:
        return self._with(super().look_ahead(z, direction), z[..., self._places])

    def package(self, reply: Reply) -> Replies:
        replies = super().package(reply)
        if "update" in reply.vectors:
            reply.state = reply.state | {OWN: self._layers.packed(self.own, self._buffers)}
        shared = {name: rows for name, rows in replies.buffer_changes.items() if name not in self._layers.buffers}
        return replace(replies, buffer_changes=shared)

    def _with(self, rows: Tensor, personal: Tensor) -> Tensor:
        return rows.expand(len(self), -1).index_copy(1, self._places, personal.expand(len(self), -1))

    def _shared_part(self, field: Tensor, track: bool) -> Tensor:
        if track:
            self._own_field = field[:, self._places]
        return field.index_fill_(1, self._places, 0)
