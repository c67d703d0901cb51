"""The two ways to show a task its point: a whole group fused, or one client in the resident modules."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.compute.backbone import Backbone
from fedminimax.compute.fusion import Fused, Mapped
from fedminimax.compute.game import Buffers, Game
from fedminimax.models.adapters import each_tensor
from fedminimax.tasks import Batch
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.randomness import seed_torch


class FusedPoint:
    def __init__(
        self, game: Game, networks: Mapping[str, Fused | Mapped], weights: Sequence[Any], buffers: Buffers, batch: Batch
    ) -> None:
        """`weights` are those of each slot, with a row for each client, or else a `SharedWeight`."""
        self.leaves = [each.requires_grad_() for each in weights if isinstance(each, Tensor)]
        self._game, self._networks, self._buffers = game, networks, buffers
        self._generators = []
        if any(network.draws for network in networks.values()):
            self._generators = [torch.Generator(game.task.device).manual_seed(seed) for seed in _module_seeds(batch)]
        self._weights: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for slot, leaf in zip(game.slots, weights, strict=True):
            self._weights[slot.part][slot.name] = leaf

    def __getitem__(self, variable: str) -> Tensor:
        return self._weights[variable][""]

    def run(self, network: str, inputs: Tensor, *, track: bool = True) -> Tensor:
        prefix = f"{network}."
        own = {name.removeprefix(prefix): rows for name, rows in self._buffers.items() if name.startswith(prefix)}
        with self._game.computing():
            outputs, own = self._networks[network](self._weights[network], own, inputs, self._generators)
        if track:
            self._buffers = self._buffers | {prefix + name: rows for name, rows in own.items()}
        return outputs.to(self._game.dtype)

    def buffers(self) -> Buffers:
        return self._buffers


class ResidentPoint:
    """Copies one client into the task's own modules, which then run as they do anywhere else.

    `torch.func.functional_call` would save the copy, but silently breaks aliased layers and activation checkpointing.
    """

    def __init__(
        self, game: Game, backbones: Mapping[str, Backbone], z: Tensor, buffers: Buffers, batch: Batch
    ) -> None:
        self.leaves: list[Tensor] = [slot.parameter for slot in game.slots]
        self._game, self._backbones, self._origin = game, backbones, batch.origin
        game.write(z, buffers)
        game.train(batch_size=batch.labels.shape[1])
        seed_torch(_module_seeds(batch)[0], z.device)

    def __getitem__(self, variable: str) -> Tensor:
        return self._game.variables[variable][None]

    def run(self, network: str, inputs: Tensor, *, track: bool = True) -> Tensor:
        module = self._game.networks[network]
        backbone, rows = self._backbones.get(network), self._origin and self._origin.rows_of(inputs)
        with self._game.computing(), nullcontext() if track else _on_copies_of_buffers(module):
            if backbone and rows is not None:
                outputs = backbone.outputs(self._game.task.dataset.train, rows[0])
            else:
                # The copy is for modules that change their input in place: the batch may be used again.
                outputs = module(inputs[0].clone())
        return each_tensor(outputs, lambda rows: in_precision(rows[None], self._game.dtype))

    def buffers(self) -> Buffers:
        return {name: buffer[None] for name, buffer in self._game.read_buffers().items()}


@contextmanager
def _on_copies_of_buffers(network: nn.Module) -> Iterator[None]:
    """Writing the old values back would spoil the backward pass, which may have kept the buffers."""
    own = [(layer, name, buffer) for layer in network.modules() for name, buffer in layer.named_buffers(recurse=False)]
    for layer, name, buffer in own:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in own:
            setattr(layer, name, buffer)


def _module_seeds(batch: Batch) -> list[int]:
    return [int(rng.integers(2**32)) for rng in batch.streams("modules")]
