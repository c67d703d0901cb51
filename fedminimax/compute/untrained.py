"""Finding the trainable weights that would never train.

Those change the losses, and yet get no gradient or only one of zero, whatever the weights and the batch. A gradient of
zero at the start means nothing, as long as other weights can end it. A weight that the losses do not depend on is a
spare head, or a layer for other rows.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import nn

from fedminimax.compute.engine import Engine
from fedminimax.compute.gradients import among_causes, leaves_of
from fedminimax.compute.reach import Reach
from fedminimax.compute.untrained_messages import (
    attribute_paths,
    layers_of,
    of_computed,
    of_cut,
    of_deadlock,
    of_nothing_to_train,
    of_recast,
    of_shared_memory,
    of_strays,
    of_unused,
    of_zero_start,
)
from fedminimax.compute.weight_trials import FURTHER_TRIALS, NUDGE, Trials
from fedminimax.compute.zero_starts import held_at_zero
from fedminimax.models.recurrent import differentiable, recurrent_layers
from fedminimax.utils.randomness import borrowed_generators, exact_kernels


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
    with borrowed_generators(0, game.task.device), exact_kernels(), torch.enable_grad(), differentiable(recurrent):
        try:
            return _judged(trials)
        finally:
            game.write(trials.start, trials.buffers)
            for name, values in kept.items():
                frozen[name].copy_(values)


def _judged(trials: Trials) -> Untrained:
    game = trials.game
    if any(dtype.is_complex for dtype in game.recast.values()):
        return Untrained(of_recast(game), "")
    if fault := of_shared_memory(game):
        return Untrained(fault, "")
    # Found before the pass, so that a tensor which the pass leaves in an attribute is not taken for a weight.
    paths = attribute_paths(game)
    losses = trials.losses(trials.start)
    computed = [tensor for tensor in paths if not tensor.is_leaf]
    if stale := {paths[tensor] for own in losses for tensor in among_causes(own, computed)}:
        return Untrained(of_computed(stale), "")
    outside = {leaf for own in losses for leaf in leaves_of(own)} - {slot.parameter for slot in game.slots}
    strays = [leaf for leaf in outside if isinstance(leaf, nn.Parameter) or leaf in paths]
    trials.reaches.note(losses)
    if strays and (fault := of_strays(game, strays, paths, trials.calls)):
        return Untrained(fault, "")
    at_zero = held_at_zero(trials)
    if at_zero.by_each_other:
        return Untrained(of_deadlock(game, at_zero.by_each_other), "")
    if trials.reaches.doubtful() and (cut := _cut_off(trials)):
        return Untrained(of_cut(game, cut, trials.calls), "")
    if len(trials.reaches.of(Reach.NONE)) == len(game.slots):
        return Untrained(of_nothing_to_train(game), "")
    unused = trials.reaches.of(Reach.NONE, Reach.ZERO)
    doubts = [of_unused(game, unused)] if unused else []
    doubts += [of_zero_start(game, at_zero.alone)] if at_zero.alone else []
    return Untrained("", " ".join(doubts))


def _cut_off(trials: Trials) -> set[int]:
    """Return the slots that change the losses, and that further passes give no gradient to follow either."""
    reaches = trials.reaches
    # At the start, a layer of zeros such as a new head hides all that comes before it.
    z = trials.shaken(trials.start, trials.zeros)
    # Experts that start as copies of each other hide their router.
    z = trials.shaken(z, range(len(trials.game.slots)), NUDGE)
    trials.take_more_rows()
    with suppress(Exception):  # A user's layer may insist on weights of some form.
        reaches.note(losses := trials.losses(z))

        def among(numbers: set[int]) -> set[int]:
            unreached = numbers & reaches.of(Reach.NONE)
            moving = unreached if unreached and trials.moves(z, losses, unreached) else set()
            return moving | trials.stuck(z, numbers)

        if among(reaches.doubtful()):
            for trial in range(1, FURTHER_TRIALS + 1):
                reaches.note(trials.losses(z, trial))
            layers = layers_of(trials.game, reaches.doubtful()).values()
            return {number for numbers in layers for number in among(set(numbers))} & reaches.doubtful()
    return set()
