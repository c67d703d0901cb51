"""The layers that `--personal` names, and how a client's state holds them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedminimax.compute.game import Buffers, Game
from fedminimax.errors import InputError, suggestion
from fedminimax.models.fine_tuning import is_named_by

HEAD = "head"
# In a client's state: 1 if it has been drawn, and then its weights and its statistics.
OWN = "personal layers"


class PersonalLayers:
    """Which values of z, and which buffers, stay with each client."""

    def __init__(self, names: Sequence[str], game: Game, server_has_copy: bool) -> None:
        """With `server_has_copy`, the server trains a copy of the layers, in place of taking the clients' mean."""
        self.server_has_copy = server_has_copy
        keys = {key for name in names for key in _keys(name, game)}
        self.slots = [number for number, slot in enumerate(game.slots) if f"{slot.part}.{slot.name}" in keys]
        if names and len(self.slots) >= sum(bool(slot.name) for slot in game.slots):
            raise InputError("--personal leaves nothing to share. Name fewer layers, or give --fine-tune-steps alone.")
        floats = {name: buffer for name, buffer in game.read_buffers().items() if buffer.is_floating_point()}
        self.buffers = {name: buffer.shape for name, buffer in floats.items() if name in keys}
        mask = torch.cat([torch.full((s.parameter.numel(),), n in self.slots) for n, s in enumerate(game.slots)])
        places = (each.nonzero().flatten().to(game.task.device) for each in (mask, ~mask))
        self.places, self.shared_places = places
        # Of the pieces of a state.
        self.sizes = [1, len(self.places), *(shape.numel() for shape in self.buffers.values())]
        self.state_size = sum(self.sizes) if names else 0
        self.are_averaged = bool(names) and not server_has_copy

    def packed(self, weights: Tensor, buffers: Buffers) -> Tensor:
        """The clients' state."""
        statistics = (buffers[name].flatten(1).to(weights.dtype) for name in self.buffers)
        return torch.cat([weights.new_ones(len(weights), 1), weights, *statistics], dim=1)

    def unpacked(self, state: Tensor, z: Tensor, buffers: Buffers) -> tuple[Tensor, Buffers]:
        """Each client's weights and statistics. One that has not been drawn yet has those of `z` and `buffers`."""
        first = self.packed(z[None, self.places], {name: buffers[name][None] for name in self.buffers})
        _, weights, *statistics = state.where(state[:, :1] > 0, first).split(self.sizes, dim=1)
        pairs = zip(self.buffers.items(), statistics, strict=True)
        return weights, {
            name: rows.reshape(len(state), *shape).to(buffers[name].dtype) for (name, shape), rows in pairs
        }

    def put_into(self, state: Tensor, z: Tensor, buffers: Buffers) -> tuple[Tensor, Buffers]:
        """Return the model with the weights and statistics of one state in it."""
        weights, statistics = self.unpacked(state[None], z, buffers)
        return z.index_copy(0, self.places, weights[0]), buffers | {name: rows[0] for name, rows in statistics.items()}


def _keys(name: str, game: Game) -> list[str]:
    """Of the weights and buffers that a name or pattern stands for, each with its network's name in front."""
    trained = [f"{slot.part}.{slot.name}" for slot in game.slots if slot.name]
    keys = [*trained, *game.read_buffers()]
    found = [key for key in keys if is_named_by(name, key) or is_named_by(name, key.partition(".")[2])]
    if not found and name.lower() == HEAD:
        task = game.task
        for part, network in game.networks.items():
            if network in task.network_builder.classifiers:
                head = task.network_builder.tuning.head_of(network, task.network_builder.trial_rows.inputs(slice(0, 2)))
                found += [f"{part}.{key}" for key in head]
    if not set(found) & set(keys):
        layers = list(dict.fromkeys(key.partition(".")[2].rpartition(".")[0] or key for key in keys))
        choices = [*([HEAD] if game.task.network_builder.classifiers else []), *layers]
        raise InputError(
            f"--personal {name} names no layer that is trained.{suggestion(name, choices)} Choose from: "
            f"{', '.join(choices[:20])}."
        )
    return found
