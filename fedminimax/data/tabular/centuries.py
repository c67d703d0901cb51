"""The centuries of dates whose years have two digits.

Such a date is put in the century that brings it nearest to its column's usual date. A model's encoding tells that
date, and otherwise the column's own years must. Where either leaves a doubt, the column is refused.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import polars as pl

from fedminimax.data.source import Flags
from fedminimax.data.specs import Reading
from fedminimax.data.tabular.dates import CENTURY, has_clear_century, in_one_century, read_dates, years_of
from fedminimax.data.tabular.encoding import YEAR, Encoding, Scaling
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.robust import BIRTH
from fedminimax.data.tabular.words import by_value, tidied
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed

# A date that is farther than this from the usual one is nearly as near to it in another century.
FARTHEST = 45 * YEAR
# A column whose usual year ends in these digits may be of either century. Lower ones are 20xx, and higher ones 19xx.
DOUBTFUL_YEARS, DOUBTFUL_YEARS_OF_BIRTH = range(35, 50), range(25, 30)
# The encoding of an event's date has no mean. This is the start of 1995, so such years run from 1950 to 2039.
USUAL_EVENT = 25 * YEAR
# With a wider deviation, as stand-ins such as 9999-12-31 give, a column's mean is no usual date.
WIDEST_DEVIATION = 30 * YEAR
# Fewer new rows may lie closer together with the year first by chance.
FEWEST_NEW_DAYS = 10

# It takes a row, and says where that row's cell is and what it holds.
Where = Callable[[int], str]


def reading_for(encoding: Encoding, reading: Reading) -> Reading:
    """Return the reading with the rule for centuries by which this encoding was fitted."""
    if not has_dates(encoding):
        return reading
    return replace(reading, centuries=encoding.get("centuries", "posix"))


def has_dates(encoding: Encoding) -> bool:
    return any(column["kind"] == "date" for column in encoding["columns"])


def with_centuries(rows: Rows, name: str, seconds: Floats, fitted: Encoding | None = None) -> Floats:
    """Return a column's parsed dates in their centuries. `fitted` is the column's encoding, if it has one yet."""
    days = days_in(rows.known(name))
    is_short = has_short_year(days) & np.isfinite(seconds)
    if rows.reading.centuries == "posix" or not is_short.any():
        return seconds

    def where(row: int) -> str:
        return rows.cell(row, name)

    way_out = f", or give --drop-columns {as_typed(name)}" if fitted is None else ""
    if fitted is None or days.n_unique() >= FEWEST_NEW_DAYS:
        check_year_is_last(days, seconds, is_short, rows.reading, where, way_out)
    return nearest_to_usual(name, seconds, is_short, where, way_out, _usual_in_training(fitted) if fitted else None)


def days_in(cells: pl.Series) -> pl.Series:
    """Return the dates' text without their times of day."""
    return by_value(cells, lambda values: tidied(values).str.replace(r"[Tt, ]+\d\d?:.*", ""))


def has_short_year(days: pl.Series) -> Flags:
    return ~days.str.contains(r"\d{4}").fill_null(True).to_numpy()


def check_year_is_last(
    days: pl.Series, seconds: Floats, is_short: Flags, reading: Reading, where: Where, way_out: str
) -> None:
    """Refuse dates such as 24/01/31 if they lie closer together with the year first.

    `way_out` is further advice, in which PATTERN stands for the pattern with the year first.
    """
    short = days.filter(is_short).unique(maintain_order=True)
    mark = short.str.extract(r"^\d\d([-/.])")[0]
    if not mark or len(short) < 2 or reading.date_order != "auto":
        return
    pattern = mark.join(("%y", "%m", "%d"))
    if np.ptp(read_dates(short, pattern)) < np.ptp(in_one_century(seconds, is_short)[is_short]):
        raise InputError(
            f"{where(int(is_short.argmax()))} may have the year first. If so, write all the dates as in 2024-01-31"
            f"{way_out.replace('PATTERN', pattern)}. If not, give --date-order dmy or --date-order mdy."
        )


def nearest_to_usual(
    name: str, seconds: Floats, is_short: Flags, where: Where, way_out: str, usual: float | None = None
) -> Floats:
    """Move each date that `is_short` by whole centuries, to lie nearest to the `usual` one or else the column's own."""
    if usual is None:
        usual = _usual_date(name, seconds, is_short)
    moved = seconds + is_short * np.round((usual - seconds) / CENTURY) * CENTURY
    is_doubtful = is_short & ~(np.abs(moved - usual) <= FARTHEST)
    if is_doubtful.any():
        raise InputError(
            f"{where(int(is_doubtful.argmax()))} has a year of two digits, and the column's other dates do not show "
            f"its century. Write all the dates as in 2024-01-31{way_out}."
        )
    return moved


def _usual_in_training(fitted: Encoding) -> float | None:
    scaling = Scaling.of(fitted)
    if not scaling.level:
        return USUAL_EVENT
    return scaling.mean if scaling.scale <= WIDEST_DEVIATION else None


def _usual_date(name: str, seconds: Floats, is_short: Flags) -> float:
    """Return the middle of a column's dates, or NaN if they do not show it."""
    # Each date counts once, so that a stand-in such as 1900-01-01 cannot be the middle.
    in_full, short = np.unique(seconds[~is_short & np.isfinite(seconds)]), np.unique(seconds[is_short])
    if len(in_full) > len(short):
        return float(np.median(in_full))
    if not has_clear_century(short):
        return np.nan
    middle = in_one_century(short, np.ones(len(short), bool)).mean()
    year = int(years_of(np.array(middle)))
    doubtful = DOUBTFUL_YEARS_OF_BIRTH if BIRTH.search(name) else DOUBTFUL_YEARS
    if year % 100 in doubtful:
        return np.nan
    hundreds = 20 if year % 100 < doubtful.start else 19
    return float(middle + (hundreds - year // 100) * CENTURY)
