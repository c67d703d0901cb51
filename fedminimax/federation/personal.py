"""`--personal`: layers that each client trains for itself, as in FedPer (Arivazhagan et al., 2019).

The algorithm never sees them. A field is taken with the client's own layers in their place, and is zero there. Each
local step also moves them along their own gradient, through the same optimiser, and with no correction for drift.

Under `--dp example` that gradient is a part of the noisy field. So the layers are within ε, and carry nothing exact
into later replies. Under `--dp client` they are exact, and reach the server only through replies that are clipped and
get noise. The server then cannot take their mean, so each update pulls the server's copy of them towards the client's.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fedminimax.compute.personal import OWN, PersonalLayers
from fedminimax.federation.field import Field, Move
from fedminimax.federation.messages import Replies, Reply
from fedminimax.tasks import Batch

# The longest pull, as a share of the update to the shared layers. Clipped together, those keep 89% of the bound.
PULL_SHARE = 0.5


class PersonalField(Field):
    def __init__(self, inner: Field, layers: PersonalLayers, weights: Tensor) -> None:
        """`weights` are the clients' own as the request finds them. Their own statistics are in `inner.buffers`."""
        self._inner = inner
        self._layers = layers
        self._places = layers.places
        self.buffers = inner.buffers
        self._own = weights
        self._own_field = torch.zeros_like(weights)
        # What the algorithm's points have in the layers' place. A step shows it.
        self._servers_copy = weights

    def batches(self, steps: int) -> Iterator[Batch]:
        return self._inner.batches(steps)

    def batch_of_round(self) -> Batch:
        return self._inner.batch_of_round()

    def on_batch(self, z: Tensor, batch: Batch, track: bool) -> Tensor:
        return self._shared_part(self._inner.on_batch(self._with(z, self._own), batch, track), track)

    def on_all_rows(self, z: Tensor, track: bool) -> Tensor:
        return self._shared_part(self._inner.on_all_rows(self._with(z, self._own), track), track)

    def moved(self, z: Tensor, direction: Tensor, move: Move, track: bool) -> Tensor:
        self._servers_copy = z[..., self._places]
        if not track:
            return self._with(self._inner.moved(z, direction, move, track), self._servers_copy)
        moved = self._inner.moved(self._with(z, self._own), self._with(direction, self._own_field), move, track)
        self._own = moved[:, self._places]
        return self._with(moved, self._servers_copy)

    def package(self, reply: Reply, logged: dict[str, Tensor]) -> Replies:
        replies, layers = self._inner.package(reply, logged), self._layers
        vectors = dict(replies.vectors)
        if "update" in vectors:
            reply.state = reply.state | {OWN: layers.packed(self._own, self.buffers)}
            if layers.are_followed:
                vectors["update"] = self._with_pull(vectors["update"])
        shared = {name: rows for name, rows in replies.buffer_changes.items() if name not in layers.buffers}
        return replace(replies, vectors=vectors, buffer_changes=shared)

    def _with(self, rows: Tensor, personal: Tensor) -> Tensor:
        clients = len(self._own)
        return rows.expand(clients, -1).index_copy(1, self._places, personal.expand(clients, -1))

    def _shared_part(self, field: Tensor, track: bool) -> Tensor:
        if track:
            self._own_field = field[:, self._places]
            self.buffers = self._inner.buffers
        return field.index_fill_(1, self._places, 0)

    def _with_pull(self, updates: Tensor) -> Tensor:
        """Clients' layers stay far apart, so the whole way there would crowd the rest out of a clipped update."""
        pull = self._own - self._servers_copy
        longest = PULL_SHARE * updates[:, self._layers.shared_places].norm(dim=1, keepdim=True)
        shortening = (longest / pull.norm(dim=1, keepdim=True)).nan_to_num_(0).clamp_(max=1)
        return self._with(updates, shortening * pull)
