"""Whether a column of numbers may be dates, such as 310124, which as numbers would sort in the wrong order.

Written as digits, dates leave holes: no month is 13, and no day is 32. A count or a Unix time leaves none. So numbers
may be dates if some pattern reads most of them, and they lie closer together in its calendar than they do as numbers.
Such a reading never reorders the rows. It is a reason to ask for --time-format.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import polars as pl

from fedminimax.config.time_patterns import full_width, has_year
from fedminimax.data.tabular.dates import read_dates, years_of
from fedminimax.data.tabular.encoding import DAY, WEEK
from fedminimax.data.tabular.parsing import Floats
from fedminimax.errors import InputError

DAYS = ("%Y%m%d", "%d%m%Y", "%m%d%Y", "%Y%d%m", "%y%m%d", "%d%m%y", "%m%d%y")
CLOCKS = ("", "%H", "%H%M", "%H%M%S")
# A point may part these, as in 2024.10.
WITH_MONTHS = ("%Y%m", "%m%Y", "%y%m", "%m%y", "%d%m", "%m%d")
WITHOUT_MONTHS = ("%Y%j", "%j%Y", "%y%j", "%G%V", "%V%G", "%y%W", "%W%y")
# The seconds from one value of a field to the next, from the finest field on.
STEPS = {"%S": 1, "%M": 60, "%H": 3600, "%d": DAY, "%j": DAY, "%V": WEEK, "%W": WEEK, "%m": 30.44 * DAY}
FIRST_YEAR, LAST_YEAR = 1700, 2199
YEAR = r"(?:19|20)\d\d"
# A count is as dense in a calendar as it is itself, but for chance.
DENSER = 1.25
SAMPLE = 500
REWRITE = "Write all the dates as in 2024-01-31"
AS_NUMBERS = "If the cells are plain numbers, give --time-format number."


class Reading(NamedTuple):
    pattern: str
    # The share of the values that it reads.
    share: float
    # How many times closer together those lie as dates than as numbers.
    density: float
    keeps_order: bool


def dates_in_order(cells: pl.Series, numbers: Floats, where: Callable[[int], str]) -> Floats | None:
    """Return the seconds since 1970 of numbers that are dates with the year first, and None for plain numbers.

    Any others are refused. `where` says where a row's cell is and what it holds.
    """
    # Every so-many-th of some running numbers might all end alike, so the sample is drawn.
    rows = np.random.default_rng(0).permutation(cells.arg_unique().to_numpy())[:SAMPLE]
    rows = rows[np.argsort(numbers[rows])]
    readings = sorted(_readings(cells.gather(rows)), key=lambda each: (-each.share, -each.density))
    for each in readings:
        if each.pattern.startswith(("%Y", "%G")) and each.share == 1 and each.keeps_order:
            seconds = read_dates(cells, each.pattern)
            if np.isfinite(seconds).all():
                return seconds
    if any(map(_casts_doubt, readings)):
        raise _refusal(cells, readings, where)
    if _have_stray_years(numbers[rows]):
        raise InputError(f"{where(0)} seems to hold a year, but the cells have no one form. {REWRITE}. {AS_NUMBERS}")
    return None


def _readings(cells: pl.Series) -> Iterator[Reading]:
    """Yield the ways in which these cells, which differ and are in the order of their numbers, may be dates."""
    digits = cells.str.replace("[.,]", "").cast(pl.Float64, strict=False).to_numpy()
    marks = cells.str.extract("([.,])").drop_nulls()
    if len(marks):
        patterns = [f"{pair[:2]}{marks[0]}{pair[2:]}" for pair in WITH_MONTHS]
    else:
        patterns = [*map("".join, product(DAYS, CLOCKS)), *WITH_MONTHS, *WITHOUT_MONTHS]
    longest = max(map(len, cells))
    for pattern in patterns:
        if full_width(pattern) > longest + 1:  # At most one leading zero is lost from every cell.
            continue
        seconds = read_dates(cells, pattern)
        years = years_of(seconds)
        is_read = (years >= FIRST_YEAR) & (years <= LAST_YEAR)
        if is_read.mean() < (0.9 if "%W" in pattern else 0.5):  # Half of all pairs of digits are a week.
            continue
        seconds, read = seconds[is_read], digits[is_read]
        step = next(step for field, step in STEPS.items() if field in pattern)
        as_dates = len(read) / (np.ptp(seconds) / step + 1)
        as_numbers = ((digits >= read.min()) & (digits <= read.max())).sum() / (np.ptp(read) + 1)
        if as_dates > DENSER * as_numbers:
            yield Reading(pattern, is_read.mean(), as_dates / as_numbers, bool((np.diff(seconds) >= 0).all()))


def _casts_doubt(reading: Reading) -> bool:
    if not has_year(reading.pattern):
        return reading.share == 1 or not reading.keeps_order  # January may follow December.
    # Two digits pass for a year by chance, and four hardly do. So the cells that such a pattern leaves are amiss.
    return not reading.keeps_order or "%Y" in reading.pattern


def _have_stray_years(numbers: Floats) -> bool:
    """Whether most hold a year that does not decide their order, as dates without their inner zeros do."""
    wholes = pl.Series([f"{number:.0f}" for number in np.floor(numbers)])
    in_full = pl.Series([f"{number:.4f}".removesuffix(".0000") for number in numbers])
    before_year = in_full.str.extract(f"^(.+){YEAR}$").drop_nulls()
    if len(before_year) > len(numbers) / 2 and before_year.n_unique() > 2:
        return True
    return wholes.str.contains(rf"^{YEAR}\d").sum() > len(numbers) / 2 and wholes.str.len_chars().n_unique() > 1


def _refusal(cells: pl.Series, readings: list[Reading], where: Callable[[int], str]) -> InputError:
    """The readings come with the likeliest first."""
    best = readings[0]
    likely = [each.pattern for each in readings if each.share == best.share and each.density > best.density / 4]
    unread = {pattern: np.isnan(read_dates(cells, pattern)) for pattern in likely}
    if not (whole := [pattern for pattern in likely if not unread[pattern].any()]):
        return InputError(
            f"{where(int(unread[best.pattern].argmax()))} is no date of the form {best.pattern}, which most cells "
            f"have. {REWRITE}, and remove the rows that have none. {AS_NUMBERS}"
        )
    if not has_year(whole[0]):
        return InputError(
            f"{where(0)} may be a date without its year, which does not show whether it is the latest. {REWRITE}, or "
            f"if the cells do hold a year, give --time-format their strptime pattern. {AS_NUMBERS}"
        )
    flags = " or ".join(f"--time-format {pattern}" for pattern in whole if has_year(pattern))
    return InputError(
        f"{where(0)} may be a date, and which rows are the latest depends on that. Give the cells' strptime pattern, "
        f"which seems to be {flags}. {AS_NUMBERS}"
    )
