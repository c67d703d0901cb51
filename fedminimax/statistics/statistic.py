"""What every statistic provides, and the values that some rows give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data import Samples
from fedminimax.data.dataset import Indices

Value = TypeVar("Value")
Floats = NDArray[np.float64]
# Whole counts have an integer type, and add up exactly.
Sum = NDArray[Any]

# A figure from noisy counts needs so many rows for each deviation of the noise.
ROWS_FOR_A_DEVIATION = 20


def widened(rate: float, interval: tuple[float, float], margin: float) -> tuple[float, float]:
    """Return the interval of a figure from 0 to 1, with an independent error of up to `margin` added to each side."""
    below, above = (math.hypot(margin, end - rate) for end in interval)
    return max(0.0, rate - below), min(1.0, rate + above)


class Scored(NamedTuple):
    """Some rows, with the model's outputs on them and what those should say."""

    outputs: Tensor
    targets: Tensor
    samples: Samples

    def select(self, rows: Indices) -> "Scored":
        return Scored(self.outputs[rows], self.targets[rows], self.samples.without_inputs().select(rows))


class Statistic(ABC, Generic[Value]):
    """A sum over rows. Its value is exact where the rows lie, and elsewhere it is what their sum gives."""

    # The lowest and the highest number that a private run counts for a row, where it caps them.
    bounds: tuple[float, float] | None = None

    @classmethod
    @abstractmethod
    def describe(cls, fewest_rows: int) -> str:
        """Say what a site tells by statistics of this kind, for its consent."""

    @classmethod
    def describe_noisy(cls) -> str:
        """Say the same of a private study. It is empty if statistics of this kind stay at the site there."""
        return ""

    @abstractmethod
    def of(self, rows: Scored) -> Value: ...

    def without_few_rows(self, value: Value, fewest_rows: int) -> Value:
        """Return the value without the parts that rest on fewer rows."""
        return value

    def exact_figures(self, value: Value) -> dict[str, float]:
        """Return the figures that a site's own value gives more exactly than its sum would."""
        return {}

    @abstractmethod
    def blank(self) -> Sum:
        """Return the sum over no rows."""

    @abstractmethod
    def as_sum(self, value: Value) -> Sum: ...

    @abstractmethod
    def from_sum(self, total: Sum) -> Value: ...

    def can_be(self, total: Sum, rows: int) -> bool:
        """Whether so many rows can have this sum."""
        return bool(np.isfinite(total).all())

    @property
    def bounded_size(self) -> int:
        """The length of `as_bounded_sum`. It is 0 if a row's part has no bound, since no noise would then hide it."""
        return 0

    def as_bounded_sum(self, value: Value) -> Floats:
        """Return a vector that is a sum over the rows, in which each row's part has a length of at most 1."""
        raise NotImplementedError

    def from_noisy_sum(self, total: Floats, deviation: float) -> Value:
        """Return what that vector gives after Gaussian noise. The value is blank where the noise would mislead."""
        raise NotImplementedError


Statistics = Mapping[str, Statistic[Any]]
# By the statistics' names. A private release lacks those that have no bound.
Values = Mapping[str, Any]


class LocalValues(Values):
    """The values of rows that lie here. The model runs, and a value is worked out, only when it is first needed."""

    def __init__(self, statistics: Statistics, score: Callable[[], Scored]) -> None:
        self._statistics, self._score = statistics, score
        self._known: dict[str, Any] = {}

    @cached_property
    def rows(self) -> Scored:
        return self._score()

    def select(self, rows: Indices) -> "LocalValues":
        return LocalValues(self._statistics, lambda: self.rows.select(rows))

    def __getitem__(self, name: str) -> Any:
        if name not in self._known:
            self._known[name] = self._statistics[name].of(self.rows)
        return self._known[name]

    def __contains__(self, name: object) -> bool:
        return name in self._statistics

    def __iter__(self) -> Iterator[str]:
        return iter(self._statistics)

    def __len__(self) -> int:
        return len(self._statistics)


class Measured(NamedTuple):
    """A number of rows, and their statistics' values."""

    rows: int
    values: Values
    # What a site has worked out at home, where its sums would give a rougher figure.
    exact: Mapping[str, float] = {}


class HeldOut(NamedTuple):
    """All that is known of a model on the held-out rows. The clients and the periods are parts of the test rows."""

    test: Measured
    validation: Measured | None = None
    clients: Mapping[str, Measured] = {}
    periods: Mapping[str, Measured] = {}
    # The statistics that have counted each row only within some bounds, with those bounds.
    bounds: Mapping[str, tuple[float, float]] = {}

    @property
    def parts(self) -> dict[str, Measured]:
        return {"test": self.test} | ({"validation": self.validation} if self.validation else {})
