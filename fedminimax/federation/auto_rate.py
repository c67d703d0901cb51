"""The primal rate that sets itself. It is one rate for all clients, so none of them is favoured.

The rate is steered to where a round's load is 1. A round whose load is far above that has run away.

A step η·G promises to lower the loss by η·‖G‖². Steps that promise more than there is to gain are too long, whatever
the network's size or the inputs' scale, which is the idea of Polyak's step size. So the load is the larger of

    at the clients:  their mean overshoot, Σ η·‖Gₖ − Gₖ₊₁‖²/2, over (2 + K/10) times the loss of a constant model
    at the server:   the promise of the mean update, ‖update‖²/(K·η), over 0.6 times the loss of an untrained one

The overshoot is what noise and curvature take back of the steps' promises. A straight path has little, however long.
A model that is far worse than those, as on unscaled inputs, has more to gain: a third of its own loss then counts.
Under --dp neither can be told from the noise, so lengths take their place.

In an adversarial game no loss is to be gained, and the discriminator grows as sharp as any rate allows. So in place
of the promise, the server takes how far the round has moved the generator, against the length of its weights.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.config.specs import Spec
from fedminimax.utils.memory import upload

# The most by which the rate grows in a round: while the load is a small part of its aim, and from then on.
FIRST_GROWTH, GROWTH, SMALL_PART = 3, 1.4, 0.1
# Few networks bear much more than this, and an untrained one's load does not yet show it.
FIRST_GROWTH_UP_TO = 0.05
# How much of the earlier rounds is remembered. A round's load depends on who is drawn, so one says little.
MEMORY = 0.95
# The aim is 1/√(1 + round/this), to calm the noise. It does not depend on --rounds, so a run can be made longer.
PATIENT_ROUNDS = 100
# A loss that nears 0 bears any rate, until one hard batch wrecks the model. So after these rounds the rate stays
# below twice the highest that held in them, and that bound falls as 1/√round.
SEARCHING_ROUNDS = 200
LOWEST_RATE = 1e-30
# Half the rate of a round that ran away becomes a ceiling, which rises by RECOVERY each round.
RUNAWAY_LOAD, RECOVERY = 30, 1.02
# After so many in a row, the rate is at most a millionth of what it was, and not the cause.
MOST_UNDONE_IN_A_ROW = 20
# Rates lie on a grid, so that the rounding in which numbers of ranks differ does not reach them.
RATES_PER_DOUBLING = 16


# What clients report for the rate: their load, and their loss at the round's start.
TOLD = LOAD, START_LOSS = "load", "start_loss"
OVERSHOOT_A_ROUND, OVERSHOOT_A_STEP, PROMISE = 2, 0.1, 0.6
START_SHARE = 1 / 3
HIGHEST_PRIVATE_LOAD = 2
# Under --dp example, a round's update may be this share of the weights. Fewer than a small layer has count as so long.
PRIVATE_MOVE, SHORTEST_WEIGHTS = 0.05, 5
# A dual player that is clipped apart keeps its full pace, and would run ahead of a network that moves so little.
MOVE_BESIDE_A_DUAL = 0.25
# In an adversarial game, K steps may move x by √K times this share of its length. The load stays near 0 until the
# discriminator has learnt something, so only a bound keeps the first rounds from throwing the generator far off.
ADVERSARIAL_MOVE, HIGHEST_IF_ADVERSARIAL = 0.014, 0.05


@dataclass(frozen=True, kw_only=True)
class RateSpec(Spec):
    optimiser: str
    adam_epsilon: float
    momentum: float
    worker_momentum: float
    server_lr: float
    server_momentum: float
    max_delay: int
    dp: str
    clip: float
    # Attackers are expected, and no rule or filter keeps them from setting the update's length.
    is_undefended: bool


class Overshoot:
    """Follows the fields along a group's local path. An algorithm's direction may smooth away what they show."""

    def __init__(self, game: Game, rate: float, cohort: int, clients: int) -> None:
        self._game, self._rate, self._cohort = game, rate, cohort
        self._last: Tensor | None = None
        self._total = torch.zeros(clients, dtype=game.dtype, device=game.task.device)
        # What clipping, momentum or Adam made of the last step's length. It counts as another rate.
        self._stretch = torch.ones_like(self._total)
        self._steps, self._has_stepped = np.zeros(clients), False

    def note_field(self, field: Tensor) -> None:
        """It may have rows for only the first clients, which still step."""
        own = self._game.at_primal_rate(field)
        if self._last is None:
            self._last = own.clone()  # The algorithm may change it in place.
            return
        last, total, stretch = self._last, self._total, self._stretch
        if (stepping := len(own)) < len(last):
            last, total, stretch = last[:stepping], total[:stepping], stretch[:stepping]
        total.addcmul_(stretch, _norms(last.sub_(own)).square_())
        last.copy_(own)

    def note_step(self, direction: Tensor, taken: Tensor, stepping: int | None = None) -> None:
        self._steps[:stepping] += 1
        self._has_stepped = True
        if taken is not direction:
            asked, got = (_norms(self._game.at_primal_rate(each[:stepping])) for each in (direction, taken))
            self._stretch[:stepping] = got / (asked + 1e-20)

    def load(self) -> Tensor | None:
        """Each client's, or None if there was no step. It is finite, so that a client can say that it ran away."""
        if self._last is None or not self._has_stepped:
            return None
        # No field follows the last to confirm it, but the mean over the cohort does.
        total = self._total + self._stretch * _norms(self._last).square() / self._cohort
        allowed = self._game.loss_scale.constant * (OVERSHOOT_A_ROUND + OVERSHOOT_A_STEP * self._steps)
        return (total * upload(self._rate / 2 / allowed, total.device, total.dtype)).nan_to_num(1e30, 1e30)


