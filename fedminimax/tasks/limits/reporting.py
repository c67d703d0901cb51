"""The section on limits in report.json, with the training and the test rows side by side."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fedminimax.tasks.limits.rates import ALL, FALSE_ALERTS, Limits, Rate


class Calls(NamedTuple):
    """Of the rows that a rate is taken over, those that are called positive, and all of them."""

    called: int
    rows: int

    @property
    def value(self) -> float:
        return self.called / self.rows


# A rate without rows is left out.
Counts = Mapping[Rate, Calls]
Interval = tuple[float, float] | None


def gap_of(rate: Rate, counts: Counts) -> float:
    overall = 0 if rate.group == ALL else counts[rate.overall].value
    return abs(counts[rate].value - overall)


def violation(limits: Limits, counts: Counts) -> float:
    """Return how far the worst gap lies outside its bound, or NaN if these rows give none."""
    excesses = [max(0.0, gap_of(rate, counts) - bound) for rate, bound in limits.bounds.items() if rate in counts]
    return max(excesses, default=math.nan)


def section(limits: Limits, training: Counts, test: Counts, interval: Callable[[Rate], Interval]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
    for rate, calls in sorted(test.items()):
        groups[rate.group][rate.kind] |= {"value": calls.value, "interval": interval(rate), "rows": calls.rows}
    for rate, calls in training.items():
        groups[rate.group][rate.kind] |= {"training_value": calls.value, "training_rows": calls.rows}

    def largest_gap(counts: Counts) -> float | None:
        if limits.limit_nothing:
            return None
        rates = [FALSE_ALERTS] if limits.is_budget else limits.of_groups
        return max((gap_of(rate, counts) for rate in rates if rate in counts), default=None)

    excess = violation(limits, test)
    return {
        "kind": limits.constraint,
        "limit": limits.slack,
        "training_gap": largest_gap(training),
        "test_gap": largest_gap(test),
        "violation": None if math.isnan(excess) or largest_gap(test) is None else excess,
        "limits_nothing": limits.limit_nothing,
        "not_limited": [rate.describe() for rate in limits.free],
        "groups": {group: dict(own) for group, own in groups.items()},
    }
