"""Finding the trainable weights that would never train.

A weight is judged by whether a gradient reaches it, and not by that gradient's value, which may well be zero at first.
One that none reaches is harmless if the losses do not depend on it: it is a spare head, or a layer for other rows.
"""

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fedminimax.compute.engine import Engine
from fedminimax.compute.game import Game, Slot
from fedminimax.compute.gradients import gradients_of, leaves_of
from fedminimax.compute.trial_pass import trial_batch, trial_losses
from fedminimax.models.adapters import uncompiled_name
from fedminimax.models.copying import reachable
from fedminimax.models.recurrent import differentiable, recurrent_layers
from fedminimax.models.traces import traceless
from fedminimax.utils.randomness import borrowed_generators
from fedminimax.utils.text import some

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
MOST_NAMED = 3


class Untrained(NamedTuple):
    """Both are sentences for the user, and empty if there is nothing to say."""

    # Of weights that change the losses and would never train.
    fault: str
    # Of weights that the losses on the trial rows do not depend on.
    unused: str


class Call(NamedTuple):
    """How the layer that holds a weight was run."""

    layer: nn.Module
    is_training: bool
    has_gradients: bool


def untrained_weights(engine: Engine) -> Untrained:
    """One pass on two trial rows settles it for most networks. No weight, buffer or generator is left changed."""
    game, frozen = engine.game, engine.game.frozen()
    trials, kept = _Trials(game), {name: frozen[name].clone() for name in engine.changing_frozen}
    recurrent = recurrent_layers(*game.networks.values())
    with borrowed_generators(0, game.task.device), torch.enable_grad(), differentiable(recurrent):
        try:
            return _judged(trials)
        finally:
            game.write(trials.start, trials.buffers)
            for name, values in kept.items():
                frozen[name].copy_(values)


def hidden_from_autograd(game: Game) -> bool:
    """Whether some weight gets its gradient only from a backward pass within another, as in a re-entrant checkpoint."""
    trials = _Trials(game)
    with borrowed_generators(0, game.task.device), torch.enable_grad(), traceless(*game.networks.values()):
        losses = trials.losses(trials.start)
        seen = {leaf for own in losses for leaf in leaves_of(own)}
        unseen = {number for number, slot in enumerate(game.slots) if slot.parameter not in seen}
        return bool(unseen and unseen - trials.unreached(losses))


class _Trials:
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


def _judged(trials: _Trials) -> Untrained:
    game = trials.game
    # Found before the pass, so that a tensor which the pass leaves in an attribute is not taken for a weight.
    paths = _paths(game)
    losses = trials.losses(trials.start)
    outside = {leaf for own in losses for leaf in leaves_of(own)} - {slot.parameter for slot in game.slots}
    strays = [leaf for leaf in outside if isinstance(leaf, nn.Parameter) or leaf in paths]
    unreached = trials.unreached(losses)
    if strays and (fault := _of_strays(game, strays, paths, trials.calls)):
        return Untrained(fault, "")
    unreached, cut = _looked_into(trials, unreached) if unreached else (unreached, set())
    if cut:
        return Untrained(_of_cut(game, cut, trials.calls), "")
    if not unreached:
        return Untrained("", "")
    names = some(_layers(game, unreached), MOST_NAMED)
    if len(unreached) == len(game.slots):
        return Untrained(f"no loss depends on {names}, so nothing would train. Compute the losses from it.", "")
    return Untrained("", f"no loss on a trial batch depends on {names}, which trains only where another batch uses it.")


def _looked_into(trials: _Trials, unreached: set[int]) -> tuple[set[int], set[int]]:
    """Return the slots that further passes do not reach either, and those of them that change the losses."""
    # At the start, a layer of zeros such as a new head hides all that comes before it.
    zeros = [number for number, weight in enumerate(trials.game.views(trials.start)) if not weight.any()]
    # Experts that start as copies of each other hide their router.
    z = trials.shaken(trials.shaken(trials.start, zeros), range(len(trials.game.slots)), NUDGE)
    trials.rows = max(2, min(FURTHER_ROWS, trials.game.task.config.batch_size))
    with suppress(Exception):  # A user's layer may insist on weights of some form.
        losses = trials.losses(z)
        unreached = unreached & trials.unreached(losses)
        if unreached and trials.moves(z, losses, unreached):
            for trial in range(1, FURTHER_TRIALS + 1):
                unreached &= trials.unreached(trials.losses(z, trial))
            layers = _layers(trials.game, unreached).values()
            return unreached, {number for numbers in layers if trials.moves(z, losses, numbers) for number in numbers}
    return unreached, set()


