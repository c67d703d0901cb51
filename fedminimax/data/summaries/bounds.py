"""Round bounds on a column of numbers or dates, on which masked sites can agree.

Each site's capped ends are its own, so they stay out of a masked sum. A site therefore rounds them outwards, coarsely
and finely, and tells each result as a word. A bound that every site tells holds for all the rows.
"""

import math
from collections.abc import Iterator, Mapping
from decimal import ROUND_CEILING, Context

import numpy as np
import polars as pl

from fedminimax.data.tabular.parsing import Floats

DIGITS, PERIODS = (1, 2, 3), ("Y", "M", "D")
# A site tells so many bounds of each precision, so that sites with nearly the same range have one in common.
STEPS = 3
# Every site tells this word, so its count shows how many sites there are.
ANY, FROM, UP_TO = "any", "from ", "up to "


def bounds_told(values: Floats, kind: str, fewest_rows: int) -> pl.Series:
    """Return a word or a null for each of the capped values.

    Each word has `fewest_rows`, so that its sum shows how many sites tell it and not which.
    """
    known, words = values[~np.isnan(values)], list[str]()
    if len(known) >= fewest_rows * (1 + 2 * STEPS * len(DIGITS)):
        rounded = _to_periods if kind == "date" else _to_digits
        lows, highs = rounded(float(known.min()), -1), rounded(float(known.max()), 1)
        words = sorted({ANY, *(f"{FROM}{low!r}" for low in lows), *(f"{UP_TO}{high!r}" for high in highs)})
    cells = pl.Series(words * fewest_rows, dtype=pl.String)
    return cells.extend_constant(None, len(values) - len(cells))


def common_bounds(words: Mapping[str, float]) -> tuple[float, float]:
    """Return the tightest bounds that every site has told."""
    common = pl.Series([word for word, rows in words.items() if rows >= words.get(ANY, math.inf)], dtype=pl.String)
    lows, highs = (common.str.strip_prefix(side).cast(float, strict=False).drop_nulls() for side in (FROM, UP_TO))
    return max(lows, default=-math.inf), min(highs, default=math.inf)


def _to_digits(value: float, side: int) -> Iterator[float]:
    """Yield round numbers above the value, or below it if `side` is -1."""
    for digits in DIGITS:
        context = Context(digits, ROUND_CEILING)
        bound = context.create_decimal(repr(side * value))
        for _ in range(STEPS):
            yield side * float(bound) + 0.0  # −0.0 becomes 0.0.
            bound = context.next_plus(bound)


def _to_periods(seconds: float, side: int) -> Iterator[float]:
    """Yield the last seconds of periods from this one on, or the first ones backwards if `side` is -1."""
    is_upper = side > 0
    for period in PERIODS:
        own = np.datetime64(math.floor(seconds), "s").astype(f"datetime64[{period}]")
        starts = (own + is_upper + side * np.arange(STEPS)).astype("datetime64[s]").astype(np.int64)
        yield from map(float, starts - is_upper)
