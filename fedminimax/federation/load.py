"""A round's load: how hard its rate drives training, where 1 is about right.

A step η·G promises to lower the loss by η·‖G‖². Steps that promise more than there is to gain are too long, whatever
the network's size or the inputs' scale, which is the idea of Polyak's step size. So the load is the larger of

    at the clients:  their mean overshoot, Σ η·‖Gₖ − Gₖ₊₁‖²/2, over (2 + K/10) times the loss of a constant model
    at the server:   the promise of the mean update, ‖update‖²/(K·η), over 0.6 times the loss of an untrained one

The overshoot is what noise and curvature take back of the steps' promises. A straight path has little, however long.
A model that is far worse than those, as on unscaled inputs, has more to gain: a third of its own loss then counts.
Under --dp neither can be told from the noise, so lengths take their place.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust

# What clients report for the rate: their load, and their loss at the round's start.
TOLD = LOAD, START_LOSS = "load", "start_loss"
OVERSHOOT_A_ROUND, OVERSHOOT_A_STEP, PROMISE = 2, 0.1, 0.6
START_SHARE = 1 / 3
HIGHEST_PRIVATE_LOAD = 2
# Under --dp example, a round's update may be this share of the weights. Fewer than a small layer has count as so long.
PRIVATE_MOVE, SHORTEST_WEIGHTS = 0.05, 5


class Overshoot:
    """Follows the fields along a group's local path. An algorithm's direction may smooth away what they show."""

    def __init__(self, game: Game, rate: float, cohort: int) -> None:
        self._game, self._rate, self._cohort = game, rate, cohort
        self._last: Tensor | None = None
        # What clipping, momentum or Adam made of the last step's length. It counts as another rate.
        self._stretch: Tensor | float = 1
        self._total: Tensor | float = 0
        self._steps = 0

    def note_field(self, field: Tensor) -> None:
        own = self._game.at_primal_rate(field)
        if self._last is None:
            self._last = own.clone()  # The algorithm may change it in place.
            return
        self._total = self._total + self._stretch * _norms(self._last.sub_(own)).square()
        self._last.copy_(own)

    def note_step(self, direction: Tensor, taken: Tensor) -> None:
        self._steps += 1
        if taken is not direction:
            asked, got = (_norms(self._game.at_primal_rate(each)) for each in (direction, taken))
            self._stretch = got / (asked + 1e-20)

    def load(self) -> Tensor | None:
        """Each client's, or None if there was no step. It is finite, so that a client can say that it ran away."""
        if self._last is None or not self._steps:
            return None
        # No field follows the last to confirm it, but the mean over the cohort does.
        total = self._total + self._stretch * _norms(self._last).square() / self._cohort
        allowed = self._game.task.loss_scale.constant * (OVERSHOOT_A_ROUND + OVERSHOOT_A_STEP * self._steps)
        return (total * (self._rate / 2 / allowed)).nan_to_num(1e30, 1e30)


class Phase(NamedTuple):
    # The means of what its clients reported for the rate.
    told: dict[str, Tensor]
    update: Tensor | None
    steps: float


class LoadMeter:
    """The server's side."""

    def __init__(self, config: Config, game: Game) -> None:
        self._config, self._game = config, game
        # Late updates do not see one another, so those under way add up as one.
        self._gain = max(1, config.server_lr * _amplification(config.server_momentum)) * (1 + config.max_delay / 2)
        # The most that Adam or the clients' momentum makes of the rate.
        self._most_stretch = 1 / config.adam_epsilon if config.optimiser == "adam" else _amplification(config.momentum)
        self._most_stretch *= _amplification(config.worker_momentum)
        self._weights_length = _weights_length(game) if config.dp == "example" else 0

    def __call__(self, phase: Phase, rate: float) -> float:
        """0 if the phase says nothing of the rate."""
        config, scale = self._config, self._game.task.loss_scale
        if phase.update is None and LOAD not in phase.told:
            return 0
        at_clients = float(phase.told.get(LOAD, 0))
        if config.dp == "client":  # Noise must not pass for a round that ran away, or for an idle one.
            return min(max(at_clients, 0.1), HIGHEST_PRIVATE_LOAD)
        length = 0 if phase.update is None else float(self._game.at_primal_rate(phase.update).norm())
        if config.dp == "example":
            return self._gain * length / (PRIVATE_MOVE * self._weights_length)

        to_gain = START_SHARE * float(phase.told.get(START_LOSS, 0))
        at_clients /= max(1, to_gain / scale.constant)
        if config.tolerate and not is_robust(config) and config.filter == "none":
            return at_clients  # Nothing keeps attackers from setting the update's length.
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
