"""How many rows of some sets score above each threshold.

The bounded sum counts the rows in fixed buckets, so that one noisy release serves for any thresholds.

Noise on each bucket would add up along the thresholds. So the noise goes on the buckets times the square root of the
matrix of running sums, and the same root then gives those sums (Fichtenberger, Henzinger and Upadhyay, ICML 2023).
Their error grows with the logarithm of the number of buckets, and not with its square root.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices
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


class Ranked(NamedTuple):
    """Some rows' scores, and the parts that each row is in."""

    scores: Floats
    # Rows of one kind are in the same parts. This matrix of [parts, kinds] has 1 where a part holds a kind.
    members: Indices
    kinds: Indices

    def in_buckets(self, edges: Floats) -> Indices:
        """Return the counts of [parts, buckets], beginning with the highest scores."""
        buckets, kinds = len(edges) + 1, self.members.shape[1]
        counts = np.bincount(self.kinds * buckets + edges.searchsorted(self.scores), minlength=kinds * buckets)
        return self.members @ counts.reshape(kinds, buckets)[:, ::-1]


class Counts(NamedTuple):
    # The rows of each set that score above each threshold, as [sets, thresholds].
    above: Sum
    # For each set, the noise on those counts has at most this deviation.
    noise: Floats
    # Where the counts have noise, the size of each set by those same counts.
    sizes: Indices | None = None
    # The rows themselves, where they are at hand.
    ranked: Ranked | None = None


class CountsAbove(Statistic[Counts]):
    def __init__(self, thresholds: Floats, unions: Indices, overlap: int, ranked: Callable[[Scored], Ranked]) -> None:
        """The `thresholds` ascend. Only the parts get noise, and a row is in at most `overlap` of them.

        Each set is a union of parts that share no row. The matrix `unions`, of [sets, parts], says of which.
        """
        self._thresholds, self._unions, self._ranked = thresholds, unions, ranked
        self._longest_part = LENGTH * math.sqrt(overlap)

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return "of the training rows, how many of each side and of each known group lie above some thresholds"

    @classmethod
    def describe_noisy(cls) -> str:
        return (
            "of the training rows, how many of each side and of each named group score above each of "
            f"{GRID.buckets - 1} thresholds"
        )

    def of(self, rows: Scored) -> Counts:
        ranked = self._ranked(rows)
        from_the_top = ranked.in_buckets(self._thresholds).cumsum(1)[:, :-1]
        return self.from_sum(self._unions @ from_the_top[:, ::-1])._replace(ranked=ranked)

    def blank(self) -> Sum:
        return np.zeros((len(self._unions), len(self._thresholds)), np.int32)

    def as_sum(self, value: Counts) -> Sum:
        return value.above.astype(np.int32)

    def from_sum(self, total: Sum) -> Counts:
        return Counts(total, np.zeros(len(total)))

    @property
    def bounded_size(self) -> int:
        return int(self._unions.shape[1]) * GRID.buckets

    def as_bounded_sum(self, value: Counts) -> Floats:
        assert value.ranked is not None
        return np.ravel(value.ranked.in_buckets(GRID.edges) @ ROOT.T / self._longest_part)

    def from_noisy_sum(self, total: Floats, deviation: float) -> Counts:
        from scipy.optimize import isotonic_regression  # Only a private run should wait for it.

        noisy = self._longest_part * total.reshape(-1, GRID.buckets) @ ROOT.T
        running = np.stack([isotonic_regression(each).x for each in noisy]).clip(min=0).round().astype(np.int64)
        return self.from_running_sums(running, noise=deviation * self._longest_part * LENGTH)

    def from_running_sums(self, running: Indices, noise: float) -> Counts:
        """`running` has each part's rows in the highest bucket, in the highest two, and so on.

        The scores within a bucket are taken to be spread evenly.
        """
        edges = np.concatenate([[-FARTHEST], GRID.edges, [FARTHEST]])
        above = np.stack([np.interp(self._thresholds, edges, np.append(each[::-1], 0)) for each in running])
        return Counts(self._unions @ above, noise * np.sqrt(self._unions.sum(1)), self._unions @ running[:, -1])
