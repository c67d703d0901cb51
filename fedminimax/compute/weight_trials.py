"""Passes with other weights and rows, which show what gets a gradient and what the losses depend on."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fedminimax.compute.game import Game
from fedminimax.compute.gradients import gradients_of, leaves_of
from fedminimax.compute.trial_pass import trial_batch, trial_losses

# Operations that autograd records, though their derivative is zero wherever it exists.
STEP_FUNCTIONS = {f"{name}Backward0" for name in ("Round", "Floor", "Ceil", "Trunc", "Sign")}
# Before a weight is said to get no gradient, so many other batches and rounds are tried.
FURTHER_TRIALS = 8
# The rows of those further passes.
FURTHER_ROWS = 8
# Sizes of noise, relative to a weight's own: to tell equal layers apart, to show whether the losses depend on a weight,
# and to take a gate past its threshold.
NUDGE, SHAKE, JOLT = 0.05, 0.5, 30
ROUNDING = 1e-6


class Call(NamedTuple):
    """How the layer that holds a weight was run."""

    layer: nn.Module
    is_training: bool
    has_gradients: bool


class Trials:
    """Passes of the task's losses through its own modules. Slots are named by their numbers."""

    def __init__(self, game: Game) -> None:
        self.game = game
        self.start, self.buffers = game.read()
        self._noise = torch.Generator().manual_seed(0)
        self.rows = 2

    def losses(self, z: Tensor, trial: int = 0) -> list[Tensor]:
        """Return what each player descends. Later trials take other rows, in later rounds."""
        task = self.game.task
        first = len(task.trial_rows()) * trial // (FURTHER_TRIALS + 1)
        round = task.config.rounds * trial // FURTHER_TRIALS
        batch = trial_batch(self.game, range(first, first + self.rows), trial, round)
        return trial_losses(self.game, z, self.buffers, batch)

    def unreached(self, losses: Sequence[Tensor]) -> set[int]:
        """Return the slots that their player's losses give no gradient."""
        slots, found = self.game.slots, set[int]()
        for player, own in enumerate(losses):
            numbers = [number for number in range(len(slots)) if self._player(number, losses) == player]
            behind_steps = leaves_of(own) - leaves_of(own, not_through=STEP_FUNCTIONS)
            weights = [slots[number].parameter for number in numbers]
            gradients = gradients_of(own.sum(), weights, keep_graph=player + 1 < len(losses))
            for number, weight, gradient in zip(numbers, weights, gradients, strict=True):
                if gradient is None or weight in behind_steps:
                    found.add(number)
        return found

    def shaken(self, z: Tensor, numbers: Collection[int], share: float = SHAKE) -> Tensor:
        """Return z with noise on these slots. One of zeros gets about as much as a new layer's weights have."""
        views = self.game.views(z := z.clone())
        for weight in (views[number] for number in sorted(numbers)):
            size = float(weight.square().mean().sqrt()) or max(weight.shape, default=1) ** -0.5
            weight += share * size * torch.randn(weight.shape, generator=self._noise).to(weight)
        return self.game.project(z)

    def variants(self, z: Tensor, numbers: Collection[int]) -> Iterator[Tensor]:
        """Yield z with other values in these slots.

        Noise may leave a discrete choice as it is. Negating the layer before an argmax or a sign is sure to change it.
        """
        yield self.shaken(z, numbers)
        layers: dict[nn.Module | None, list[int]] = {}
        for number in sorted(numbers, reverse=True):
            call = self.calls.get(self.game.slots[number].parameter)
            layers.setdefault(call.layer if call else None, []).append(number)
        for own in layers.values():
            views = self.game.views(negated := z.clone())
            for number in own:
                views[number].neg_()
            yield self.game.project(negated)
        yield (jolted := self.shaken(z, numbers, JOLT))
        yield self.game.project(2 * z - jolted)

    def moves(self, z: Tensor, losses: Sequence[Tensor], numbers: Collection[int]) -> bool:
        """Whether these slots change their players' losses, which are `losses` at z."""
        players = {self._player(number, losses) for number in numbers}

        def differs_at(other: Tensor) -> bool:
            try:
                found = self.losses(other)
            except Exception:  # A user's layer may insist on weights of some form.
                return False
            return not all(
                torch.allclose(found[player], losses[player], ROUNDING, equal_nan=True) for player in players
            )

        # Nothing can be told of losses that differ from pass to pass.
        return any(map(differs_at, self.variants(z, numbers))) and not differs_at(z)

    @cached_property
    def calls(self) -> dict[Tensor, Call]:
        with _noting_calls() as calls:
            self.losses(self.start)
        return calls

    def _player(self, number: int, losses: Sequence[Tensor]) -> int:
        return int(len(losses) > 1 and number >= self.game.primal_slots)


@contextmanager
def _noting_calls() -> Iterator[dict[Tensor, Call]]:
    calls: dict[Tensor, Call] = {}

    def note(layer: nn.Module, inputs: object) -> None:
        # Inner layers come later, and so have the last word.
        calls.update(dict.fromkeys(layer.parameters(), Call(layer, layer.training, torch.is_grad_enabled())))

    with register_module_forward_pre_hook(note), warnings.catch_warnings(action="ignore"):
        yield calls
