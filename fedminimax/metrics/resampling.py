"""Figures with intervals that hold where a patient has many rows: the bootstrap draws groups, each with all its rows.

A resample is a weight for each row, the number of times that its group was drawn. So the scores are sorted once, and
figures that share their resamples, such as two models' AUCs, are paired.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fedminimax.metrics.binary import Flags, Scores

Key = TypeVar("Key", bound=Hashable)
# [resamples, rows]
Weights = NDArray[np.float64]

WEIGHTS_PER_PASS = 1 << 18
# Where a figure is undefined in more of the resamples than this, the rest say too little.
MOST_UNDEFINED = 0.1


class Estimate(NamedTuple):
    """NaN where undefined. `low` and `high` are the 95% percentile interval."""

    value: float
    low: float
    high: float


class Ranking:
    """One label's rows in the order of their scores."""

    def __init__(self, scores: Scores, positive: Flags, known: Flags) -> None:
        self._order = np.argsort(-scores, kind="stable")
        self._starts = np.unique(-scores[self._order], return_index=True)[1]
        self._sides = [(known & side)[self._order] for side in (positive, ~positive)]

    def roc(self, weights: Weights) -> tuple[Weights, Weights]:
        """The true and the false positive rate at each distinct score, from the top down."""
        ordered = weights[:, self._order]
        hits, false_alarms = (np.add.reduceat(ordered * side, self._starts, axis=1).cumsum(1) for side in self._sides)
        return ratio(hits, hits[:, -1:]), ratio(false_alarms, false_alarms[:, -1:])


def area(true_rate: Weights, false_rate: Weights) -> Scores:
    return (np.diff(false_rate, prepend=0) * (true_rate - np.diff(true_rate, prepend=0) / 2)).sum(1)


def sensitivity_at(specificity: float, true_rate: Weights, false_rate: Weights) -> Scores:
    """The highest that a threshold with at least this specificity gives."""
    allowed = false_rate <= 1 - specificity + 1e-12
    return np.where(np.isnan(false_rate[:, 0]), np.nan, (true_rate * allowed).max(1))


def share(weights: Weights, part: Flags, whole: Flags) -> Scores:
    """The share of the rows in `whole` that are also in `part`."""
    return ratio(weights @ (part & whole), weights @ whole)


def ratio(part: Scores, whole: Scores) -> Scores:
    with np.errstate(invalid="ignore"):
        return part / whole


def estimates(
    figures: Callable[[Weights], Mapping[Key, Scores]],
    groups: NDArray[np.int64],
    resamples: int,
    rng: np.random.Generator,
) -> dict[Key, Estimate]:
    """`figures` gives each figure's value for each row of weights."""
    names, members = np.unique(groups, return_inverse=True)
    count, step = len(names), max(1, WEIGHTS_PER_PASS // len(groups))
    passes = []
    for start in range(0, resamples, step):
        size = min(step, resamples - start)
        drawn = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        times = np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count)
        passes.append(figures(times.astype(np.float64)[:, members]))
    return {
        key: Estimate(float(value[0]), *_interval(np.concatenate([each[key] for each in passes])))
        for key, value in figures(np.ones((1, len(groups)))).items()
    }


def _interval(values: Scores) -> tuple[float, float]:
    """None where all resamples agree, as on an AUC of 1: that shows few rows, not certainty."""
    if np.isnan(values).mean() > MOST_UNDEFINED or np.nanmax(values) - np.nanmin(values) < 1e-12:
        return np.nan, np.nan
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)
