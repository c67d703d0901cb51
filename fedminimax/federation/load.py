"""A round's load: the length of its steps, as a share of what the problem bears.

A step η·G promises to lower the loss by η·‖G‖². Steps that promise more than there is to gain are too long, whatever
the network's size or the inputs' scale, which is the idea of Polyak's step size. So the load is the larger of

    at the clients:  their mean overshoot, Σ η·‖Gₖ − Gₖ₊₁‖²/2, over (3 + K/30) times the loss of a constant model
    at the server:   the promise of the mean update, ‖update‖²/(K·η), over a share of the loss of an untrained one

The overshoot is what noise and curvature take back of the steps' promises. A straight path has little, however long.
A model that is far worse than those, as on unscaled inputs, has more to gain, and its present loss then counts.

Where no loss shows what is to be gained, the server takes how far the round has moved the weights. That is so under
--dp example, and in an adversarial game, whose discriminator grows as sharp as any rate allows.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.config.specs import Spec
from fedminimax.federation.outcome import Outcome
from fedminimax.utils.memory import upload

# What clients report for the rate: their load, and their loss at the round's start.
TOLD = LOAD, START_LOSS = "load", "start_loss"
OVERSHOOT_A_ROUND, OVERSHOOT_A_STEP = 3, 1 / 30
# A round may promise this share of an untrained model's loss. In a game, the dual player takes some of it back.
PROMISE, PROMISE_IN_A_GAME = 0.25, 0.6
HIGHEST_PRIVATE_LOAD = 2
# Under --dp example, a round's update may be this share of the weights. Fewer than a small layer has count as so long.
PRIVATE_MOVE, SHORTEST_WEIGHTS = 0.05, 5
# A dual player that is clipped apart keeps its full pace, and would run ahead of a network that moves so little.
MOVE_BESIDE_A_DUAL = 0.25
# In an adversarial game, K steps may move x by √K times this share of its length.
ADVERSARIAL_MOVE = 0.014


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
        self._private_move = game.clipping.pace * move * _weights_length(game) if spec.dp == "example" else 0
        self._first_length = game.x(game.read()[0]).norm() if game.task.is_adversarial else None

    def __call__(self, phase: Phase, rate: float, outcome: Outcome) -> float:
        """Return the phase's load, or 0 if it says nothing of the rate."""
        at_clients = self._at_clients(phase, outcome)
        if phase.update is None or self._spec.dp == "client" or self._spec.is_undefended:
            return at_clients
        return max(at_clients, self._gain * self._at_server(phase.update, phase.steps, rate, outcome))

    def _at_clients(self, phase: Phase, outcome: Outcome) -> float:
        if LOAD not in phase.told:
            return 0
        told = float(phase.told[LOAD])
        if self._spec.dp == "client":  # Noise must not pass for a round that ran away, or for an idle one.
            return min(max(told, 0.1), HIGHEST_PRIVATE_LOAD)
        allowed = max(outcome.scale.constant, PROMISE * abs(outcome.loss))
        return told * self._game.loss_scale.constant / allowed

    def _at_server(self, update: Tensor, steps: float, rate: float, outcome: Outcome) -> float:
        game = self._game
        if self._spec.dp == "example":
            return float(game.at_primal_rate(update).norm()) / self._private_move
        if self._first_length is not None:
            move = float(game.x(update).norm() / self._first_length.clamp(min=1))
            return move / (ADVERSARIAL_MOVE * math.sqrt(max(steps, 1)))
        length = float(game.at_primal_rate(update).norm())
        promise = length**2 / max(steps * rate * self._most_stretch, 1e-30)
        share = PROMISE_IN_A_GAME if game.task.dual else PROMISE
        return promise / max(share * outcome.scale.untrained, PROMISE * abs(outcome.loss))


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
