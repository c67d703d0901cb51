"""How the columns of some rows are spread, as far as a table's model sees them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedminimax.statistics.statistic import Floats, Scored, Statistic, Sum

# The counts that each column has: of rows with a value that the model has an input for, that are marked as missing, and
# that lie at the limit of the scale. Then comes the total of a number's levels, or each category's count.
KNOWN, MISSING, FAR, OWN = range(4)


class Watched(NamedTuple):
    """A column, by the places of its inputs."""

    name: str
    inputs: slice
    # Of a number, whose first input is its level. It is 0 for categories.
    limit: float
    flags_missing: bool

    @property
    def size(self) -> int:
        return OWN + (1 if self.limit else self.inputs.stop - self.inputs.start - self.flags_missing)


class Spread(NamedTuple):
    rows: float
    by_column: Mapping[str, Floats]
    # The deviation of the privacy noise on each count.
    noise: float = 0


class Profile(Statistic[Spread]):
    """It is taken of the rows' inputs, which their samples hold."""

    def __init__(self, columns: Sequence[Watched]) -> None:
        self.columns = columns
        self._ends = np.cumsum([1, *(column.size for column in columns)])
        # In each column a row adds 1 to one count, and at most 1 to a category's count or to the scaled total.
        self._scale = np.full(self._ends[-1], math.sqrt(1 + 2 * len(columns)))
        for column, start in zip(columns, self._ends, strict=False):
            self._scale[start + OWN] *= column.limit or 1

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return f"{cls.describe_noisy()}, where those are {fewest_rows} or more"

    @classmethod
    def describe_noisy(cls) -> str:
        return (
            "for each input column, the mean of its numbers and the counts in its categories, its gaps and its extremes"
        )

    def of(self, rows: Scored) -> Spread:
        return self.of_inputs(rows.samples.values)

    def of_inputs(self, values: Tensor) -> Spread:
        inputs = values.cpu().numpy()
        return Spread(len(inputs), {column.name: np.array(list(_counts(column, inputs))) for column in self.columns})

    def without_few_rows(self, value: Spread, fewest_rows: int) -> Spread:
        kept = {}
        for column in self.columns:
            counts = value.by_column[column.name]
            own = kept[column.name] = np.where(counts >= fewest_rows, counts, 0)
            if column.limit:
                own[OWN] = counts[OWN] if own[KNOWN] else 0
            else:
                own[KNOWN] = own[OWN:].sum()
            # A subtraction would show the few rows that are left, so they count with the most.
            rest = value.rows - own[:OWN].sum()
            if rest < fewest_rows:
                largest = int(own[:OWN].argmax())
                own[largest] += rest
                if largest == KNOWN and not column.limit:
                    own[OWN + own[OWN:].argmax()] += rest
        return value._replace(by_column=kept)

    def blank(self) -> Sum:
        return np.zeros(self._ends[-1])

    def as_sum(self, value: Spread) -> Sum:
        return np.concatenate([[value.rows], *value.by_column.values()])

    def from_sum(self, total: Sum) -> Spread:
        rows, *pieces = np.split(total, self._ends[:-1])
        return Spread(rows.item(), {column.name: piece for column, piece in zip(self.columns, pieces, strict=True)})

    @property
    def bounded_size(self) -> int:
        return int(self._ends[-1])

    def as_bounded_sum(self, value: Spread) -> Floats:
        return np.asarray(self.as_sum(value) / self._scale)

    def from_noisy_sum(self, total: Floats, deviation: float) -> Spread:
        return self.from_sum(total * self._scale)._replace(noise=deviation * self._scale[0])


def _counts(column: Watched, inputs: Any) -> Iterator[float]:
    own = inputs[:, column.inputs].astype(np.float64)
    missing = own[:, -1].sum() if column.flags_missing else 0
    if not column.limit:
        categories = own[:, : column.size - OWN].sum(0)
        yield from (categories.sum(), missing, 0, *categories)
        return
    level = own[:, 0]
    is_far, has_level = np.abs(level) >= column.limit, level != 0
    yield from ((has_level & ~is_far).sum(), missing, is_far.sum(), level[~is_far].sum())
