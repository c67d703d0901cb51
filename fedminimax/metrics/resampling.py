"""Figures with intervals that hold where a patient has many rows: the bootstrap draws groups, each with all its rows.

A resample is a weight for each row, the number of times that its group was drawn. So the scores are sorted once, and
figures that share their resamples, such as two models' AUCs, are paired. The resamples give a standard error, and the
interval is Student's, for a share on the logit scale. Percentiles cover less often where there are few groups.
"""

from collections.abc import Callable, Container, Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedminimax.metrics.binary import Flags, Scores, logit_interval
from fedminimax.metrics.roc import auc_of_counts

Key = TypeVar("Key", bound=Hashable)
# [resamples, rows]
Weights = NDArray[np.float64]

WEIGHTS_PER_PASS = 1 << 18
# Where a figure is undefined in more of the resamples than this, the rest say too little.
MOST_UNDEFINED = 0.1


class Estimate(NamedTuple):
    """NaN where undefined. `low` and `high` are the 95% interval."""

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
    return auc_of_counts(*(np.diff(rate, prepend=0)[:, ::-1] for rate in (false_rate, true_rate)))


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
    differences: Container[Key] = (),
) -> dict[Key, Estimate]:
    """`figures` gives each figure's value for each row of weights. All but the `differences` lie in [0, 1]."""
    names, members = np.unique(groups, return_inverse=True)
    count, step = len(names), max(1, WEIGHTS_PER_PASS // len(groups))
    passes = []
    for start in range(0, resamples, step):
        size = min(step, resamples - start)
        drawn = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        times = np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count)
        passes.append(figures(times.astype(np.float64)[:, members]))
    return {
        key: _estimate(float(value[0]), np.concatenate([each[key] for each in passes]), count, key not in differences)
        for key, value in figures(np.ones((1, len(groups)))).items()
    }


def _estimate(value: float, resampled: Scores, groups: int, is_share: bool) -> Estimate:
    """A share of 0 or 1 gets no interval: that all resamples agree on it shows few rows, not certainty."""
    if groups < 2 or np.isnan(resampled).mean() > MOST_UNDEFINED or (is_share and not 1e-9 < value < 1 - 1e-9):
        return Estimate(value, np.nan, np.nan)
    half = stdtrit(groups - 1, 0.975) * np.nanstd(resampled, ddof=1) * np.sqrt(groups / (groups - 1))
    if not is_share:
        return Estimate(value, float(value - half), float(value + half))
    return Estimate(value, *logit_interval(value, half))