def _layers(game: Game, numbers: Collection[int]) -> dict[str, list[int]]:
    """Return these slots under the names of the largest layers that have no other slot."""

    def enclosing(slot: Slot) -> list[str]:
        return list(accumulate(_name(game, slot).split("."), lambda path, word: f"{path}.{word}"))

    others = {name for number, slot in enumerate(game.slots) if number not in numbers for name in enclosing(slot)}
    layers: dict[str, list[int]] = {}
    for number in sorted(numbers):
        *outer, own = enclosing(game.slots[number])
        name = next((name for name in outer if name not in others), own)
        layers.setdefault(name, []).append(number)
    return layers


def _name(game: Game, slot: Slot) -> str:
    """The weights of the run's model have the names that --freeze takes."""
    is_the_model = game.networks.get(slot.part) is game.task.model
    return uncompiled_name(slot.name if is_the_model else f"{slot.part}.{slot.name}".strip("."))


def _of_cut(game: Game, numbers: set[int], calls: dict[Tensor, Call]) -> str:
    slots = [game.slots[number] for number in sorted(numbers)]
    names = some((_name(game, slot) for slot in slots), MOST_NAMED)
    if (call := calls.get(slots[0].parameter)) and not call.has_gradients:
        cause = (
            "The layer runs without gradients, as under torch.no_grad() or in a re-entrant checkpoint whose inputs "
            "need none. Drop the no_grad, or checkpoint with use_reentrant=False"
        )
    else:
        cause = "The path to the loss is cut, as by detach(), .data, NumPy, argmax or rounding. Make it differentiable"
    can_freeze = all(game.networks.get(slot.part) is game.task.model for slot in slots) and len(slots) < len(game.slots)
    flag = f", or give --freeze {','.join(_layers(game, numbers))}" if can_freeze else ""
    return (
        f"the loss depends on {names}, which no gradient reaches and which would never train. {cause}. "
        f"To keep such weights fixed, call requires_grad_(False) on them{flag}."
    )


def _of_strays(game: Game, strays: list[Tensor], paths: dict[Tensor, str], calls: dict[Tensor, Call]) -> str:
    """Of weights that the losses use, and that belong to no player."""
    given = game.task.config.model
    originals = given.named_parameters() if isinstance(given, nn.Module) else ()
    if names := [uncompiled_name(name) for name, weight in originals if weight in set(strays)]:
        return (
            f"the run trains a copy of the model, and that copy still uses the original's {some(names, MOST_NAMED)}, "
            "which would never train. Reach each layer through self, and not through a global variable."
        )

    def is_fixed(weight: Tensor) -> bool:
        """A network in evaluation mode beside the model, such as a teacher, is not meant to train."""
        return weight in calls and not calls[weight].is_training and weight not in set(game.task.model.parameters())

    def name(weight: Tensor) -> str:
        owner = f" in a {type(calls[weight].layer).__name__}" if weight in calls else ""
        return paths.get(weight) or f"a weight of shape {tuple(weight.shape)}{owner}"

    if not (names := sorted(name(weight) for weight in strays if not is_fixed(weight))):
        return ""
    return (
        f"the loss depends on {some(names, MOST_NAMED)}, which is not among any player's parameters and would never "
        "train. Hold layers in an nn.ModuleList or nn.ModuleDict and tensors as nn.Parameter, and list a task's parts "
        "in its primal or dual. To keep such weights fixed, call requires_grad_(False) on them."
    )


def _paths(game: Game) -> dict[Tensor, str]:
    """Return the attribute in which the model, another network or the task holds each tensor that wants a gradient."""
    paths: dict[Tensor, str] = {}
    for root in (vars(game.task), game.networks, game.task.model):
        paths |= {value: path for path, value in reachable(root) if isinstance(value, Tensor) and value.requires_grad}
    return paths


@contextmanager
def _noting_calls() -> Iterator[dict[Tensor, Call]]:
    calls: dict[Tensor, Call] = {}

    def note(layer: nn.Module, inputs: object) -> None:
        # Inner layers come later, and so have the last word.
        calls.update(dict.fromkeys(layer.parameters(), Call(layer, layer.training, torch.is_grad_enabled())))

    with register_module_forward_pre_hook(note), warnings.catch_warnings(action="ignore"):
        yield calls
