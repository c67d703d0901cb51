"""The dates of a time column: reading them by a pattern, and finding the century of years that have two digits."""

import numpy as np
import polars as pl

from fedminimax.config.time_patterns import moment
from fedminimax.data.source import Flags
from fedminimax.data.tabular.encoding import DAY
from fedminimax.data.tabular.parsing import Floats

CENTURY = 36_525 * DAY
# As in POSIX, the latest year of two digits is one of the hundred from this on.
PIVOT = 1969


def read_dates(cells: pl.Series, pattern: str) -> Floats:
    """Return seconds since 1970, and NaN where a cell does not fit the pattern."""
    moments = {text: moment(text, pattern) for text in cells.drop_nulls().unique()}
    known = {text: found.timestamp() for text, found in moments.items() if found}
    seconds = np.array([known.get(text, np.nan) for text in cells])
    seconds[_lacks_last_zero(cells)] = np.nan
    return in_one_century(seconds, np.full(len(cells), "%y" in pattern))


def _lacks_last_zero(cells: pl.Series) -> Flags:
    """A spreadsheet saves the month 2024.10 as 2024.1, which must not pass for January."""
    fractions = cells.str.extract(r"^\d+[.,](\d+)$").fill_null("")
    was_dropped = "10" not in fractions and bool(fractions.is_in(["09", "11", "12"]).any())
    return (fractions == "1").to_numpy() & was_dropped


def years_of(seconds: Floats) -> Floats:
    moments = np.nan_to_num(seconds).astype(np.int64).astype("datetime64[s]")
    return np.where(np.isnan(seconds), np.nan, moments.astype("datetime64[Y]").astype(np.int64) + 1970)


def in_one_century(seconds: Floats, is_short: Flags) -> Floats:
    """Move the dates whose years have two digits, so that the rows end where the longest run of unused years begins."""
    years, is_read = years_of(seconds), np.isfinite(seconds)
    if not (is_short & is_read).any():
        return seconds
    used, gaps = _gaps(years[is_read])
    earliest_end = years[in_full].max() if (in_full := is_read & ~is_short).any() else PIVOT
    end = earliest_end + (used[gaps.argmax()] - earliest_end) % 100
    return seconds + is_short * ((end - years) // 100) * CENTURY


def has_clear_century(seconds: Floats) -> bool:
    """Whether one run of unused years is so much the longest that the rows cannot be thought to end elsewhere."""
    *others, longest = np.sort(_gaps(years_of(seconds))[1])
    return bool(longest >= max(10, 3 * max(others, default=0)))


def _gaps(years: Floats) -> tuple[Floats, Floats]:
    """Return the years' last two digits, and how far it is from each to the next, where 00 follows 99."""
    used = np.unique(years % 100)
    return used, np.diff(used, append=used[0] + 100)