class Phase(NamedTuple):
    # The means of what its clients reported for the rate.
    told: dict[str, Tensor]
    update: Tensor | None
    steps: float


class LoadMeter:
    """The server's side."""

    def __init__(self, spec: RateSpec, game: Game) -> None:
        self._spec, self._game = spec, game
        # Late updates do not see one another, so those under way add up as one.
        self._gain = max(1, spec.server_lr * _amplification(spec.server_momentum)) * (1 + spec.max_delay / 2)
        # The most that Adam or the clients' momentum makes of the rate.
        self._most_stretch = 1 / spec.adam_epsilon if spec.optimiser == "adam" else _amplification(spec.momentum)
        self._most_stretch *= _amplification(spec.worker_momentum)
        move = PRIVATE_MOVE if game.clipping.dual_bounds is None else MOVE_BESIDE_A_DUAL
        self._private_move = move * _weights_length(game) if spec.dp == "example" else 0
        self._first_length = game.x(game.read()[0]).norm() if game.task.is_adversarial else None

    def __call__(self, phase: Phase, rate: float) -> float:
        """0 if the phase says nothing of the rate."""
        spec, scale = self._spec, self._game.loss_scale
        if phase.update is None and LOAD not in phase.told:
            return 0
        at_clients = float(phase.told.get(LOAD, 0))
        if spec.dp == "client":  # Noise must not pass for a round that ran away, or for an idle one.
            return min(max(at_clients, 0.1), HIGHEST_PRIVATE_LOAD)
        length = 0 if phase.update is None else float(self._game.at_primal_rate(phase.update).norm())
        if spec.dp == "example":
            return self._gain * length / self._private_move

        to_gain = START_SHARE * float(phase.told.get(START_LOSS, 0))
        at_clients /= max(1, to_gain / scale.constant)
        if spec.is_undefended:
            return at_clients
        if self._first_length is not None and phase.update is not None:
            move = self._gain * float(self._game.x(phase.update).norm() / self._first_length.clamp(min=1))
            return max(at_clients, move / (ADVERSARIAL_MOVE * math.sqrt(max(phase.steps, 1))))
        promise = self._gain * length**2 / max(phase.steps * rate * self._most_stretch, 1e-30)
        return max(at_clients, promise / (PROMISE * max(scale.untrained, to_gain)))


