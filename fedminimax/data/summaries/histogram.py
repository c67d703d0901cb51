"""A column of numbers in bins of a grid that no data moves, a cell for each sign and power of two; and its outliers.

A bin holds its rows' count, mean and deviation, so the grid can be coarse and still show a small spread around a large
mean. The histograms of several sites add up cell by cell, and repeated values value by value.

Outliers are parted from the rest by a wide gap. A heavy tail has no such gap: it thins out by degrees.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.tabular.parsing import Floats

# Beside a value that fills this much of a cell, the cell's mean and deviation could give a lone other value away.
DOMINANT = 0.25
MOST_REPEATS = 100
# Below the exponent of any float, so that cells ascend with their values.
LOWEST_EXPONENT = -1100

# A wild value lies this many times as far from the middle as any ordinary value on its side.
WILD_GAP = 10
# More different values than these, and than this share, are a second cluster.
FEW_VALUES = 4
FEW_SHARE = 0.01
# In fewer rows, wide gaps come by chance.
FEWEST_JUDGED = 10


class Bin(NamedTuple):
    rows: int
    mean: float
    # 0 for a repeated value.
    deviation: float


@dataclass(frozen=True)
class Histogram:
    """Its bins are in the order of their means."""

    rows: Floats
    means: Floats
    deviations: Floats

    @classmethod
    def of(cls, column: Floats, fewest_rows: int, tells_repeats: bool = False) -> Self:
        """Thin cells join their neighbours until each bin rests on `fewest_rows`. Rare wild values are left out."""
        values, counts = np.unique(column[~np.isnan(column)] + 0.0, return_counts=True)  # −0.0 becomes 0.0.
        kept = (counts >= fewest_rows) | ~are_wild(values, int(counts.sum()))
        each = cls(counts.astype(float), values, np.zeros(len(values)))[kept]
        cells = _cells(each.means)
        repeats = np.zeros(len(each), bool)
        if tells_repeats:
            repeats[np.argsort(-each.rows, kind="stable")[:MOST_REPEATS]] = True
            repeats[:1] = repeats[-1:] = True
            repeats &= each.rows >= fewest_rows
        repeated = _repeated(cells, np.where(repeats, 0, each.rows), fewest_rows)
        rest = each[~repeated]
        return each[repeated].beside(rest._merged(_starts(cells[~repeated], rest.rows, fewest_rows)))

    @classmethod
    def added(cls, bins: Iterable[Bin]) -> Self:
        """The sum of the histograms that these bins come from, in whatever order."""
        table = np.array(sorted(bins, key=lambda each: (each.mean, each)), float).reshape(-1, 3)
        whole = cls(*table.T)
        values, others = whole[whole.repeated], whole[~whole.repeated]
        return values._merged(_changes(values.means)).beside(others._merged(_changes(_cells(others.means))))

    def __getitem__(self, chosen: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return type(self)(self.rows[chosen], self.means[chosen], self.deviations[chosen])

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def repeated(self) -> NDArray[np.bool_]:
        return np.equal(self.deviations, 0)

    @property
    def variety(self) -> Floats:
        """The most different values that each bin may hold."""
        return np.where(self.repeated, 1, self.rows)

    def bins(self) -> list[Bin]:
        return list(map(Bin, self.rows.astype(int).tolist(), self.means.tolist(), self.deviations.tolist()))

    def moments(self) -> tuple[float, float]:
        """The mean and the deviation of all its rows."""
        rows, offsets = self.rows.sum(), self.means - self.means[0]
        shift = (self.rows * offsets).sum() / rows
        squares = (self.rows * ((offsets - shift) ** 2 + self.deviations**2)).sum()
        return float(self.means[0] + shift), math.sqrt(squares / rows)

    def _merged(self, starts: Sequence[int] | NDArray[np.intp]) -> Self:
        """A bin for each run of bins from one start to the next."""
        if not len(starts):
            return self[np.zeros(len(self), bool)]
        runs = np.searchsorted(starts, np.arange(len(self)), "right") - 1
        rows, origins = np.bincount(runs, self.rows), self.means[starts]
        # Sums of the values themselves would lose a small spread around a large mean.
        offsets = self.means - origins[runs]
        shifts = np.bincount(runs, self.rows * offsets) / rows
        squares = np.bincount(runs, self.rows * ((offsets - shifts[runs]) ** 2 + self.deviations**2))
        return type(self)(rows.astype(float), origins + shifts, np.sqrt(squares / rows))

    def beside(self, other: Self) -> Self:
        pairs = (self.rows, other.rows), (self.means, other.means), (self.deviations, other.deviations)
        both = type(self)(*map(np.concatenate, pairs))
        return both[both.means.argsort(kind="stable")]


def resting_on(rows: float, commonest: float) -> float:
    """The rows that hide each other in a mean. Those of its commonest value do not, since that can be guessed."""
    return rows - commonest if commonest > 1 else rows


def _cells(values: Floats) -> NDArray[np.intp]:
    """Numbers the cells that ascending values lie in, from 0."""
    places = np.sign(values) * (np.frexp(values)[1] - LOWEST_EXPONENT)
    return _is_new(places).cumsum(dtype=np.intp) - 1


def _changes(keys: Floats | NDArray[np.intp]) -> NDArray[np.intp]:
    return _is_new(keys).nonzero()[0]


def _is_new(keys: Floats | NDArray[np.intp]) -> NDArray[np.bool_]:
    is_new = np.ones(len(keys), bool)
    is_new[1:] = keys[1:] != keys[:-1]
    return is_new


def _repeated(cells: NDArray[np.intp], rows: Floats, fewest_rows: int) -> NDArray[np.bool_]:
    """Takes the dominant values out of each cell, until what is left has none."""
    left = rows.copy()
    while (dominant := (left >= fewest_rows) & (left >= DOMINANT * np.bincount(cells, left)[cells])).any():
        left[dominant] = 0
    return np.equal(left, 0)


def _starts(cells: NDArray[np.intp], rows: Floats, fewest_rows: int) -> list[int]:
    """Where runs of cells start that rest on `fewest_rows`. The last run also takes what is left over."""
    firsts, starts, start, gathered, commonest = _changes(cells), [], 0, 0.0, 0.0
    ends = [*firsts.tolist(), len(cells)][1:]
    totals, heights = (combine.reduceat(rows, firsts).tolist() for combine in (np.add, np.maximum))
    for end, total, height in zip(ends, totals, heights, strict=True):
        gathered, commonest = gathered + total, max(commonest, height)
        if resting_on(gathered, commonest) >= fewest_rows:
            starts.append(start)
            start, gathered, commonest = end, 0, 0
    return starts


def beyond_gap(values: Floats, reach: Floats, weights: Floats, gap: float, for_tails: float = 0) -> NDArray[np.bool_]:
    """Marks the outliers among ascending `values`, each of which stands for `weights` different ones within ±`reach`.

    Repeats carry no weight, so a sentinel cannot become the middle however many rows have it. With `for_tails`, the
    gap must also exceed that power of the tail's length, in typical distances, since long tails have wide gaps.
    """
    outlying = np.zeros(len(values), bool)
    if len(values) < 2:
        return outlying
    middle = _median_place(weights)
    distances = np.abs(values - values[middle])
    extents = distances + reach
    order = np.argsort(extents, kind="stable")
    order = order[extents[order] > 0]
    typical = max(extents[order[_median_place(weights[order])]], reach[middle])
    if distances.max() <= gap * typical:
        return outlying
    few = max(FEW_VALUES, FEW_SHARE * weights.sum())
    for outward in (np.arange(middle, len(values)), np.arange(middle, -1, -1)):
        inner, side = np.maximum.accumulate(np.maximum(extents[outward[:-1]], typical)), outward[1:]
        is_wide = distances[side] > inner * np.maximum(gap, inner**for_tails / typical**for_tails)
        leaves_few = np.cumsum(weights[side][::-1])[::-1] <= few
        outlying[side] = np.logical_or.accumulate(is_wide & leaves_few)
    return outlying


def are_wild(different: Floats, rows: int) -> NDArray[np.bool_]:
    """Of the different values, in ascending order, that so many rows hold."""
    if rows < FEWEST_JUDGED:
        return np.zeros(len(different), bool)
    return beyond_gap(different, np.zeros(len(different)), np.ones(len(different)), WILD_GAP, for_tails=0.5)


def _median_place(weights: Floats) -> int:
    running = weights.cumsum()
    return int(running.searchsorted(running[-1] / 2))
