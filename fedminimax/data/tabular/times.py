"""Each row's time under --time-column. Where the order of the rows is in doubt, they are refused."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fedminimax.data.dataset import DATE, TIME
from fedminimax.data.source import Flags
from fedminimax.data.specs import ColumnSpec
from fedminimax.data.tabular.centuries import check_year_is_last, days_in, has_short_year, nearest_to_usual
from fedminimax.data.tabular.dates import in_one_century, read_dates
from fedminimax.data.tabular.disguised_dates import dates_in_order
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.words import by_value, tidied
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed

# A time that is later than all others by so many times their whole span stands for "unknown", as 9999-12-31 does.
FAR = 10
FEWEST_TO_JUDGE = 10


@dataclass(frozen=True)
class Times:
    # DATE for seconds since 1970, and TIME for other numbers.
    field: str
    values: Floats


def times_in(rows: Rows, column: str, wanted: Flags, spec: ColumnSpec) -> Times:
    """The rows that are not `wanted` need no time, and get NaN."""
    found = _TimeColumn(rows, column, np.flatnonzero(wanted)).read(spec)
    values = np.full(len(rows), np.nan)
    values[wanted] = found.values
    return Times(found.field, values)


class _TimeColumn:
    def __init__(self, rows: Rows, column: str, places: np.ndarray) -> None:
        self._rows, self._column, self._places = rows, column, places
        self._finds_centuries = rows.reading.centuries == "nearest"
        self._numbers = self._parsed("number")
        self._cells = by_value(rows.known(column).gather(places), tidied)
        if (self._numbers % 1 == 0).all() and not self._cells.str.contains(r"^\d+$").all():
            self._cells = pl.Series([f"{number:.0f}" for number in self._numbers])  # As in 31,012,024.

    def read(self, spec: ColumnSpec) -> Times:
        are_numbers = np.isfinite(self._numbers).mean() > 0.5
        if spec.time_format == "number":
            # A run that an earlier release began has this format whatever its cells are, and keeps its split.
            if spec.conventions == 1 and not are_numbers:
                return Times(DATE, self._whole(self._parsed("date"), "time"))
            return Times(TIME, self._whole(self._numbers, "number"))
        if spec.time_format != "auto":
            times = self._by_pattern(spec.time_format)
        else:
            times = self._from_numbers() if are_numbers else self._from_text()
        self._check_latest(times)
        return times

    def _by_pattern(self, pattern: str) -> Times:
        seconds = self._whole(read_dates(self._cells, pattern), f"date of the form {pattern}")
        if "%y" in pattern and self._finds_centuries:
            seconds = self._in_centuries(seconds, np.ones(len(seconds), bool))
        return Times(DATE, seconds)

    def _from_numbers(self) -> Times:
        numbers = self._whole(self._numbers, "time")
        seconds = dates_in_order(self._cells, numbers, self._where)
        return Times(TIME, numbers) if seconds is None else Times(DATE, seconds)

    def _from_text(self) -> Times:
        seconds = self._whole(self._parsed("date"), "time")
        days = days_in(self._cells)
        is_short = has_short_year(days)
        if is_short.any() and self._finds_centuries:
            way_out = f", or give --time-format PATTERN and --drop-columns {as_typed(self._column)}"
            check_year_is_last(days, seconds, is_short, self._rows.reading, self._where, way_out)
            return Times(DATE, self._in_centuries(seconds, is_short))
        return Times(DATE, in_one_century(seconds, is_short))

    def _in_centuries(self, seconds: Floats, is_short: Flags) -> Floats:
        return nearest_to_usual(self._column, seconds, is_short, self._where, ", and leave --time-format out")

    def _check_latest(self, times: Times) -> None:
        distinct = np.unique(times.values)
        if len(distinct) > FEWEST_TO_JUDGE and distinct[-1] - distinct[-2] > FAR * (distinct[-2] - distinct[0]):
            way_out = " If it is meant, give --time-format number." if times.field == TIME else ""
            raise InputError(
                f"{self._where(int(times.values.argmax()))} is far later than all other times, as if it stood for an "
                f"unknown one. Correct it, or remove such rows.{way_out}"
            )

    def _whole(self, times: Floats, what: str) -> Floats:
        if not (lacking := np.isnan(times)).any():
            return times
        cell = self._where(int(lacking.argmax()))
        if lacking.mean() < 0.5:
            raise InputError(
                f"{cell} is no {what}. --time-column needs one in every row: correct or remove this one. If it is "
                "right, give the cells' strptime pattern, as in --time-format %y/%m/%d."
            )
        other = "" if what == "time" else ", or --time-format auto"
        raise InputError(
            f"{cell} is no {what}. Give the cells' strptime pattern, as in --time-format %Y%m%dT%H%M%S for "
            f"20240131T093000{other}."
        )

    def _parsed(self, kind: str) -> Floats:
        return self._rows.parse(self._column, kind).values[self._places]

    def _where(self, row: int) -> str:
        return self._rows.cell(int(self._places[row]), self._column)
