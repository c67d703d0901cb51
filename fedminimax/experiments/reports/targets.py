"""The figure that a report counts the rounds and bytes to."""

import math
import statistics
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import NamedTuple

from fedminimax.experiments.reports.gathering import Panel

Curve = Sequence[float]

# Rounding a target may give up this share of what its line has gained since round 0.
MOST_ROUNDED_AWAY = 0.1


class Progress(NamedTuple):
    """A line's best figure in round 0, and the mean that its seeds got to."""

    start: float
    end: float


def target_of(panel: Panel) -> float:
    """Return the given target, or else one that takes training to reach. It is NaN if no line has gained anything."""
    if not panel.direction:
        return math.nan
    if panel.target is not None:
        return panel.target
    for end_of in (lambda curve: curve[-1], lambda curve: max(curve, key=panel.merit)):
        lines = sorted(_progress(panel, end_of), key=lambda line: panel.merit(line.end))
        median = (len(lines) - 1) // 2
        # The median line comes first, then the better ones, and then the worse.
        for line in [*lines[median:], *reversed(lines[:median])]:
            if panel.merit(line.end) > panel.merit(line.start):
                return _rounded(line, ROUND_FLOOR if panel.higher_is_better else ROUND_CEILING)
    return math.nan


def _progress(panel: Panel, end_of: Callable[[Curve], float]) -> list[Progress]:
    found = []
    for line in panel.lines:
        runs = [run for run in panel.chosen(line).finished if panel.metric in run.columns]
        curves = [run.columns[panel.metric] for run in runs]
        # A private run shares only its last figure.
        starts = [curve[0] for run, curve in zip(runs, curves, strict=True) if run.columns["round"][0] == 0]
        if curves and math.isfinite(end := statistics.mean(map(end_of, curves))):
            found.append(Progress(max(starts, key=panel.merit, default=math.nan), end))
    return found


def _rounded(line: Progress, towards_the_start: str) -> float:
    allowed = MOST_ROUNDED_AWAY * abs(line.end - line.start)
    for digits in range(2, 17):
        target = float(Context(prec=digits, rounding=towards_the_start).create_decimal(repr(line.end)))
        if math.isnan(allowed) or abs(target - line.end) <= allowed:
            return target
    return line.end
