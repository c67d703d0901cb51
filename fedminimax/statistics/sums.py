"""The two forms in which a task's statistics leave the rows: exact sums, and sums with noise.

Each form is a few named arrays. Those of several sites add up, whether in the clear or under masks.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from fedminimax.statistics.statistic import HeldOut, Measured, Statistics, Sum, Values

PARTS = ("test", "validation")
TRAINING = "training"
# That of the noise on each entry. It adds up as the noise does.
VARIANCE = "variance"
# Honest noise stays within so many deviations, and no budget gives a larger deviation than this.
MOST_DEVIATIONS, LARGEST_DEVIATION = 10, 1e6

Sums = Mapping[str, Sum]
# The number of rows in each of the `PARTS`.
Sizes = Mapping[str, int]


class Form(Protocol):
    # As in `HeldOut`.
    bounds: Mapping[str, tuple[float, float]] = {}

    def blank(self) -> Sums:
        """Return the sums over no rows."""

    def can_be(self, sums: Sums, sizes: Sizes) -> bool: ...

    def values(self, sums: Sums, part: str) -> Values: ...


def added_up(form: Form, parts: Iterable[Sums]) -> Sums:
    total = dict(form.blank())
    for part in parts:
        total = {name: total[name] + part[name] for name in total}
    return total


def held_out_from(form: Form, sums: Sums, sizes: Sizes) -> HeldOut:
    validation = Measured(sizes["validation"], form.values(sums, "validation")) if sizes["validation"] else None
    return HeldOut(Measured(sizes["test"], form.values(sums, "test")), validation, bounds=form.bounds)


class ExactSums(Form):
    def __init__(self, statistics: Statistics, parts: Sequence[str] = PARTS) -> None:
        self._statistics, self.parts = statistics, parts

    def without_few_rows(self, values: Values, fewest_rows: int) -> Values:
        return {name: each.without_few_rows(values[name], fewest_rows) for name, each in self._statistics.items()}

    def exact_figures(self, values: Values) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name, statistic in self._statistics.items():
            figures |= statistic.exact_figures(values[name])
        return figures

    def blank(self) -> Sums:
        return {f"{part}/{name}": each.blank() for part in self.parts for name, each in self._statistics.items()}

    def of(self, held_out: HeldOut) -> Sums:
        return self.of_parts({part: measured.values for part, measured in held_out.parts.items()})

    def of_parts(self, parts: Mapping[str, Values]) -> Sums:
        sums = dict(self.blank())
        for part, values in parts.items():
            sums |= {f"{part}/{name}": each.as_sum(values[name]) for name, each in self._statistics.items()}
        return sums

    def can_be(self, sums: Sums, sizes: Sizes) -> bool:
        statistics = self._statistics.items()
        return all(each.can_be(sums[f"{part}/{name}"], sizes[part]) for part in self.parts for name, each in statistics)

    def values(self, sums: Sums, part: str) -> Values:
        return {name: each.from_sum(sums[f"{part}/{name}"]) for name, each in self._statistics.items()}


class NoisySums(Form):
    """The statistics that have a bound, in one vector for each part. They share the privacy budget equally."""

    def __init__(self, statistics: Statistics, parts: Sequence[str] = PARTS) -> None:
        self.parts = parts
        self._statistics = {name: each for name, each in statistics.items() if each.bounded_size}
        self._sizes = [each.bounded_size for each in self._statistics.values()]
        self._scale = math.sqrt(len(self._statistics))
        self.bounds = {name: each.bounds for name, each in self._statistics.items() if each.bounds}

    @property
    def layout(self) -> str:
        """It differs between two forms whose vectors would mean different things."""
        return repr([(name, each.bounded_size, each.bounds) for name, each in self._statistics.items()])

    def blank(self) -> Sums:
        return {part: np.zeros(sum(self._sizes)) for part in self.parts} | {VARIANCE: np.zeros(1)}

    def before_noise(self, held_out: HeldOut) -> Sums:
        """Return vectors in which each row's part has a length of at most 1. A row is in only one of them."""
        return {**self.blank(), **{part: self.bounded(measured.values) for part, measured in held_out.parts.items()}}

    def bounded(self, values: Values) -> Sum:
        """Return the vector of one part."""
        pieces = [each.as_bounded_sum(values[name]) / self._scale for name, each in self._statistics.items()]
        return np.concatenate([np.zeros(0), *pieces])

    def can_be(self, sums: Sums, sizes: Sizes) -> bool:
        """The limits keep a false sum from standing for more rows than memory holds."""
        deviation = math.sqrt(max(0, sums[VARIANCE].item()))
        fits = ((np.abs(sums[part]) <= sizes[part] + MOST_DEVIATIONS * deviation).all() for part in self.parts)
        return 0 < deviation < LARGEST_DEVIATION and all(fits)

    def values(self, sums: Sums, part: str) -> Values:
        deviation = self._scale * math.sqrt(sums[VARIANCE].item())
        pieces = np.split(self._scale * sums[part], np.cumsum(self._sizes, dtype=int))
        statistics = zip(self._statistics.items(), pieces, strict=False)
        return {name: each.from_noisy_sum(piece, deviation) for (name, each), piece in statistics}