def winsorised(told: Tensor, f: int) -> Tensor:
    """Within the range of the honest clients' numbers, whatever f others report."""
    ordered, f = told.sort().values, min(f, (len(told) - 1) // 2)
    return told.clamp(ordered[f], ordered[-1 - f])


def _amplification(momentum: float) -> float:
    return 1 / max(1 - momentum, 0.01)


def _weights_length(game: Game) -> float:
    """Were all weights as small as those of the layer with the smallest, which noise harms first."""
    matrices = [slot.parameter.detach() for slot in game.slots if slot.name and slot.parameter.dim() > 1]
    sizes = [float(matrix.square().mean().sqrt()) for matrix in matrices]
    return max(SHORTEST_WEIGHTS, math.sqrt(game.primal_size) * min(filter(None, sizes), default=0))


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1)


@dataclass
class AutoRate:
    wanted: float
    highest: float
    ceiling: float
    # The rate of the last round that was played.
    last: float
    # Sums over rounds in which the past decays: of the load for each unit of rate, and of 1.
    steepness: float = 0
    rounds: float = 0
    highest_held: float = 0
    is_near: bool = False
    undone: int = 0
    undone_in_a_row: int = 0

    @classmethod
    def starting(cls, spec: RateSpec, is_adversarial: bool = False) -> Self:
        first, highest = 1e-3, HIGHEST_IF_ADVERSARIAL if is_adversarial else 100.0
        if spec.optimiser == "adam":  # Its steps are as long as the rate in each coordinate, unless ε damps them.
            first, highest = 3e-5, min(highest, max(3e-3, spec.adam_epsilon))
        if spec.dp == "example":  # No load shows the local steps, so none may be much longer than 1.
            highest = min(highest, 2 / spec.clip)
        if spec.dp != "none":  # Its rounds are few and dear, and clipping bounds the harm of a bold start.
            first *= 30
        return cls(min(first, highest), highest, ceiling=highest, last=min(first, highest))

    @property
    def rate(self) -> float:
        return 2 ** (round(RATES_PER_DOUBLING * math.log2(self.wanted)) / RATES_PER_DOUBLING)

    @property
    def is_rising(self) -> bool:
        """Whether only its greatest growth has held it back in the last round. The grid may hide a step of that."""
        return self.rate > GROWTH * self.last / 2 ** (1 / RATES_PER_DOUBLING)

    def observe(self, load: float, round: int, schedule: float) -> None:
        """`schedule` was the round's multiplier on the rate. The rate does not grow to make up for it."""
        self.steepness = MEMORY * self.steepness + load / self.rate
        self.rounds = MEMORY * self.rounds + 1
        self.ceiling, self.undone_in_a_row = min(self.highest, RECOVERY * self.ceiling), 0
        fitting = self.rounds / max(self.steepness, 1e-30) / math.sqrt(1 + round / PATIENT_ROUNDS)
        grown = self.wanted * (GROWTH if self.is_near else FIRST_GROWTH)
        self.is_near |= grown > min(SMALL_PART * fitting, FIRST_GROWTH_UP_TO)
        if round < SEARCHING_ROUNDS:
            self.highest_held = max(self.highest_held, self.rate)
        else:
            self.ceiling = min(self.ceiling, 2 * self.highest_held * math.sqrt(SEARCHING_ROUNDS / round))
        unscheduled = max(self.wanted, fitting * min(1, schedule))
        self.wanted = max(LOWEST_RATE, min(fitting, unscheduled, grown, self.ceiling))

    def back_off(self) -> None:
        # Before any round has held, nothing says that the right rate is near.
        self.wanted = max(self.rate / (2 if self.rounds else 10), LOWEST_RATE)
        if not self.undone_in_a_row:  # Further ones may be due to the point that they start from.
            self.ceiling = self.wanted
        self.is_near = True
        self.undone += 1
        self.undone_in_a_row += 1
