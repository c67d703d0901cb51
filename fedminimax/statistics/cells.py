"""How many rows fall into each cell of some tables of counts, such as a table's single columns or its pairs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION, Floats, Scored, Statistic, Sum

Indices = NDArray[np.int64]


class Tables(NamedTuple):
    counts: Sequence[Floats]
    # The deviation of the privacy noise on each count.
    noise: float = 0


class CellCounts(Statistic[Tables]):
    """A row is in one cell of each table."""

    def __init__(self, sizes: Sequence[int], cells: Callable[[Scored], Indices], is_for_noise: bool) -> None:
        """`cells` returns a matrix of [rows, tables]. Many small cells are not `for_noise`, which would drown them."""
        self._sizes, self._cells, self._is_for_noise = list(sizes), cells, is_for_noise

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return (
            "the held-out rows in coarse bins of each column and of pairs of columns, counted to the nearest "
            f"{fewest_rows} where there are as many"
        )

    @classmethod
    def describe_noisy(cls) -> str:
        return "the held-out rows in coarse bins of each column"

    def of(self, rows: Scored) -> Tables:
        return self.of_cells(self._cells(rows))

    def of_cells(self, cells: Indices) -> Tables:
        tables = zip(cells.T, self._sizes, strict=True)
        return Tables([np.bincount(own, minlength=size).astype(float) for own, size in tables])

    def without_few_rows(self, value: Tables, fewest_rows: int) -> Tables:
        """The other counts are rounded, or a hidden one would show as a difference between two tables."""
        return Tables([np.rint(each / fewest_rows) * fewest_rows * (each >= fewest_rows) for each in value.counts])

    def blank(self) -> Sum:
        return np.zeros(sum(self._sizes), np.int64)

    def as_sum(self, value: Tables) -> Sum:
        return np.concatenate([np.zeros(0), *value.counts]).astype(np.int64)

    def from_sum(self, total: Sum) -> Tables:
        return Tables(np.split(total.astype(float), np.cumsum(self._sizes))[:-1])

    def can_be(self, total: Sum, rows: int) -> bool:
        # Rounding adds at most half to a count.
        return bool((total >= 0).all() and total.sum() <= 2 * rows * len(self._sizes))

    @property
    def bounded_size(self) -> int:
        return sum(self._sizes) if self._is_for_noise else 0

    def as_bounded_sum(self, value: Tables) -> Floats:
        return self.as_sum(value) / math.sqrt(len(self._sizes))

    def from_noisy_sum(self, total: Floats, deviation: float) -> Tables:
        scale = math.sqrt(len(self._sizes))
        if total.sum() / len(self._sizes) <= ROWS_FOR_A_DEVIATION * deviation:
            return self.from_sum(self.blank())
        return Tables(self.from_sum(scale * total.clip(min=0)).counts, scale * deviation)
