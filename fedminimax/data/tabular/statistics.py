"""What an encoding is fitted on. The statistics of several sites add up to those of their pooled rows."""

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np
import polars as pl

from fedminimax.data.tabular.notation import Floats


@dataclass(frozen=True)
class Sums:
    """Of a column of numbers or dates. As floats, the sums would lose a small spread around a large mean."""

    count: int
    missing: int
    total: Fraction
    squares: Fraction

    @classmethod
    def of(cls, column: Floats) -> Self:
        values = column[~np.isnan(column)]
        count, origin = len(values), float(values[0]) if len(values) else 0.0
        offsets = values - origin
        shift, total, squares = Fraction(origin), Fraction(offsets.sum()), Fraction(np.square(offsets).sum())
        return cls(count, len(column) - count, total + count * shift, squares + shift * (2 * total + count * shift))

    def __add__(self, other: Self) -> Self:
        counts = self.count + other.count, self.missing + other.missing
        return type(self)(*counts, self.total + other.total, self.squares + other.squares)

    @property
    def mean(self) -> float:
        return float(self.total / self.count)

    @property
    def deviation(self) -> float:
        return math.sqrt(max(0.0, float(self.squares / self.count - (self.total / self.count) ** 2)))


@dataclass(frozen=True)
class Counts:
    """Of a column of categories."""

    rows: Counter[str]
    missing: int

    @classmethod
    def of(cls, column: pl.Series) -> Self:
        values, counts = column.drop_nulls().alias("value").value_counts()
        return cls(Counter(dict(zip(values.to_list(), counts.to_list(), strict=True))), column.null_count())

    def __add__(self, other: Self) -> Self:
        return type(self)(self.rows + other.rows, self.missing + other.missing)

    @property
    def count(self) -> int:
        return self.rows.total()
