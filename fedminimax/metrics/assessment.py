"""A model's figures on a set of rows, with their intervals, and beside another model's.

The intervals hold where a patient has many rows, since the bootstrap draws groups, each with all its rows. A resample
is a weight for each row, the number of times that its group was drawn. So figures that share their resamples, such as
two models' AUCs, are paired. The resamples give a standard error, and the interval is Student's, on a scale that keeps
it within the figure's range. Percentiles cover less often where there are few groups.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedminimax.metrics.binary import Scores, logit_interval
from fedminimax.metrics.clustered import student_quantile
from fedminimax.metrics.predictions import SHARE, Key, Predictions, Range, Weights
from fedminimax.utils.randomness import stream

WEIGHTS_PER_PASS = 1 << 18
# Where a figure is undefined in more of the resamples than this, the rest say too little.
MOST_UNDEFINED = 0.1


class Estimate(NamedTuple):
    """A figure and its 95% interval. Each is NaN where it is undefined."""

    value: float
    low: float = math.nan
    high: float = math.nan


def assess(
    predictions: Predictions, rival: Predictions | None, groups: NDArray[np.int64], resamples: int, seed: int
) -> list[dict[str, Any]]:
    """Return a record for each label, and any for all of them. A figure's interval is under `_low` and `_high`.

    `rival` is what another model says of the same rows.
    """

    def figures(weights: Weights) -> dict[Key, Scores]:
        own = predictions.figures(weights)
        return own | _comparison(own, rival.figures(weights), predictions.compared) if rival else own

    def range_of(figure: str) -> Range:
        return Range() if figure.endswith("_difference") else predictions.range_of(figure.removeprefix("other_"))

    found = estimates(figures, range_of, groups, resamples, stream(seed, "resampling"))
    known = dict(zip(predictions.labels, predictions.known.T, strict=True))
    counts, further = predictions.counts(), predictions.without_intervals()
    records = {}
    for label in dict.fromkeys(label for label, _ in found):
        members = groups[known.get(label, predictions.labelled)]
        records[label] = {"label": label, "rows": len(members), "groups": len(np.unique(members))}
        records[label] |= counts.get(label, {})
    for (label, name), estimate in found.items():
        records[label] |= {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return [record | further.get(label, {}) for label, record in records.items()]


def _comparison(own: Mapping[Key, Scores], other: Mapping[Key, Scores], names: tuple[str, ...]) -> dict[Key, Scores]:
    found = {}
    for label, name in own:
        if name in names and (label, name) in other:
            found[label, f"other_{name}"] = other[label, name]
            found[label, f"{name}_difference"] = own[label, name] - other[label, name]
    return found


def estimates(
    figures: Callable[[Weights], Mapping[Key, Scores]],
    range_of: Callable[[str], Range],
    groups: NDArray[np.int64],
    resamples: int,
    rng: np.random.Generator,
) -> dict[Key, Estimate]:
    """Return each of the `figures` with its interval, from resamples of the rows' `groups`."""
    names, members = np.unique(groups, return_inverse=True)
    count = len(names)
    step = max(1, WEIGHTS_PER_PASS // len(groups))
    passes = []
    for start in range(0, resamples, step):
        size = min(step, resamples - start)
        drawn = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        times = np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count)
        passes.append(figures(times.astype(np.float64)[:, members]))
    found = {}
    for key, value in figures(np.ones((1, len(groups)))).items():
        resampled = np.concatenate([each[key] for each in passes])
        found[key] = _estimate(float(value[0]), resampled, count, range_of(key[1]))
    return found


def _estimate(value: float, resampled: Scores, groups: int, bounds: Range) -> Estimate:
    if groups < 2 or np.isnan(resampled).mean() > MOST_UNDEFINED:
        return Estimate(value)
    return estimate_within(bounds, value, float(np.nanstd(resampled, ddof=1)), groups)


def estimate_within(bounds: Range, value: float, deviation: float, groups: int) -> Estimate:
    """Return the interval of a figure that has this deviation over resamples of so many groups.

    A figure at an end of its range gets none: that all resamples agree shows few rows, not certainty.
    """
    margin = 1e-9 if bounds == SHARE else 0
    is_inside = bounds.low + margin < value < bounds.high - margin
    if groups < 2 or not is_inside:
        return Estimate(value)
    half_width = float(student_quantile(groups) * deviation * np.sqrt(groups / (groups - 1)))
    if bounds == SHARE:
        return Estimate(value, *logit_interval(value, half_width))
    if bounds == Range():
        return Estimate(value, value - half_width, value + half_width)
    # The distance from the one bound is taken on the log scale.
    distance = value - (bounds.low if math.isfinite(bounds.low) else bounds.high)
    with np.errstate(over="ignore"):
        ends = value + distance * np.expm1(np.array([-half_width, half_width]) / distance)
    return Estimate(value, *ends.tolist()) if np.isfinite(ends).all() else Estimate(value)
