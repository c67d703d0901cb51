"""Dates that are written as digits alone, such as 31012024. As numbers, most of them sort in the wrong order.

A spreadsheet drops their leading zeros, and running numbers and Unix times look much like them. So a column is read as
dates only if a year of four digits leaves no doubt, and is refused where a doubt could change the order of its rows.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from fedminimax.config.settings import DATE_FORMATS
from fedminimax.data.tabular.parsing import Floats
from fedminimax.errors import InputError

# A date may be followed by a time of day.
CLOCKS = ("", "%H%M", "%H%M%S")
UNIX_DIGITS = 10
# A format that reads this share of the rows is taken to be meant, and the other rows to be mistyped.
MOSTLY = 0.9
FIRST_YEAR, LAST_YEAR = 1900, 2099
# Read as years, the last two digits of running numbers cover a whole century.
LONGEST_SPAN = 50 * 365 * 86_400


class Candidate(NamedTuple):
    format: str
    # Each row's seconds since 1970, and NaN where it does not fit the format.
    seconds: Floats


def compact_dates(numbers: Floats, time_format: str, date_order: str, cell: Callable[[int], str]) -> Floats | None:
    """Return the seconds since 1970 that these numbers spell, or None if they are to be sorted as numbers.

    `cell` says where a row's cell is and what it holds.
    """
    if time_format == "number":
        return None
    if (numbers < 13).all() and _end_in_years(np.round(numbers * 10_000, 6)).all():  # As in 12.2024.
        numbers = np.round(numbers * 10_000)
    if time_format != "auto":
        return _whole(_read(numbers, time_format, with_unix_digits=True), cell)

    fitting = [_read(numbers, name, with_unix_digits=False) for name in DATE_FORMATS]
    fitting = [each for each in fitting if np.isfinite(each.seconds).mean() >= MOSTLY]
    if with_century := _likeliest([each for each in fitting if "yyyy" in each.format], date_order):
        first, *others = with_century
        if others and any(not np.array_equal(first.seconds, each.seconds, equal_nan=True) for each in others):
            row = int((first.seconds != others[0].seconds).argmax())
            raise InputError(f"{cell(row)} may have the day or the month first. Give {_flags(with_century)}.")
        is_harmless = np.isnan(first.seconds).any() and _sorts_alike(numbers, first.seconds)
        return None if is_harmless else _whole(first, cell)

    possible = [each for each in fitting if np.nanmax(each.seconds) - np.nanmin(each.seconds) <= LONGEST_SPAN]
    if all(_sorts_alike(numbers, each.seconds) for each in possible):
        return None
    first, *others = _likeliest(possible, date_order)
    if _order_of(first) == date_order and not others:
        return _whole(first, cell)
    raise InputError(
        f"{cell(0)} may be a date or a plain number, and which rows are the latest depends on that. "
        f"Give {_flags(possible)}, or --time-format number."
    )


def check_plain(numbers: Floats, cell: Callable[[int], str]) -> None:
    """Refuse one file's numbers if they end in years, as dates do that have lost a zero in their middle."""
    if _end_in_years(numbers).mean() >= MOSTLY and len(np.unique(numbers // 10_000)) > 1:
        raise InputError(
            f"{cell(0)} seems to end in a year, but the column's cells are no dates of one format. Write them as in "
            "2024-01-31, or give --time-format number to sort them as numbers."
        )


def _end_in_years(numbers: Floats) -> np.ndarray:
    years = numbers % 10_000
    return (numbers % 1 == 0) & (numbers >= 10_000) & (numbers < 1e8) & (years >= FIRST_YEAR) & (years <= LAST_YEAR)


def _read(numbers: Floats, name: str, with_unix_digits: bool) -> Candidate:
    """Read the numbers in this format, with the time of day that fits most of them."""
    values, places = np.unique(numbers, return_inverse=True)
    clocks = CLOCKS if "dd" in name else CLOCKS[:1]
    readings = [
        _seconds(values, name, clock)[places]
        for clock in clocks
        if with_unix_digits or len(name) + len(clock) != UNIX_DIGITS
    ]
    return Candidate(name, max(readings, key=lambda seconds: np.isfinite(seconds).sum()))


def _seconds(values: Floats, name: str, clock: str) -> Floats:
    width, seconds = len(name) + len(clock), np.full(len(values), np.nan)
    fits = (values % 1 == 0) & (values > 0) & (values < 10**width)
    digits = pl.Series(values[fits].astype(np.int64)).cast(pl.String).str.zfill(width)

    def part(letters: str) -> pl.Series:
        return digits.str.slice(name.index(letters), len(letters))

    year = part("yyyy" if "yyyy" in name else "yy").cast(pl.Int64).to_numpy()
    if "yyyy" not in name:
        year = year + np.where(year >= 69, 1900, 2000)  # As in POSIX.
    text = pl.Series(year).cast(pl.String) + part("mm") + (part("dd") if "dd" in name else "01")
    moments = (text + digits.str.slice(len(name))).str.to_datetime(f"%Y%m%d{clock}", time_unit="ms", strict=False)
    found = moments.dt.epoch("s").cast(pl.Float64).to_numpy()
    seconds[fits] = np.where((year >= FIRST_YEAR) & (year <= LAST_YEAR), found, np.nan)
    return seconds


def _likeliest(candidates: list[Candidate], date_order: str) -> list[Candidate]:
    """Keep the formats that read the most rows, and of those the ones that --date-order names."""
    counts = [int(np.isfinite(each.seconds).sum()) for each in candidates]
    best = [each for each, count in zip(candidates, counts, strict=True) if count == max(counts)]
    return [each for each in best if _order_of(each) == date_order] or best


def _order_of(candidate: Candidate) -> str:
    return "".join(dict.fromkeys(candidate.format))


def _sorts_alike(numbers: Floats, seconds: Floats) -> bool:
    in_order = seconds[np.argsort(numbers)]
    return bool((np.diff(in_order[np.isfinite(in_order)]) >= 0).all())


def _whole(candidate: Candidate, cell: Callable[[int], str]) -> Floats:
    if (unread := np.isnan(candidate.seconds)).any():
        raise InputError(
            f"{cell(int(unread.argmax()))} is no date of the form {candidate.format}. Correct it, or give "
            "--time-format with another form or with number."
        )
    return candidate.seconds


def _flags(candidates: Iterable[Candidate]) -> str:
    return " or ".join(f"--time-format {each.format}" for each in candidates)
