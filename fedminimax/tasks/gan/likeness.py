"""How close generated rows are to real ones, in their single columns and in their pairs.

Both go by counts in coarse bins, which add up across sites. A distance is the total variation: the share of the rows
that would have to move to another bin. It is the mean over the columns, or over the pairs.
"""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from fedminimax.statistics.cells import CellCounts, Indices, Tables
from fedminimax.statistics.statistic import Floats, Scored, Statistics, Values
from fedminimax.utils.randomness import stream

COLUMNS, PAIRS = "columns", "pairs"
# The most bins that a column has by itself, and in a pair.
FINE, COARSE = 12, 6
MOST_PAIRS, PAIRS_SHOWN = 300, 4


class Binned(NamedTuple):
    """Each cell's bin, as matrices of [rows, columns]."""

    fine: Indices
    coarse: Indices


class Axis(NamedTuple):
    """A column's name, and those of its bins."""

    name: str
    fine: Sequence[str]
    coarse: Sequence[str]


class Likeness:
    def __init__(self, columns: int, binned: Callable[[Scored], Binned]) -> None:
        pairs = list(combinations(range(columns), 2))
        self._pairs = [pairs[each] for each in sorted(stream(0, "pairs").permutation(len(pairs))[:MOST_PAIRS])]
        self._counts = {COLUMNS: CellCounts([FINE] * columns, lambda rows: binned(rows).fine, is_for_noise=True)}
        if self._pairs:
            sizes = [COARSE**2] * len(self._pairs)
            self._counts[PAIRS] = CellCounts(sizes, lambda rows: self._in_pairs(binned(rows)), is_for_noise=False)

    def statistics(self) -> Statistics:
        return self._counts

    def of_generated(self, rows: Binned) -> dict[str, Tables]:
        cells = {COLUMNS: rows.fine, PAIRS: self._in_pairs(rows)}
        return {name: counts.of_cells(cells[name]) for name, counts in self._counts.items()}

    def distances(self, real: Values, generated: Callable[[], dict[str, Tables]]) -> dict[str, float]:
        """A private release has no pairs. No row is generated unless there are real ones to compare with."""
        found = {}
        for name in filter(real.__contains__, self._counts):
            has_rows = any(each.any() for each in real[name].counts)
            distances = _distances(real[name], generated()[name]) if has_rows else [math.nan]
            found[f"{name.removesuffix('s')}_distance"] = float(np.nanmean(distances)) if has_rows else math.nan
        return found

    def report(self, real: Values, generated: dict[str, Tables], axes: Sequence[Axis]) -> dict[str, Any]:
        """Return the shares in every column, and in the pairs whose real cells depend on each other most."""
        if not any(each.any() for each in real[COLUMNS].counts):
            return {}
        tables = zip(axes, real[COLUMNS].counts, generated[COLUMNS].counts, strict=True)
        report: dict[str, Any] = {
            "columns": [_of_column(axis, own, theirs) for axis, own, theirs in tables if own.any()],
            "by_chance": {"column_distance": _by_chance(real[COLUMNS], generated[COLUMNS])},
        }
        if PAIRS not in real or not any(each.any() for each in real[PAIRS].counts):
            return report
        report["by_chance"]["pair_distance"] = _by_chance(real[PAIRS], generated[PAIRS])
        strongest = np.argsort([-_dependence(each) for each in real[PAIRS].counts], kind="stable")[:PAIRS_SHOWN]
        return report | {"pairs": [self._of_pair(place, real, generated, axes) for place in strongest]}

    def _of_pair(self, place: int, real: Values, generated: dict[str, Tables], axes: Sequence[Axis]) -> dict[str, Any]:
        first, second = (axes[column] for column in self._pairs[place])
        tables = (each[PAIRS].counts[place].reshape(COARSE, COARSE) for each in (real, generated))
        own, theirs = (table[: len(first.coarse), : len(second.coarse)] for table in tables)
        names = {"names": [first.name, second.name], "bins": [list(first.coarse), list(second.coarse)]}
        return names | {"real": _rounded(own), "generated": _rounded(theirs)}

    def _in_pairs(self, rows: Binned) -> Indices:
        first, second = np.array(self._pairs, np.int64).reshape(-1, 2).T
        coarse = rows.coarse.astype(np.int8)  # There are many pairs.
        return coarse[:, first] * COARSE + coarse[:, second]


def _shares(counts: Floats) -> Floats:
    return counts / max(counts.sum(), 1e-9)


def _distance(real: Floats, generated: Floats) -> float:
    return float(np.abs(_shares(real) - _shares(generated)).sum() / 2) if real.any() else math.nan


def _distances(real: Tables, generated: Tables) -> list[float]:
    return list(map(_distance, real.counts, generated.counts))


def _by_chance(real: Tables, generated: Tables) -> float:
    """Return the distance that a perfect generator would have from so few rows, by the normal approximation."""
    distances = []
    for own, theirs in zip(real.counts, generated.counts, strict=True):
        if own.any():
            shares = _shares(theirs)
            variances = shares * (1 - shares) * (1 / own.sum() + 1 / theirs.sum())
            # The noise in an empty bin counts only upwards.
            variances += (real.noise / own.sum() * np.where(shares > 0, 1, 0.5)) ** 2
            distances.append(np.sqrt(2 * variances / np.pi).sum() / 2)
    return float(np.mean(distances))


def _dependence(counts: Floats) -> float:
    shares = _shares(counts).reshape(COARSE, COARSE)
    return float(np.abs(shares - np.outer(shares.sum(1), shares.sum(0))).sum())


def _of_column(axis: Axis, real: Floats, generated: Floats) -> dict[str, Any]:
    shares = {"real": _rounded(real)[: len(axis.fine)], "generated": _rounded(generated)[: len(axis.fine)]}
    return {"name": axis.name, "distance": _distance(real, generated), "bins": list(axis.fine)} | shares


def _rounded(counts: Floats) -> list[Any]:
    return _shares(counts).round(4).tolist()
