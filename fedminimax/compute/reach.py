"""How much of a gradient each trainable weight has had in the trial passes so far."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import torch
from torch import Tensor, nn

from fedminimax.compute.game import Game
from fedminimax.compute.gradients import gradients_of
from fedminimax.config.code_digests import is_own

# Beside a player's largest gradient, so small a share may be what rounding leaves of zero, as in that of x / x.
FAINT_SHARE = 1e-5


class Reach(IntEnum):
    NONE = 0
    ZERO = 1
    FAINT = 2
    FULL = 3


class Reaches:
    """Slots are named by their numbers."""

    def __init__(self, game: Game) -> None:
        self._game, self._best = game, [Reach.NONE] * len(game.slots)
        self._trusted = set(_trusted(game))

    def of(self, *reaches: Reach) -> set[int]:
        return {number for number, best in enumerate(self._best) if best in reaches}

    def flat(self) -> set[int]:
        return self.of(Reach.ZERO, Reach.FAINT)

    def doubtful(self) -> set[int]:
        return self.of(Reach.NONE) | self.flat()

    def note(self, losses: Sequence[Tensor]) -> None:
        """Differentiate each player's losses."""
        slots = self._game.slots
        for player, own in enumerate(losses):
            numbers = [number for number in range(len(slots)) if player_of(self._game, number, losses) == player]
            weights = [slots[number].parameter for number in numbers]
            gradients = gradients_of(own.sum(), weights, keep_graph=player + 1 < len(losses))
            sizes = {number: _size(each) for number, each in zip(numbers, gradients, strict=True) if each is not None}
            largest = max(sizes.values(), default=0)
            for number, size in sizes.items():
                self._best[number] = max(self._best[number], self._reach(number, size, largest))

    def _reach(self, number: int, size: float, largest: float) -> Reach:
        weight = self._game.slots[number].parameter
        if weight in self._trusted:
            return Reach.FULL
        if size == 0:
            return Reach.ZERO
        # Many a sound network has a bias with a faint gradient, before a BatchNorm or a softmax.
        return Reach.FAINT if weight.dim() > 1 and size < FAINT_SHARE * largest else Reach.FULL


def player_of(game: Game, number: int, losses: Sequence[Tensor]) -> int:
    """Return the place in `losses` of those that this slot descends."""
    return int(len(losses) > 1 and number >= game.primal_slots)


def _size(gradient: Tensor) -> float:
    """Return its largest value. One that is not a number counts as huge."""
    return float(gradient.to_dense().abs().max().nan_to_num(torch.inf)) if gradient.numel() else 0


def _trusted(game: Game) -> Iterator[Tensor]:
    """Yield the weights whose gradient is sound whatever its value."""
    config = game.task.config
    if not is_own(config.task):
        yield from (slot.parameter for slot in game.slots if not (slot.name and is_own(config.model)))
    for network in game.networks.values():
        for layer in network.modules():
            # The row for padding changes the losses and gets zeros by design. The trial rows may use no other.
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None:
                yield from layer.parameters()
