"""Sums of clipped per-example fields, as DP-SGD needs them.

Each example goes through as a client with a batch of one, so none can reach another's field. That would copy a dense
layer's weights for each example. But there an example's gradient is s·xᵀ, with x the input and s the bias's gradient,
so its length is ‖s‖·‖x‖, and the clipped sum is one matrix product (Goodfellow, 2015).

A dual field is often a mean in which a small group's rows weigh much. Clipped with the rest, those rows would weigh no
more than any other, and the game would settle elsewhere. So where the task bounds that field, the players are clipped
apart: the dual part is scaled down to fit a share of the bound, and scaled up again once it has its noise.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.compute.engine import Engine
from fedminimax.compute.fusion.layers import SharedWeight
from fedminimax.compute.game import Buffers
from fedminimax.data.dataset import Indices
from fedminimax.tasks import Batch
from fedminimax.utils.memory import upload

# The dual player's share of the squared bound, where the players are clipped apart.
DUAL_SHARE = 0.2


class ByClient:
    """Turns [examples, ...] into [clients, the most examples of one, ...], filled up with zeros, and back."""

    def __init__(self, owners: Indices, clients: int, device: torch.device) -> None:
        """`owners` are the examples' clients, in ascending order."""
        places = np.arange(len(owners)) - np.searchsorted(owners, owners)
        self._shape = (clients, int(places.max()) + 1)
        self.owners, self._places = upload(np.stack([owners, owners * self._shape[1] + places]), device)

    def spread(self, rows: Tensor) -> Tensor:
        filled = rows.new_zeros(self._shape[0] * self._shape[1], *rows.shape[1:]).index_copy_(0, self._places, rows)
        return filled.unflatten(0, self._shape)

    def gathered(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self._places)


class _OfOwner(SharedWeight):
    def __init__(self, weight: Tensor, by_client: ByClient) -> None:
        self._weight, self._by_client = weight, by_client
        self.inputs: list[Tensor] = []

    def times(self, x: Tensor) -> Tensor:
        self.inputs.append(x.detach())
        outputs = torch.bmm(self._by_client.spread(x).flatten(1, -2), self._weight.mT)
        return self._by_client.gathered(outputs.view(len(outputs), -1, *x.shape[1:-1], outputs.shape[-1]))


class ExampleClipper:
    def __init__(self, engine: Engine, bound: float) -> None:
        self._engine, self._game, self._bound = engine, engine.game, bound
        # What the dual field is divided by, and the bound on the result. `_bound` is then that on the primal field.
        self._dual_units, self._dual_bound = None, bound * math.sqrt(DUAL_SHARE)
        dual_bounds = self._game.clipping.dual_bounds
        if dual_bounds is not None and len(dual_bounds) == self._game.dual_size:
            self._dual_units = dual_bounds.to(self._game.task.device, self._game.dtype) / self._dual_bound
            self._bound = bound * math.sqrt(1 - DUAL_SHARE)
        # The slot of each weight that examples share, with that of its bias.
        self.dense = self._dense_layers() if engine.shares_weights else {}
        if self.dense:
            z, batch, buffers = engine.trial_arguments(samples=1)
            _, shared = self._fields(z, ByClient(np.zeros(1, np.int64), 1, z.device), batch, buffers)
            # The formula holds for a layer that sees one vector of each example, once.
            self.dense = {slot: bias for slot, bias in self.dense.items() if _dimensions(shared[slot].inputs) == [3]}
        sizes = [slot.parameter.numel() for slot in self._game.slots]
        self._sizes = {slot: size for slot, size in enumerate(sizes) if slot not in self.dense}
        self.at_a_time = engine.group_size(1, parameters=sum(self._sizes.values()))

    def clipped_sum(self, z: Tensor, owners: Indices, batch: Batch, buffers: Buffers) -> Tensor:
        """For each row of z. `batch` has a row for each example, and one that is not finite counts as zero."""
        by_client = ByClient(owners, len(z), z.device)
        fields, shared = self._fields(z, by_client, batch, buffers)
        inputs = {slot: weight.inputs[0].flatten(1).to(z.dtype, copy=True) for slot, weight in shared.items()}
        slopes = self._by_slot(fields)
        dual = self._taken_from(fields)
        squares = torch.linalg.vector_norm(fields, dim=1).double().square()
        for slot, bias in self.dense.items():
            squares += (_lengths(slopes[bias]) * _lengths(inputs[slot])).square()
        factors = (self._bound / squares.sqrt().clamp(min=self._bound)).nan_to_num_(0).to(z.dtype)
        if self._game.clipping.weights:
            weights = self._game.clipping.weights(self._game.y(z)[by_client.owners], batch)
            factors *= weights.nan_to_num(0).clamp(0, 1)
        for rows in (fields, *inputs.values()):
            rows.nan_to_num_(0, 0, 0)
        is_owner = by_client.owners == torch.arange(len(z), device=z.device)[:, None]
        total = (factors * is_owner) @ fields
        if dual is not None:
            total[:, -dual.shape[1] :] = is_owner.to(z.dtype) @ dual
        if not self.dense:
            return total
        sums = self._by_slot(total)
        for slot, bias in self.dense.items():
            clipped = by_client.spread(slopes[bias] * factors[:, None])
            sums[slot] = torch.bmm(clipped.mT, by_client.spread(inputs[slot])).flatten(1)
        return torch.cat([sums[slot] for slot in sorted(sums)], dim=1)

    def restored(self, noisy: Tensor) -> Tensor:
        """Return a clipped sum in the field's own units. Its noise must have been added by now."""
        if self._dual_units is None:
            return noisy
        return self._game.join(self._game.x(noisy), self._game.y(noisy) * self._dual_units)

    def _taken_from(self, fields: Tensor) -> Tensor | None:
        """Return the examples' dual fields, scaled and clipped, and leave zeros. None if they are clipped with all."""
        if self._dual_units is None:
            return None
        own = fields[:, -len(self._dual_units) :]
        scaled = (own / self._dual_units).nan_to_num_(0, 0, 0)
        own.zero_()
        factors = self._dual_bound / _lengths(scaled).clamp(min=self._dual_bound)
        return scaled * factors.to(scaled.dtype)[:, None]

    def _fields(
        self, z: Tensor, by_client: ByClient, batch: Batch, buffers: Buffers
    ) -> tuple[Tensor, dict[int, _OfOwner]]:
        """Each example's field, less the parts for the weights that are shared, and those weights."""
        if not self.dense:
            return self._engine.unpenalised(z[by_client.owners], batch, buffers).field, {}
        views = self._game.views(z)
        shared = {slot: _OfOwner(views[slot], by_client) for slot in self.dense}
        weights = [shared.get(slot) or view.index_select(0, by_client.owners) for slot, view in enumerate(views)]
        return self._engine.at_weights(weights, batch, buffers).field, shared

    def _by_slot(self, fields: Tensor) -> dict[int, Tensor]:
        return dict(zip(self._sizes, fields.split(list(self._sizes.values()), dim=1), strict=True))

    def _dense_layers(self) -> dict[int, int]:
        game = self._game
        slots: dict[Tensor, int] = {
            slot.parameter: number for number, slot in enumerate(game.slots[: game.primal_slots])
        }
        layers = [each for network in game.networks.values() for each in network.modules() if type(each) is nn.Linear]
        return {slots[each.weight]: slots[each.bias] for each in layers if {each.weight, each.bias} <= slots.keys()}


def _dimensions(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.dim() for tensor in tensors]


def _lengths(rows: Tensor) -> Tensor:
    """In float64, where a tiny slope's does not vanish beside a huge input's."""
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
