"""The section on limits in report.json, with the training and the test rows side by side."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Z_95, wilson_interval
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION, widened
from fedminimax.tasks.limits.rates import ALL, FALSE_ALERTS, Limits, Rate

# A threshold that costs no more accuracy than this is not remarked on.
SLIGHT_COST = 0.01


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


class Gap(NamedTuple):
    """How far a group's rate is from that of all rows, or else the rate of false alerts itself."""

    size: float
    bound: float
    # The deviation of the privacy noise on it.
    noise: float

    @property
    def is_broken(self) -> bool:
        return self.size - Z_95 * self.noise > self.bound

    @property
    def holds(self) -> bool:
        return self.size + Z_95 * self.noise <= self.bound

    @property
    def is_clear(self) -> bool:
        """Whether it shows above the noise."""
        return self.noise <= 1 / ROWS_FOR_A_DEVIATION or self.is_broken


def gaps_in(limits: Limits, counts: Counts) -> dict[Rate, Gap]:
    """Return the gap of each limited rate that has rows."""
    gaps = {}
    for rate, bound in limits.bounds.items():
        if rate in counts and rate.overall in counts:
            overall = 0 if rate.group == ALL else counts[rate.overall].value
            noise = math.hypot(*(counts[each].noise / counts[each].rows for each in {rate, rate.overall}))
            gaps[rate] = Gap(abs(counts[rate].value - overall), bound, noise)
    return gaps


def violation(limits: Limits, counts: Counts) -> float:
    """Return how far the worst gap that shows above any noise lies outside its bound, or NaN if there is none."""
    gaps = gaps_in(limits, counts)
    clear = {rate: gap for rate, gap in gaps.items() if gap.is_clear}
    # A budget of alerts that holds says nothing of the groups.
    if gaps.keys() - {FALSE_ALERTS} and not clear.keys() - {FALSE_ALERTS}:
        return math.nan
    return max((max(0.0, gap.size - gap.bound) for gap in clear.values()), default=math.nan)


def section(limits: Limits, training: Counts, test: Counts, interval: Callable[[Rate], Interval]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))
    for rate, calls in sorted(test.items()):
        groups[rate.group][rate.kind] |= {"value": calls.value, "interval": interval(rate), "rows": calls.rows}
    for rate, calls in training.items():
        groups[rate.group][rate.kind] |= {"training_value": calls.value, "training_rows": calls.rows}
        if calls.noise:
            groups[rate.group][rate.kind]["training_noise"] = calls.noise / calls.rows

    largest = _largest_gap("training", limits, training) | _largest_gap("test", limits, test)
    excess = violation(limits, test)
    return {
        "kind": limits.constraint,
        "limit": limits.slack,
        **largest,
        "violation": None if math.isnan(excess) or largest["test_gap"] is None else excess,
        **_verdict(limits, training, test, interval),
        "limits_nothing": limits.limit_nothing,
        "not_limited": _described(limits.free),
        "groups": {group: dict(own) for group, own in groups.items()},
    }


def _largest_gap(part: str, limits: Limits, counts: Counts) -> dict[str, Any]:
    """Return the largest gap of these rows with its own noise, and the rates whose gaps the noise hides."""
    rates = [FALSE_ALERTS] if limits.is_budget else limits.of_groups
    gaps = {rate: gap for rate, gap in gaps_in(limits, counts).items() if rate in rates}
    if limits.limit_nothing or not gaps:
        return {f"{part}_gap": None}
    clear = {rate: gap for rate, gap in gaps.items() if gap.is_clear}
    least_noisy = min(gaps.values(), key=lambda gap: gap.noise)
    largest = max(clear.values(), key=lambda gap: gap.size, default=least_noisy)
    if not largest.noise:
        return {f"{part}_gap": largest.size}
    hidden = _described(rate for rate in rates if rate not in clear)
    return {f"{part}_gap": largest.size, f"{part}_noise": largest.noise, f"{part}_unchecked": hidden}


def _verdict(limits: Limits, training: Counts, test: Counts, interval: Callable[[Rate], Interval]) -> dict[str, Any]:
    """Return the limits that are shown to be broken, and those that the noise leaves in doubt.

    Exact counts of the training rows have been held to the limits. Without those, the test rows bear witness too.
    """
    if limits.limit_nothing or (training and not any(calls.noise for calls in training.values())):
        return {}
    gaps = gaps_in(limits, training)
    on_training = {rate for rate, gap in gaps.items() if gap.is_broken}
    on_test = {rate for rate, gap in gaps_in(limits, test).items() if _least_gap(rate, interval) > gap.bound}
    broken = on_training | on_test
    in_doubt = {rate for rate, gap in gaps.items() if gap.is_clear and not gap.holds} - broken
    return {"broken": _described(sorted(broken)), "in_doubt": _described(sorted(in_doubt))}


def _least_gap(rate: Rate, interval: Callable[[Rate], Interval]) -> float:
    """Return the distance between the interval of a rate and that of what it is compared with."""
    own, overall = interval(rate), (0, 0) if rate.group == ALL else interval(rate.overall)
    if own is None or overall is None:
        return 0
    return max(0, own[0] - overall[1], overall[0] - own[1])


def _described(rates: Iterable[Rate]) -> list[str]:
    return [rate.describe() for rate in rates]


def cost_of_threshold(scores: BinaryScores, cut: float) -> dict[str, Any]:
    """Return the accuracy at a score of 0 and at the cut, if the cut has cost more than chance would explain."""
    rows = len(scores.positive)
    before, after = scores.accuracy(0), scores.accuracy(cut)
    # An accuracy's standard error is at most half of 1/√rows.
    if not rows or before - after <= max(SLIGHT_COST, 1 / math.sqrt(rows)):
        return {}
    positive_share = float(scores.positive.mean())
    commonest = max(positive_share, 1 - positive_share)
    return {"threshold_cost": {"accuracy_at_zero": before, "accuracy": after, "commonest_class": commonest}}
