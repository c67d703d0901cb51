"""The two ways to show a task its point: a whole group fused, or one client in the resident modules."""

from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from fedminimax.federation.fused import Fused
from fedminimax.federation.game import Buffers, Game
from fedminimax.randomness import seed_torch
from fedminimax.tasks import Batch


class FusedPoint:
    def __init__(self, game: Game, networks: Mapping[str, Fused], z: Tensor, buffers: Buffers) -> None:
        self.leaves = [view.requires_grad_() for view in game.views(z.detach())]
        self._networks, self._buffers = networks, buffers
        self._weights: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for slot, leaf in zip(game.slots, self.leaves, strict=True):
            self._weights[slot.part][slot.name] = leaf

    def __getitem__(self, variable: str) -> Tensor:
        return self._weights[variable][""]

    def run(self, network: str, inputs: Tensor) -> Tensor:
        prefix = f"{network}."
        own = {name.removeprefix(prefix): rows for name, rows in self._buffers.items() if name.startswith(prefix)}
        outputs, own = self._networks[network](self._weights[network], own, inputs)
        self._buffers = self._buffers | {prefix + name: rows for name, rows in own.items()}
        return outputs

    def buffers(self) -> Buffers:
        return self._buffers


class ResidentPoint:
    """Copies one client into the task's own modules, which then run as they do anywhere else.

    `torch.func.functional_call` would save the copy, but silently breaks aliased layers and activation checkpointing.
    """

    def __init__(self, game: Game, z: Tensor, buffers: Buffers, batch: Batch) -> None:
        self.leaves: list[Tensor] = [slot.parameter for slot in game.slots]
        self._game = game
        game.write(z, buffers)
        game.train(batch_size=batch.labels.shape[1])
        seed_torch(int(batch.streams("modules")[0].integers(2**32)), z.device)

    def __getitem__(self, variable: str) -> Tensor:
        return self._game.variables[variable][None]

    def run(self, network: str, inputs: Tensor) -> Tensor:
        # The copy is for modules that change their input in place: the batch may be used again.
        return self._game.networks[network](inputs[0].clone())[None]

    def buffers(self) -> Buffers:
        return {name: buffer[None] for name, buffer in self._game.read_buffers().items()}
