"""Entries: whole numbers under keys. They add up exactly, so a mask can hide them."""

import math
from collections.abc import Mapping, Sequence

Key = tuple[str | int, ...]
Entries = Mapping[Key, Sequence[int]]

# An entry has at most so many values.
VALUES = 3
FRACTION_BITS = 120
# It stands for a number that is not finite. Any sum that holds it lies far above all finite sums.
NOT_FINITE, LARGEST = 1 << 350, 2.0**200


def fixed(value: float) -> int:
    """Return the value as a whole number, in fixed point."""
    return round(math.ldexp(value, FRACTION_BITS)) if abs(value) < LARGEST else NOT_FINITE


def floating(number: int) -> float:
    return math.ldexp(number, -FRACTION_BITS) if abs(number) < NOT_FINITE // 2 else math.nan
