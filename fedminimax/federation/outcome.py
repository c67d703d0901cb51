"""What the rounds have done for the loss, judged by the loss that the clients report at each round's start.

One round's loss depends on who is drawn, so a few rounds are judged together. Their level is the highest of their
losses, which no lucky draw can lower. The best point is the latest whose level was the lowest, up to the noise.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import cosine_similarity

from fedminimax.compute.game import Buffers, Game
from fedminimax.tasks.task import LossScale

# The rounds that are judged together. The noise is measured over the square of this.
WINDOW = 5
# A change of the loss is clear from this share of its scale, and from half of it in a game. Harm must exceed that by
# so many times the noise.
CLEAR_SHARE, NOISE_MARGIN = 0.1, 3
# A round that adds this share to what has been gained shows that no higher rate is needed.
NEGLIGIBLE_SHARE = 1e-4


class Start(NamedTuple):
    """The point from which a round began."""

    round: int
    rate: float
    z: Tensor
    buffers: Buffers


class Verdict(NamedTuple):
    # From 0 to 1, how sure it is that longer steps would help.
    help: float = 1
    # Whether the loss has all but stopped changing.
    has_settled: bool = False
    # The best point, if the rounds since have done clear harm, or only swing to and fro.
    back_to: Start | None = None


class Outcome:
    def __init__(self, game: Game, draws_clients: bool, trusts_losses: bool = True) -> None:
        self._game, self._draws_clients = game, draws_clients
        # A GAN's loss is not meant to fall.
        self._can_judge = trusts_losses and not game.task.is_adversarial
        self._losses: list[float] = []
        self._first_loss = 0.0
        self._best: Start | None = None
        self._best_level = math.inf
        self._last_move: Tensor | None = None
        self._reversals_in_a_row = 0

    @property
    def loss(self) -> float:
        """The present loss, or 0 where the clients report none."""
        return fmean(self._losses[-WINDOW:] or [0])

    @property
    def scale(self) -> LossScale:
        """The first loss stands in if the task states none. A game's does not, since it may well be near 0."""
        task, first = self._game.task, abs(self._first_loss)
        return LossScale(first, first) if first and not (task.loss_scale or task.dual) else self._game.loss_scale

    def note(self, loss: float) -> None:
        if math.isfinite(loss):
            self._losses = [*self._losses, loss][-(WINDOW**2) :]
            self._first_loss = self._first_loss or loss

    def judge(self, start: Start, z: Tensor) -> Verdict:
        """Judge a round that has led from `start` to z, and whose loss has been noted."""
        if not self._can_judge:
            return Verdict()
        cosine = self._turn(self._game.at_primal_rate(z - start.z)) if self._game.task.is_a_descent else 1
        # If a round goes on the way that the last one went, a longer step would have lowered the loss further.
        help = (1 + cosine) / 2 if cosine > 0 else 0
        recent = self._losses[-WINDOW:]
        if len(recent) < WINDOW:
            return Verdict(help)
        # A game's loss also swings with the other player, so there each of the rounds must show the harm.
        is_harmed = self._shows_harm(min(recent) if self._game.task.dual else median(recent))
        is_swinging = self._best and self._reversals_in_a_row >= WINDOW and not self._has_converged()
        if is_harmed or is_swinging:
            return Verdict(back_to=self._take_best())
        level = max(recent)
        if level <= self._best_level + _noise(recent):
            self._best = start
        if level < self._best_level:
            self._best_level, help = level, 1
        has_settled = _noise(self._losses) * WINDOW**2 < CLEAR_SHARE * self.scale.constant
        return Verdict(0 if self._has_converged() else help, has_settled)

    def judge_runaway(self) -> Verdict:
        """A round may have run away because its start was wrecked already. One loss is then proof enough."""
        is_wrecked = self._best and self._shows_harm(self._losses[-1])
        return Verdict(back_to=self._take_best() if is_wrecked else None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": self._losses,
            "first_loss": self._first_loss,
            "best": self._best and self._best._asdict(),
            "best_level": self._best_level,
            "last_move": self._last_move,
            "reversals_in_a_row": self._reversals_in_a_row,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._losses, self._first_loss, self._last_move = state["losses"], state["first_loss"], state["last_move"]
        self._best = state["best"] and Start(**state["best"])
        self._best_level, self._reversals_in_a_row = state["best_level"], state["reversals_in_a_row"]

    def _turn(self, move: Tensor) -> float:
        """Return the cosine between this move and the last. Below −½, steps pass the minimum even amid noise."""
        last, self._last_move = self._last_move, move
        cosine = 1 if last is None else float(cosine_similarity(move, last, dim=0, eps=1e-30))
        is_reversal = cosine < -1 / 2 and not self._draws_clients  # Other clients may pull the other way at any rate.
        self._reversals_in_a_row = self._reversals_in_a_row + 1 if is_reversal else 0
        return cosine

    def _has_converged(self) -> bool:
        """A flat loss that has not yet fallen is no convergence, but calls for a higher rate."""
        gain = min(self._first_loss - self._losses[-1], self.scale.constant)
        return abs(self._losses[-1] - self._losses[-2]) < NEGLIGIBLE_SHARE * gain

    def _shows_harm(self, loss: float) -> bool:
        share = 1 / 2 if self._game.task.dual else CLEAR_SHARE
        return loss > self._best_level + NOISE_MARGIN * _noise(self._losses) + share * self.scale.constant

    def _take_best(self) -> Start | None:
        """Its level is measured afresh, since the clients or the other player may have changed in the meantime."""
        best, self._best, self._best_level = self._best, None, math.inf
        self._losses, self._last_move = [], None
        return best


def _noise(losses: list[float]) -> float:
    """The usual change from one round to the next. A few wild rounds do not move it."""
    return median(abs(later - earlier) for earlier, later in pairwise(losses))
