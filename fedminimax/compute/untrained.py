"""Finding the trainable weights that would never train.

A weight is judged by whether a gradient reaches it, and not by that gradient's value, which may well be zero at first.
One that none reaches is harmless if the losses do not depend on it: it is a spare head, or a layer for other rows.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn

from fedminimax.compute.engine import Engine
from fedminimax.compute.game import Game
from fedminimax.compute.gradients import leaves_of
from fedminimax.compute.untrained_messages import (
    attribute_paths,
    layers_of,
    of_cut,
    of_nothing_to_train,
    of_strays,
    of_unused,
)
from fedminimax.compute.weight_trials import FURTHER_ROWS, FURTHER_TRIALS, NUDGE, Trials
from fedminimax.models.recurrent import differentiable, recurrent_layers
from fedminimax.models.traces import traceless
from fedminimax.utils.randomness import borrowed_generators


class Untrained(NamedTuple):
    """Both are sentences for the user, and empty if there is nothing to say."""

    # Of weights that change the losses and would never train.
    fault: str
    # Of weights that the losses on the trial rows do not depend on.
    unused: str


def untrained_weights(engine: Engine) -> Untrained:
    """One pass on two trial rows settles it for most networks. No weight, buffer or generator is left changed."""
    game, frozen = engine.game, engine.game.frozen()
    trials, kept = Trials(game), {name: frozen[name].clone() for name in engine.changing_frozen}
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
    trials = Trials(game)
    with borrowed_generators(0, game.task.device), torch.enable_grad(), traceless(*game.networks.values()):
        losses = trials.losses(trials.start)
        seen = {leaf for own in losses for leaf in leaves_of(own)}
        unseen = {number for number, slot in enumerate(game.slots) if slot.parameter not in seen}
        return bool(unseen and unseen - trials.unreached(losses))


def _judged(trials: Trials) -> Untrained:
    game = trials.game
    # Found before the pass, so that a tensor which the pass leaves in an attribute is not taken for a weight.
    paths = attribute_paths(game)
    losses = trials.losses(trials.start)
    outside = {leaf for own in losses for leaf in leaves_of(own)} - {slot.parameter for slot in game.slots}
    strays = [leaf for leaf in outside if isinstance(leaf, nn.Parameter) or leaf in paths]
    unreached = trials.unreached(losses)
    if strays and (fault := of_strays(game, strays, paths, trials.calls)):
        return Untrained(fault, "")
    unreached, cut = _looked_into(trials, unreached) if unreached else (unreached, set())
    if cut:
        return Untrained(of_cut(game, cut, trials.calls), "")
    if not unreached:
        return Untrained("", "")
    if len(unreached) == len(game.slots):
        return Untrained(of_nothing_to_train(game), "")
    return Untrained("", of_unused(game, unreached))


def _looked_into(trials: Trials, unreached: set[int]) -> tuple[set[int], set[int]]:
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
            layers = layers_of(trials.game, unreached).values()
            return unreached, {number for numbers in layers if trials.moves(z, losses, numbers) for number in numbers}
    return unreached, set()
