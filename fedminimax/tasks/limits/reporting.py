"""The section on limits in report.json, with the training and the test rows side by side."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fedminimax.metrics.binary import Z_95, wilson_interval
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION, widened
from fedminimax.tasks.limits.rates import ALL, FALSE_ALERTS, Limits, Rate


class Calls(NamedTuple):
    """Of the rows that a rate is taken over, those that are called positive, and all of them."""

    called: int
    rows: int
    # The deviation of the privacy noise on such a count.
    noise: float = 0

    @property
    def value(self) -> float:
        return self.called / self.rows

    @property
    def is_clear(self) -> bool:
        """Whether the rate shows above the noise."""
        return self.rows >= ROWS_FOR_A_DEVIATION * self.noise

    @property
    def interval(self) -> tuple[float, float]:
        """It allows for the chance of the rows and for the noise."""
        interval = wilson_interval(self.called, self.rows)
        return widened(self.value, interval, Z_95 * self.noise / self.rows) if self.noise else interval


# A rate without rows is left out.
Counts = Mapping[Rate, Calls]
Interval = tuple[float, float] | None


def has_gap(rate: Rate, counts: Counts) -> bool:
    return rate in counts and rate.overall in counts


def gap_of(rate: Rate, counts: Counts) -> float:
    overall = 0 if rate.group == ALL else counts[rate.overall].value
    return abs(counts[rate].value - overall)


def noise_on_gaps(rates: Iterable[Rate], counts: Counts) -> float:
    """Return the largest deviation of the privacy noise on these rates' gaps."""

    def on_gap(rate: Rate) -> float:
        return math.hypot(*(counts[each].noise / counts[each].rows for each in {rate, rate.overall}))

    return max((on_gap(rate) for rate in rates if has_gap(rate, counts)), default=0)


def violation(limits: Limits, counts: Counts) -> float:
    """Return how far the worst gap lies outside its bound, or NaN if these rows give none or the noise hides it."""
    if noise_on_gaps(limits.bounds, counts) > 1 / ROWS_FOR_A_DEVIATION:
        return math.nan
    excesses = [
        max(0.0, gap_of(rate, counts) - bound) for rate, bound in limits.bounds.items() if has_gap(rate, counts)
    ]
    return max(excesses, default=math.nan)


def section(limits: Limits, training: Counts, test: Counts, interval: Callable[[Rate], Interval]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
    for rate, calls in sorted(test.items()):
        groups[rate.group][rate.kind] |= {"value": calls.value, "interval": interval(rate), "rows": calls.rows}
    for rate, calls in training.items():
        groups[rate.group][rate.kind] |= {"training_value": calls.value, "training_rows": calls.rows}

    rates = [FALSE_ALERTS] if limits.is_budget else limits.of_groups
    noise = {"training_noise": noise_on_gaps(rates, training), "test_noise": noise_on_gaps(rates, test)}

    def largest_gap(counts: Counts) -> float | None:
        if limits.limit_nothing:
            return None
        return max((gap_of(rate, counts) for rate in rates if has_gap(rate, counts)), default=None)

    excess = violation(limits, test)
    return {
        "kind": limits.constraint,
        "limit": limits.slack,
        "training_gap": largest_gap(training),
        "test_gap": largest_gap(test),
        **{name: deviation for name, deviation in noise.items() if deviation},
        "violation": None if math.isnan(excess) or largest_gap(test) is None else excess,
        "limits_nothing": limits.limit_nothing,
        "not_limited": [rate.describe() for rate in limits.free],
        "groups": {group: dict(own) for group, own in groups.items()},
    }
