"""Each group's rows, and how many of them the model gets right."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.metrics.binary import Flags
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION, Floats, Scored, Statistic, Sum


class Standing(NamedTuple):
    """How a model serves one group."""

    accuracy: float
    # None where the group has no rows of its own, so that its accuracy is an estimate.
    rows: int | None
    # The deviation of the privacy noise on its counts of right and of wrong answers.
    noise: float = 0

    @property
    def is_clear(self) -> bool:
        """Whether the accuracy shows above the noise."""
        return (self.rows or 0) >= ROWS_FOR_A_DEVIATION * self.noise


# A group without rows is left out.
Standings = Mapping[str, Standing]


def standings_of(names: Sequence[str], groups: Indices, is_right: Flags) -> Standings:
    """`groups` has each row's place in `names`."""
    rows, right = (np.bincount(members, minlength=len(names)) for members in (groups, groups[is_right]))
    return _from_counts(names, rows, right)


class GroupAccuracies(Statistic[Standings]):
    def __init__(self, names: Sequence[str], standings: Callable[[Scored], Standings], overlap: int = 1) -> None:
        """A row is in at most `overlap` of the groups. That is 0 if their accuracies are only estimates."""
        self._names, self._standings, self._overlap = names, standings, overlap

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return f"the rows and the right answers in each group of {fewest_rows} or more rows"

    @classmethod
    def describe_noisy(cls) -> str:
        return "the right and the wrong answers in each named group"

    def of(self, rows: Scored) -> Standings:
        return self._standings(rows)

    def without_few_rows(self, value: Standings, fewest_rows: int) -> Standings:
        return {name: standing for name, standing in value.items() if (standing.rows or 0) >= fewest_rows}

    def blank(self) -> Sum:
        return np.zeros((2, len(self._names)), np.int64)

    def as_sum(self, value: Standings) -> Sum:
        total = self.blank()
        for place, name in enumerate(self._names):
            accuracy, rows, _ = value.get(name, Standing(0, None))
            if rows:
                total[:, place] = rows, round(accuracy * rows)
        return total

    def from_sum(self, total: Sum) -> Standings:
        return _from_counts(self._names, *total)

    def can_be(self, total: Sum, rows: int) -> bool:
        sizes, right = total
        return bool(((right >= 0) & (right <= sizes) & (sizes <= rows)).all())

    @property
    def bounded_size(self) -> int:
        return 2 * len(self._names) if self._overlap else 0

    def as_bounded_sum(self, value: Standings) -> Floats:
        rows, right = self.as_sum(value)
        return np.concatenate([right, rows - right]) / math.sqrt(self._overlap)

    def from_noisy_sum(self, total: Floats, deviation: float) -> Standings:
        """Every group keeps a row, so that one which the noise hides shows as unclear, and not as absent."""
        scale = math.sqrt(self._overlap)
        right, wrong = (scale * total).clip(min=0).round().astype(np.int64).reshape(2, -1)
        standings = _from_counts(self._names, (right + wrong).clip(min=int(deviation > 0)), right)
        return {name: standing._replace(noise=scale * deviation) for name, standing in standings.items()}


def _from_counts(names: Sequence[str], rows: Indices, right: Indices) -> Standings:
    counts = zip(names, rows.tolist(), right.tolist(), strict=True)
    return {name: Standing(hits / size, size) for name, size, hits in counts if size}
