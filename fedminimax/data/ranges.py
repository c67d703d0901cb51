"""Ranges of labels, as in `--positive 50-99`."""

import re
from collections.abc import Sequence

RANGE = re.compile(r"(-?\d+) *[-–] *(-?\d+)")


def expanded(positive: Sequence[str | int], classes: Sequence[str]) -> list[str]:
    """Each range as the labels within it. A label that looks like a range, such as the age band 50-59, is itself."""
    return [label for typed in map(str, positive) for label in _within(typed, classes) or [typed]]


def _within(typed: str, classes: Sequence[str]) -> list[str]:
    if typed in classes or not (ends := RANGE.fullmatch(typed)):
        return []
    return [name for name in classes if re.fullmatch(r"-?\d+", name) and int(ends[1]) <= int(name) <= int(ends[2])]
