"""Finding the weights that start at zero, and whose gradient is zero for as long as they stay there."""

from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from fedminimax.compute.reach import Reach, Reaches
from fedminimax.compute.weight_trials import FURTHER_TRIALS, NUDGE, Trials

# So little noise gives a gradient to a product of zeros, and none to a hinge that is satisfied.
HAIR = 1e-3
MOST_TRIED = 8


class HeldAtZero(NamedTuple):
    """Slots are named by their numbers."""

    # One of these would give the others a gradient, if it had one itself.
    by_each_other: frozenset[int] = frozenset()
    # A penalty on a layer for other rows looks the same, so these may yet train.
    alone: frozenset[int] = frozenset()


def held_at_zero(trials: Trials) -> HeldAtZero:
    """`trials` has noted its first pass. The noise of a private run moves every weight."""
    if trials.game.task.config.dp != "none" or not trials.zeros & trials.reaches.of(Reach.ZERO):
        return HeldAtZero()
    trials.take_more_rows()
    with suppress(Exception):  # A user's layer may insist on weights of some form.
        z, stuck = _after_training(trials)
        if not (stuck and (freed := stuck & _freed_by(trials, z, stuck))):
            return HeldAtZero()
        for number in sorted(freed)[:MOST_TRIED]:
            if others := (freed - {number}) & _freed_by(trials, z, {number}):
                return HeldAtZero(by_each_other=frozenset({number, *others}))
        return HeldAtZero(alone=frozenset(freed))
    return HeldAtZero()


def _after_training(trials: Trials) -> tuple[Tensor, set[int]]:
    """Move every slot that gets a gradient, until no further one does. Return that point, and the zeros left."""
    reaches, moved = Reaches(trials.game), trials.reaches.of(Reach.FAINT, Reach.FULL)
    z, trial = trials.shaken(trials.start, moved, NUDGE), 0
    while trial <= FURTHER_TRIALS and trials.zeros - moved:
        reaches.note(trials.losses(z, trial))
        if further := reaches.of(Reach.FAINT, Reach.FULL) - moved:
            z, moved, trial = trials.shaken(z, further, NUDGE), moved | further, 0
        else:
            trial += 1
    return z, trials.zeros - moved


def _freed_by(trials: Trials, z: Tensor, numbers: set[int]) -> set[int]:
    """Return the slots that have a gradient once these have left zero."""
    reaches = Reaches(trials.game)
    reaches.note(trials.losses(trials.shaken(z, numbers, HAIR)))
    return reaches.of(Reach.FAINT, Reach.FULL)
