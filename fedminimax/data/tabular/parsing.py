"""A table's cells as numbers or dates.

Each way of writing them gives its own reading of a column, NaN where it fails. Where cells can be read in two ways,
something must settle which.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.specs import Reading
from fedminimax.data.tabular.table import Table
from fedminimax.data.tabular.words import NO_NUMBER, folded, missing_words
from fedminimax.errors import InputError

Floats = NDArray[np.float64]

# Beyond this, squares cannot be summed.
LARGEST = 1e100
CURRENCY = r"(?:(?:r|us)?\p{Sc}|\b(?:usd|eur|gbp|chf)\b)"
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
TIME = (
    r"(?:(?:t|,? )(?<hour>\d\d?):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?<zone_hours>[-+]\d\d):?(?<zone_minutes>\d\d)?)?)?"
)
UNMISTAKABLE_DATES = (
    r"(?<year>\d{4})[-/.](?<month>\d\d?)[-/.](?<day>\d\d?)",
    r"(?<year>[12]\d{3})-(?<month>\d\d)(?<day>)",
    r"(?<day>\d\d?)\. ?(?<month>\d\d?)\. ?(?<year>\d{4})",
    r"(?<day>\d\d)\.(?<month>\d\d)\.(?<year>\d\d)",
    rf"(?<day>\d\d?)\.?[- ]?(?<month>{MONTH})[- ]?(?<year>\d{{4}}|\d\d)",
    rf"(?<month>{MONTH}) (?<day>\d\d?)(?:st|nd|rd|th)?,? (?<year>\d{{4}})",
)
ORDERED_DATES = {
    "dmy": r"(?<day>\d\d?)[-/](?<month>\d\d?)[-/](?<year>\d{4}|\d\d)",
    "mdy": r"(?<month>\d\d?)[-/](?<day>\d\d?)[-/](?<year>\d{4}|\d\d)",
}

SETTING = {"number": "decimal", "date": "date_order"}
DOUBTS = {
    "number": "may have a decimal mark or a thousands separator. Give --decimal point or --decimal comma.",
    "date": "may have the day or the month first. Give --date-order dmy or --date-order mdy.",
}
# A point that cannot be a thousands separator.
DECIMAL_POINT = r"^[-+]?0?\.\d|\d\.\d{0,2}$|\.\d{4}|\d{4}\.|\.\d+[eE]"


class NotationError(InputError):
    """Cells can be read in two ways, and nothing settles which."""


def looks_like_values(cells: pl.Series) -> pl.Series:
    """A quick guess at which cells are numbers or dates."""
    number = rf"[-+−(' ]*{CURRENCY}?[-+−( ]*[.,]?\d[\d.,'’\s]*(?:e[-+]?\d+)?\s?(?:%|{CURRENCY})?[-)']?"
    date = rf"(?:\d+[-/.]\d+[-/.]\d+|\d{{4}}-\d\d|\d+\.?[- ]?{MONTH}[- ]?\d+|{MONTH} \d+\w*,? \d+){TIME}"
    return cells.str.contains(f"(?i)^(?:{number}|{date})$").fill_null(False)


def finite(numbers: pl.Series) -> Floats:
    values = numbers.to_numpy()
    return np.where(np.abs(values) < LARGEST, values, np.nan)


def number_readings(cells: pl.Series) -> dict[str, Floats]:
    """With a decimal point, and with a decimal comma. 12% is 0.12, and (12) is −12."""
    text = pl.first().str.replace_all("[−–]", "-").str.replace(f" ?{CURRENCY} ?", "")
    text = text.str.replace(r"^\((.*)\)$", "-${1}").str.replace(r"^([\d.,]+)-$", "-${1}")
    bare = folded(cells).to_frame().select(text).to_series()
    divisor = np.where(bare.str.ends_with("%").to_numpy(), 100, 1)
    bare = bare.str.replace(" ?%$", "")
    readings = {}
    for name, decimal, grouping in (("point", ".", "[, '’]"), ("comma", ",", "[. '’]")):
        whole = rf"(?:\d*|[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+|[1-9]\d?(?:{grouping}\d\d)+{grouping}\d{{3}})"
        valid = pl.first().str.contains(rf"^[-+]?{whole}(?:[{decimal}]\d*)?(?:e[-+]?\d+)?$")
        digits = pl.first().str.replace_all(grouping, "").str.replace(decimal, ".", literal=True)
        numbers = bare.to_frame().select(pl.when(valid).then(digits).cast(pl.Float64, strict=False))
        readings[name] = finite(numbers.to_series()) / divisor
    return readings


def date_readings(cells: pl.Series) -> dict[str, Floats]:
    """Seconds since 1970, with the day first and with the month first. A time with no zone is taken as UTC."""
    text, seconds = folded(cells), np.full(len(cells), np.nan)
    for pattern in UNMISTAKABLE_DATES:
        seconds = _filled_in(seconds, text, pattern)
    return {order: _filled_in(seconds, text, pattern) for order, pattern in ORDERED_DATES.items()}


def _filled_in(seconds: Floats, text: pl.Series, pattern: str) -> Floats:
    pattern = f"^{pattern}{TIME}$"
    rows = np.flatnonzero(np.isnan(seconds))
    rows = rows[text.gather(rows).str.contains(pattern).to_numpy()]
    result = seconds.copy()
    if len(rows):
        result[rows] = _seconds(text.gather(rows).str.extract_groups(pattern).struct.unnest())
    return result


def _seconds(parts: pl.DataFrame) -> Floats:
    def number(name: str) -> Floats:
        return parts[name].cast(pl.Float64, strict=False).fill_null(0).to_numpy()

    # Stored models read 69 as 1969, as POSIX does, and Polars would not. `centuries.py` moves such dates for others.
    year = pl.col("year").str.replace(r"^(69|[7-9]\d)$", "19${1}").str.replace(r"^(\d\d)$", "20${1}")
    date = pl.concat_str(year, pl.col("month").str.head(3), pl.col("day").replace("", "1"), separator=" ")
    readings = [date.str.to_datetime(form, time_unit="ms", strict=False) for form in ("%Y %m %d", "%Y %b %d")]
    midnight = parts.select(pl.coalesce(readings).dt.epoch("s").cast(pl.Float64)).to_series().to_numpy()
    # The clock is added apart, since no format takes 24:00 or 0:30 am.
    hour, minute, half = number("hour"), number("minute"), parts["half"].fill_null("").to_numpy()
    hour = np.select([half == "am", half == "pm"], [hour % 12, hour % 12 + 12], hour)
    zone = number("zone_hours") * 60 + np.copysign(number("zone_minutes"), number("zone_hours"))
    seconds = midnight + (hour * 60 + minute - zone) * 60 + number("second")
    return np.where((hour <= 24) & (minute < 60), seconds, np.nan)


@dataclass(frozen=True)
class Parsed:
    # NaN where the cell is missing or stray.
    values: Floats
    # The cells that are neither missing nor readable.
    stray: NDArray[np.bool_]


def sentinels(missing: Sequence[str]) -> list[float]:
    """The numbers among the values that mean missing."""
    numbers = []
    for word in missing:
        with suppress(ValueError):
            numbers.append(float(word))
    return numbers


def _starts_with_one(cells: pl.Series, pattern: str) -> bool:
    """With thousands of columns, a look at the first cells is much cheaper than a query for each."""
    return any(re.search(pattern, cell or "") for cell in cells.head(8).to_list())


class Parser:
    def __init__(self, table: Table, reading: Reading) -> None:
        self.table, self.reading = table, reading
        self.warnings: list[str] = []
        # For numbers and for dates, the ways of writing that some column allowed no doubt about.
        self.proven: dict[str, set[str]] = {kind: set() for kind in SETTING}
        self._surveyed: set[str] = set()
        self._missing = [*missing_words(reading.missing), *NO_NUMBER]

    def parse(self, column: str, kind: str) -> Parsed:
        readings = self._best_readings(column, kind)
        parsed = readings[self._settle(column, kind, readings)] if len(readings) > 1 else readings.popitem()[1]
        parsed.values[np.isin(parsed.values, sentinels(self.reading.missing))] = np.nan
        return parsed

    def may_hold_values(self, column: str) -> bool:
        """Spares a column of words the work of parsing it."""
        cells = self.table.columns[column]
        if cells.dtype.is_numeric():
            return bool(cells.cast(pl.Float64).is_finite().any())
        cells = self.table.text(column)
        if _starts_with_one(cells, r"^-?\d+(\.\d+)?$"):
            return True
        values = cells.drop_nulls().unique(maintain_order=True)
        return bool(looks_like_values(values.gather_every(len(values) // 1000 + 1)).any())

    def _best_readings(self, column: str, kind: str) -> dict[str, Parsed]:
        """The reading that leaves the fewest cells unread, or both if they tie and differ."""
        if kind == "number" and (stored := self.table.columns[column]).dtype.is_numeric():
            numbers = stored.cast(pl.Float64)
            if not (np.abs(numbers.to_numpy()) >= LARGEST).any():
                return {"point": Parsed(finite(numbers), np.zeros(len(numbers), bool))}
        cells = self.table.text(column)
        if kind == "number" and (plain := self._plain_numbers(cells)):
            return {"point": plain}
        texts = cells.drop_nulls().unique(maintain_order=True)
        texts = texts.filter(~folded(texts).is_in(self._missing))
        if texts.is_empty():
            return {"": Parsed(np.full(len(cells), np.nan), np.zeros(len(cells), bool))}
        places = cells.replace_strict(texts, np.arange(len(texts)), default=len(texts)).to_numpy()
        readings = {}
        for way, values in (number_readings if kind == "number" else date_readings)(texts).items():
            readings[way] = Parsed(np.append(values, np.nan)[places], np.append(np.isnan(values), False)[places])
        (best, first), (_, second) = sorted(readings.items(), key=lambda item: item[1].stray.sum())
        if kind == "number":
            self._check_percent(column, first.values)
        if first.stray.sum() < second.stray.sum():
            self.proven[kind] |= set() if first.stray.any() else {best}
        elif (np.abs(first.values - second.values) > 0).any():
            return readings
        return {best: first}

    def _plain_numbers(self, cells: pl.Series) -> Parsed | None:
        """The fast way, for numbers as programs write them."""
        values = finite(cells.cast(pl.Float64, strict=False))
        unread = np.isnan(values)
        if unread.sum() > cells.null_count():
            others = cells.filter(unread).drop_nulls()
            if not others.str.to_lowercase().is_in(self._missing).all():
                return None
        if not _starts_with_one(cells, DECIMAL_POINT):
            if not cells.str.contains(".", literal=True).any():
                return Parsed(values, np.zeros(len(values), bool))
            if not cells.str.contains(DECIMAL_POINT).any():
                return None
        # The numbers that a workbook stores say nothing of those typed into it as text.
        self.proven["number"] |= {"point"} if self.table.delimiter else set()
        return Parsed(values, np.zeros(len(values), bool))

    def _check_percent(self, column: str, values: Floats) -> None:
        percent = self.table.text(column).str.contains("%", literal=True).fill_null(False).to_numpy()
        bare = ~percent & (np.abs(values) > 0)
        if (percent & ~np.isnan(values)).any() and bare.any():
            raise InputError(
                f"{self.table.cell(int(bare.argmax()), column)} has no percent sign, and other cells of the column "
                "have one. Write them alike, or name the column in --drop-columns."
            )

    def _settle(self, column: str, kind: str, readings: dict[str, Parsed]) -> str:
        if (given := getattr(self.reading, SETTING[kind])) != "auto":
            return given
        first, second = (parsed.values for parsed in readings.values())
        differs = np.abs(first - second) > 0
        row = int(differs.argmax())
        doubt, remembered = f"{self.table.cell(row, column)} {DOUBTS[kind]}", self.reading.remembered
        same_dialect = kind == "date" or remembered.get("delimiter") == self.table.delimiter
        in_training, ways = remembered.get(SETTING[kind]) if same_dialect else "", self._ways_of_the_file(kind)
        if len(ways) == 1 and (not in_training or in_training in ways):
            return next(iter(ways))
        if in_training and (not ways or in_training in ways):
            self.warnings.append(f"{doubt} It is read as in training: {in_training}.")
            return in_training
        if kind == "number" and not ways and self.table.delimiter != "semicolon":
            has_comma = "," in self.table.text(column)[row]
            # Measurements with three decimals have them in every cell, and counts below 1,000 have no separator.
            if not has_comma and (differs | ~(np.abs(first) > 0)).all():
                return "point"
            # Those who write decimal commas seldom part their fields with commas.
            if self.table.delimiter == "comma":
                self.warnings.append(f"{doubt} It is read as {first[row]:g}.")
                return "point"
        raise NotationError(doubt)

    def _ways_of_the_file(self, kind: str) -> set[str]:
        if kind not in self._surveyed:
            self._surveyed.add(kind)
            for column in filter(self.may_hold_values, self.table.columns):
                with suppress(InputError):  # The column may be one that is not used.
                    self._best_readings(column, kind)
        return self.proven[kind]
