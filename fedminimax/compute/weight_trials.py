"""Passes with other weights and rows, which show what gets a gradient and what the losses depend on."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fedminimax.compute.game import HALVES, Game
from fedminimax.compute.reach import Reach, Reaches, player_of
from fedminimax.compute.trial_pass import trial_batch, trial_losses

# Before a weight is said to get no gradient, so many other batches and rounds are tried.
FURTHER_TRIALS = 8
# The rows of those further passes.
FURTHER_ROWS = 8
# Sizes of noise, relative to a weight's own: to tell equal layers apart, to show whether the losses depend on a weight,
# and to take a gate past its threshold.
NUDGE, SHAKE, JOLT = 0.05, 0.5, 30
ROUNDING = 1e-6
# The least change in a mean loss that is no rounding, in full and in half precision.
LEAST_CHANGE, LEAST_COARSE_CHANGE = 1e-4, 0.02
# How often the way between two points is halved in search of a slope.
HALVINGS = 16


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
        self.zeros = {number for number, weight in enumerate(game.views(self.start)) if not weight.any()}
        self.reaches = Reaches(game)
        weights = (weight for network in game.networks.values() for weight in network.parameters())
        self._is_coarse = game.task.config.precision in HALVES or any(each.dtype in HALVES.values() for each in weights)

    def take_more_rows(self) -> None:
        task = self.game.task
        self.rows = max(2, min(FURTHER_ROWS, task.config.batch_size, len(task.network_builder.trial_rows)))

    def losses(self, z: Tensor, trial: int = 0) -> list[Tensor]:
        """Return what each player descends. Later trials take other rows, in later rounds."""
        task = self.game.task
        first = len(task.network_builder.trial_rows) * trial // (FURTHER_TRIALS + 1)
        round = task.config.rounds * trial // FURTHER_TRIALS
        batch = trial_batch(self.game, range(first, first + self.rows), trial, round)
        return trial_losses(self.game, z, self.buffers, batch)

    def shaken(self, z: Tensor, numbers: Collection[int], share: float = SHAKE) -> Tensor:
        """Return z with noise on these slots. One of zeros gets about as much as a new layer's weights have."""
        views = self.game.views(z := z.clone())
        for weight in (views[number] for number in sorted(numbers)):
            size = float(weight.square().mean().sqrt()) or max(weight.shape, default=1) ** -0.5
            weight += share * size * torch.randn(weight.shape, generator=self._noise).to(weight)
        return self.game.project(z)

    def variants(self, z: Tensor, numbers: Collection[int], jolts: bool = True) -> Iterator[Tensor]:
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
        if jolts:
            yield (jolted := self.shaken(z, numbers, JOLT))
            yield self.game.project(2 * z - jolted)

    def moves(self, z: Tensor, losses: Sequence[Tensor], numbers: Collection[int]) -> bool:
        """Whether these slots change their players' losses, which are `losses` at z."""
        players = {player_of(self.game, number, losses) for number in numbers}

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

    def stuck(self, z: Tensor, numbers: set[int]) -> set[int]:
        """Return those of these slots that have no slope, if they change their players' losses even so.

        A dead ReLU or a satisfied hinge is flat only in places, and has a slope on the way to any other loss.
        """
        while numbers := numbers & self.reaches.flat():
            here = self._means(z, numbers)
            # In half precision, the rounding of jolted weights would pass for a change.
            variants = self.variants(z, numbers, jolts=not self._is_coarse)
            other = next((each for each in variants if self._differ(here, self._means(each, numbers))), None)
            if other is None or self._differ(here, self._means(z, numbers)):
                break
            jumps = self._jumps_between(z, other, numbers)
            if numbers <= self.reaches.flat():
                # A faint gradient may be a true one, unless the losses change all at once.
                return numbers if jumps or numbers <= self.reaches.of(Reach.ZERO) else set()
        return set()

    def _jumps_between(self, near: Tensor, far: Tensor, numbers: set[int]) -> bool:
        """Whether the losses jump. This closes in on where they change most, until a slot shows a slope."""
        at_near, at_far = self._means(near, numbers), self._means(far, numbers, notes=True)
        for _ in range(HALVINGS):
            if not numbers <= self.reaches.flat():
                return False
            at_middle = self._means(middle := (near + far) / 2, numbers, notes=True)
            if (at_middle - at_near).norm() > (at_far - at_middle).norm():
                far, at_far = middle, at_middle
            else:
                near, at_near = middle, at_middle
        return self._differ(at_near, at_far)

    def _means(self, z: Tensor, numbers: Collection[int], notes: bool = False) -> Tensor:
        """Return the mean loss of each player that has one of these slots. If it `notes`, the gradients count too."""
        try:
            losses = self.losses(z)
        except Exception:  # A user's layer may insist on weights of some form.
            return torch.tensor([torch.nan])
        if notes:
            self.reaches.note(losses)
        players = sorted({player_of(self.game, number, losses) for number in numbers})
        return torch.stack([losses[player].detach().cpu().double().mean() for player in players])

    def _differ(self, one: Tensor, other: Tensor) -> bool:
        """Losses that are not finite tell nothing."""
        least = LEAST_COARSE_CHANGE if self._is_coarse else LEAST_CHANGE
        return bool((other.isfinite() & ((one - other).abs() > least * one.abs().clamp(min=1))).any())

    @cached_property
    def calls(self) -> dict[Tensor, Call]:
        with _noting_calls() as calls:
            self.losses(self.start)
        return calls


@contextmanager
def _noting_calls() -> Iterator[dict[Tensor, Call]]:
    calls: dict[Tensor, Call] = {}

    def note(layer: nn.Module, inputs: object) -> None:
        # Inner layers come later, and so have the last word.
        calls.update(dict.fromkeys(layer.parameters(), Call(layer, layer.training, torch.is_grad_enabled())))

    with register_module_forward_pre_hook(note), warnings.catch_warnings(action="ignore"):
        yield calls
