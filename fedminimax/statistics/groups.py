"""Each group's rows, and how many of them the model gets right."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.metrics.binary import Flags
from fedminimax.statistics.statistic import Scored, Statistic, Sum


class Standing(NamedTuple):
    """How a model serves one group."""

    accuracy: float
    # None where the group has no rows of its own, so that its accuracy is an estimate.
    rows: int | None


# A group without rows is left out.
Standings = Mapping[str, Standing]


def standings_of(names: Sequence[str], groups: Indices, is_right: Flags) -> Standings:
    """`groups` has each row's place in `names`."""
    rows, right = (np.bincount(members, minlength=len(names)) for members in (groups, groups[is_right]))
    return _from_counts(names, rows, right)


class GroupAccuracies(Statistic[Standings]):
    def __init__(self, names: Sequence[str], standings: Callable[[Scored], Standings]) -> None:
        self._names, self._standings = names, standings

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return f"the rows and the right answers in each group of {fewest_rows} or more rows"

    def of(self, rows: Scored) -> Standings:
        return self._standings(rows)

    def without_few_rows(self, value: Standings, fewest_rows: int) -> Standings:
        return {name: standing for name, standing in value.items() if (standing.rows or 0) >= fewest_rows}

    def blank(self) -> Sum:
        return np.zeros((2, len(self._names)), np.int64)

    def as_sum(self, value: Standings) -> Sum:
        total = self.blank()
        for place, name in enumerate(self._names):
            accuracy, rows = value.get(name, (0, None))
            if rows:
                total[:, place] = rows, round(accuracy * rows)
        return total

    def from_sum(self, total: Sum) -> Standings:
        return _from_counts(self._names, *total)

    def can_be(self, total: Sum, rows: int) -> bool:
        sizes, right = total
        return bool(((right >= 0) & (right <= sizes) & (sizes <= rows)).all())


def _from_counts(names: Sequence[str], rows: Indices, right: Indices) -> Standings:
    counts = zip(names, rows.tolist(), right.tolist(), strict=True)
    return {name: Standing(hits / size, size) for name, size, hits in counts if size}
