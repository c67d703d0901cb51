"""How many generated rows nearly copy a training row. Each copy is found where its row lies, so the counts add up."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fedminimax.statistics.statistic import Scored, Statistic, Sum


class Excess(NamedTuple):
    """The generated rows beside a training row, less as many as chance would put there."""

    # Both are in shares of the generated rows.
    share: float = 0
    variance: float = 0
    # The real rows that were searched.
    rows: float = 0

    @property
    def error(self) -> float:
        return math.sqrt(self.variance)


class Copies(Statistic[Excess]):
    def __init__(self, search: Callable[[Scored], Excess]) -> None:
        self._search = search

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return "how many more generated rows lie beside a training row than beside a held-out one, and its variance"

    def of(self, rows: Scored) -> Excess:
        return self._search(rows)

    def blank(self) -> Sum:
        return np.zeros(3)

    def as_sum(self, value: Excess) -> Sum:
        return np.array(value, float)

    def from_sum(self, total: Sum) -> Excess:
        return Excess(*total.tolist())

    def can_be(self, total: Sum, rows: int) -> bool:
        return super().can_be(total, rows) and bool((total[1:] >= 0).all())
