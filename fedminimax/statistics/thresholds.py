"""How many rows of some sets score above each threshold.

Noise on each bucket would add up along the thresholds. So the noise goes on the buckets times the square root of the
matrix of running sums, and the same root then gives those sums (Fichtenberger, Henzinger and Upadhyay, ICML 2023).
Their error grows with the logarithm of the number of buckets, and not with its square root.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedminimax.metrics.binary import Flags
from fedminimax.statistics.scores import Grid
from fedminimax.statistics.statistic import Floats, Scored, Statistic, Sum

GRID = Grid(64, stretch=2, reach=4)
# The open buckets at the ends are taken to reach this far, which is beyond the scores of any sound model.
FARTHEST = 1e5


def _root_of_running_sums(size: int) -> Floats:
    steps = np.arange(1, size)
    diagonals = np.append(1, np.cumprod((2 * steps - 1) / (2 * steps)))
    return np.tril(diagonals[np.abs(np.subtract.outer(np.arange(size), np.arange(size)))])


ROOT = _root_of_running_sums(GRID.buckets)
# The length of its longest column, and of its longest row.
LENGTH = float(np.linalg.norm(ROOT[:, 0]))


class Spread(NamedTuple):
    """The rows of each set in each bucket, as [sets, buckets], beginning with the highest scores."""

    counts: Sum
    # The privacy noise on a count of rows above a threshold has at most this deviation.
    noise: float = 0

    def above(self, thresholds: Floats) -> Floats:
        """Return a matrix of [sets, thresholds]. The scores within a bucket are taken to be spread evenly."""
        edges = np.concatenate([[-FARTHEST], GRID.edges, [FARTHEST]])
        from_the_top = np.pad(self.counts.cumsum(1), ((0, 0), (1, 0)))
        return np.stack([np.interp(thresholds, edges, each[::-1]) for each in from_the_top])


class CountsAbove(Statistic[Spread]):
    def __init__(self, sets: int, overlap: int, scores: Callable[[Scored], tuple[Floats, Flags]]) -> None:
        """`scores` gives each row's score, and a matrix of [sets, rows] that marks a row in at most `overlap` sets."""
        self._sets, self._scores = sets, scores
        self._longest_part = LENGTH * math.sqrt(overlap)

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return f"how many of each side and of each named group score above each of {GRID.buckets - 1} thresholds"

    @classmethod
    def describe_noisy(cls) -> str:
        return f"of the training rows, {cls.describe(0)}"

    def of(self, rows: Scored) -> Spread:
        scores, members = self._scores(rows)
        buckets = GRID.edges.searchsorted(scores)
        return Spread(np.stack([np.bincount(buckets[own], minlength=GRID.buckets)[::-1] for own in members]))

    def blank(self) -> Sum:
        return np.zeros((self._sets, GRID.buckets), np.int64)

    def as_sum(self, value: Spread) -> Sum:
        return value.counts

    def from_sum(self, total: Sum) -> Spread:
        return Spread(total)

    def can_be(self, total: Sum, rows: int) -> bool:
        return bool((total >= 0).all() and (total.sum(1) <= rows).all())

    @property
    def bounded_size(self) -> int:
        return self._sets * GRID.buckets

    def as_bounded_sum(self, value: Spread) -> Floats:
        return np.ravel(value.counts @ ROOT.T / self._longest_part)

    def from_noisy_sum(self, total: Floats, deviation: float) -> Spread:
        from scipy.optimize import isotonic_regression  # Only a private run should wait for it.

        noisy = self._longest_part * total.reshape(self._sets, GRID.buckets) @ ROOT.T
        running = np.stack([isotonic_regression(each).x for each in noisy]).clip(min=0).round().astype(np.int64)
        return Spread(np.diff(running, prepend=0), noise=deviation * self._longest_part * LENGTH)
