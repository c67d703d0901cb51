"""How cells are written. Each cell has a form by itself, so forms are counted, hidden and masked as categories are.

    $0.#0 kg     a number: its affixes, a 0 for each digit that it is padded to, and then a # for each decimal that
                 counts and a 0 for each trailing zero
    0|25         the same, with the coarsest of the usual grids on which the number lies
    h:mm         a time of day, a duration or any other number, if it is whole minutes; else h:mm:ss
    @%d.%m.%Y    a date, as strftime has it
    ?NA          a missing cell, as it is spelt

A column's notation is one such form, without its mark. That of a number has only the decimals that every cell shows.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from fedminimax.data.tabular.amounts import HOUR, MINUTE, SECONDS_IN
from fedminimax.data.tabular.encoding import DAY, Encoding
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.units import TIME, dimension_of
from fedminimax.data.tabular.words import NO_NUMBER, by_value, tidied

DATE, BLANK = "@", "?"
MINUTES, SECONDS = "h:mm", "h:mm:ss"
ISO_DATE = "%Y-%m-%d"
# A float that was never rounded has more decimals than this.
MOST_DECIMALS = 12
# In quarters. Prices, weights and ratings are often multiples of one of these.
GRIDS = (1, 2, 4, 20, 40, 100, 200, 400, 4000)
ON_GRID = "|"

NUMBER = (
    r"^[-+−(]?(?<before>[^\d#|?@.,()+−-]{0,8})[-+−]?(?<whole>(?:\d[\d.,'’ ]*?)?)(?:[.,](?<decimals>\d*))?"
    r"(?<after>(?:[^\d#|.,()][^\d#|()]{0,15}[23]?)?)\)?$"
)
FORM_OF_A_NUMBER = re.compile(r"([^\d#]*)(0+)(?:\.(#*)(0*))?(.*)")
DAYS = (
    *(ISO_DATE, "%Y/%m/%d", "%Y.%m.%d", "%Y-%m"),
    *(
        f"%{pad}{first}{mark}%{pad}{second}{mark}%{year}"
        for pad in ("", "-")
        for first, second in ("dm", "md")
        for mark in "/.-"
        for year in "Yy"
    ),
    *(
        "%d-%b-%Y",
        "%d-%b-%y",
        "%-d-%b-%Y",
        "%-d-%b-%y",
        "%d%b%Y",
        "%d %b %Y",
        "%-d %b %Y",
        "%-d %B %Y",
        "%b %-d, %Y",
        "%B %-d, %Y",
    ),
)
CLOCKS = (
    *("", " %H:%M", " %H:%M:%S", "T%H:%M", "T%H:%M:%S", "T%H:%M:%SZ"),
    *(" %-H:%M", " %-H:%M:%S", " %I:%M:%S %p", " %-I:%M:%S %p", " %-I:%M %p"),
)


class Notation(NamedTuple):
    notation: str
    # What every value is a multiple of, or 0.
    step: float


def forms_of(text: pl.Series, numbers: Floats, dates: Floats, is_missing: pl.Series) -> pl.Series:
    """Return each cell's form, or null for a word. `numbers` and `dates` are NaN where a cell is none."""
    forms = pl.repeat(None, len(text), dtype=pl.String, eager=True)
    for values, of_values in ((dates, _of_dates), (numbers, _of_numbers)):
        if len(rows := np.flatnonzero(~np.isnan(values))):
            forms = forms.scatter(rows, of_values(text.gather(rows), values[rows]))
    spelt = by_value(text, tidied).fill_null("")
    return (BLANK + spelt).zip_with(is_missing | spelt.str.to_lowercase().is_in(NO_NUMBER), forms)


def blank_in(forms: Mapping[str, float], kind: str) -> str:
    """Return the commonest spelling of a missing cell. Among categories, a word such as `unknown` is a value."""
    blanks = {form.removeprefix(BLANK): rows for form, rows in forms.items() if form.startswith(BLANK)}
    if kind == "category":
        blanks = {word: rows for word, rows in blanks.items() if word.lower() not in NO_NUMBER}
    return _commonest(blanks)


def notation_in(forms: Mapping[str, float], kind: str, unit: str) -> Notation:
    if kind == "date":
        known = _date_form_in(forms)
        return Notation(known, 1 if "%S" in known else MINUTE if "%M" in known else DAY)
    numbers = {form: _Number.of(form) for form in forms if form[:1] not in (DATE, BLANK) and "0" in form}
    factors = {number.factor(unit) for number in numbers.values()}
    if dimension_of(unit) == TIME and (len(factors) != 1 or forms.keys() & {MINUTES, SECONDS}):
        is_in_minutes = SECONDS not in forms and min(factors, default=MINUTE) >= MINUTE
        return Notation(MINUTES, MINUTE) if is_in_minutes else Notation(SECONDS, 1)
    if not numbers:
        return Notation(f"0 {unit}".strip(), 1 if unit else 0)

    affixes = Counter[tuple[str, str]]()
    for form, number in numbers.items():
        is_zero = form.endswith(f"{ON_GRID}0")  # It is often written without its unit.
        affixes[number.before, number.after] += 0 if is_zero else math.ceil(forms[form])
    before, after = max(sorted(affixes), key=affixes.__getitem__)
    digits = max(number.digits for number in numbers.values())
    needed = max(number.needed for number in numbers.values())
    lengths = {number.needed + number.zeros for number in numbers.values()}
    always = min(lengths) if len(lengths) == 1 or any(number.zeros for number in numbers.values()) else 0
    usual = _Number(before, digits, 0, always, after)
    step = usual.factor(unit) / 10**needed if needed <= MOST_DECIMALS else 0
    return Notation(usual.form, max(step, _common_grid(numbers)) if step and factors == {1} else step)


def typed(column: Encoding, values: Floats) -> pl.Series:
    """Return the values in the type that a data frame would give them. Those with a unit are text."""
    notation, cells = column["notation"], pl.Series(values, nan_to_null=True)
    if column["kind"] == "date":
        moments = _moments(values)
        return moments if "%M" in notation else moments.dt.date()
    if notation in (MINUTES, SECONDS) or not _Number.of(notation).is_bare:
        return written(column, values)
    if column["step"] >= 1 and "." not in notation and not (np.abs(values) >= 2**63).any():
        return cells.cast(pl.Int64)
    return cells.round(_decimals(column["step"])) if column["step"] else cells


def written(column: Encoding, values: Floats) -> pl.Series:
    """Return the values as text, null where missing. Numbers have a decimal point, and no thousands separator."""
    notation = column["notation"]
    if column["kind"] == "date":
        return _moments(values).dt.strftime(notation if _is_a_date_form(notation) else ISO_DATE)
    different, rows = np.unique(values, return_inverse=True)
    if notation in (MINUTES, SECONDS):
        texts = [None if math.isnan(value) else _on_a_clock(value, notation) for value in different]
    else:
        number, unit = _Number.of(notation), column.get("unit", "")
        texts = [None if math.isnan(value) else number.write(value, column["step"], unit) for value in different]
    return pl.Series(texts, dtype=pl.String).gather(rows)


class _Number(NamedTuple):
    before: str
    digits: int
    needed: int
    zeros: int
    after: str

    @classmethod
    def of(cls, form: str) -> "_Number":
        match = FORM_OF_A_NUMBER.fullmatch(form.partition(ON_GRID)[0])
        before, digits, needed, zeros, after = match.groups("") if match else ("", "0", "", "", "")
        return cls(before, len(digits), len(needed), len(zeros), after)

    @property
    def form(self) -> str:
        decimals = "#" * self.needed + "0" * self.zeros
        return self.before + "0" * self.digits + (decimals and f".{decimals}") + self.after

    @property
    def is_bare(self) -> bool:
        return self.digits == 1 and not (self.before or self.after)

    def factor(self, unit: str) -> float:
        """Return the value that a written 1 stands for."""
        word = self.after.strip(" .").lower().removesuffix(" old")
        if dimension_of(unit) == TIME:
            return SECONDS_IN.get(word, 1)
        return 0.01 if word == "%" else 1

    def write(self, value: float, step: float, unit: str) -> str:
        factor = self.factor(unit)
        size = round(abs(value) / factor, _decimals(step / factor)) if step else abs(value) / factor
        digits = np.format_float_positional(size, trim="k" if self.zeros else "-", min_digits=self.zeros or None)
        whole, point, decimals = digits.partition(".")
        sign = "-" if value < 0 and size else ""
        return f"{self.before}{sign}{whole.zfill(self.digits)}{point}{decimals}{self.after}"


def _of_numbers(text: pl.Series, values: Floats) -> pl.Series:
    text = text.str.normalize("NFKC")
    if len(rows := text.str.contains(r"\d[eE][-+]?\d+$").arg_true()):
        text = text.scatter(rows, [np.format_float_positional(value, trim="-") for value in values[rows]])
    cells = text.str.extract_groups(NUMBER).struct.unnest().with_columns(size=np.abs(values), grid=_grids(values))
    size, whole, decimals = pl.col("size"), pl.col("whole"), pl.col("decimals").fill_null("")
    are_thousands = (decimals.str.len_chars() == 3) & (size >= 1000) & (size == size.floor())
    decimals = pl.when(are_thousands & ~whole.str.contains(r"\d{4}$")).then(pl.lit("")).otherwise(decimals)
    needed = decimals.str.strip_chars_end("0")
    zeros = decimals.str.slice(needed.str.len_chars())
    point = pl.when(decimals == "").then(pl.lit("")).otherwise(pl.lit("."))
    digits = pl.when(whole.str.contains(r"^0\d+$")).then(whole.str.replace_all(r"\d", "0")).otherwise(pl.lit("0"))
    plain = pl.concat_str("before", digits, point, needed.str.replace_all(r"\d", "#"), zeros, "after", "grid")
    on_a_clock = pl.when(size % MINUTE == 0).then(pl.lit(MINUTES)).otherwise(pl.lit(SECONDS))
    is_plain = whole.is_not_null() & ~pl.col("after").str.contains(r"(?i)^ ?[ap]\.? ?m\.?$")
    return cells.select(pl.when(is_plain).then(plain).otherwise(on_a_clock)).to_series()


def _grids(values: Floats) -> pl.Series:
    quarters = np.select([np.fmod(4 * values, grid) == 0 for grid in reversed(GRIDS)], GRIDS[::-1], np.nan)
    quarters[values == 0] = 0  # It lies on any grid.
    return (ON_GRID + (pl.Series(quarters, nan_to_null=True) / 4).cast(pl.String).str.strip_suffix(".0")).fill_null("")


def _common_grid(forms: Iterable[str]) -> float:
    """Return the coarsest grid on which numbers of all these forms lie, or 0."""
    quarters = {f"{grid / 4:g}": grid for grid in (0, *GRIDS)}
    grids = [quarters.get(form.partition(ON_GRID)[2], -1) for form in forms]
    return 0 if -1 in grids else math.gcd(*grids) / 4


def _of_dates(text: pl.Series, seconds: Floats) -> pl.Series:
    """A date that fits no known form gets the ISO form."""
    moments = _moments(seconds)
    forms = np.where(seconds % DAY == 0, DATE + ISO_DATE, f"{DATE}{ISO_DATE} %H:%M:%S").astype(object)
    left = np.arange(len(text))
    for day in DAYS:
        begins_so = pl.lit(text.gather(left)).str.starts_with(pl.lit(moments.gather(left).dt.strftime(day)))
        rows = left[pl.select(begins_so).to_series().to_numpy()]
        for clock in CLOCKS if len(rows) else ():
            fits = (moments.gather(rows).dt.strftime(day + clock) == text.gather(rows)).to_numpy()
            forms[rows[fits]] = DATE + day + clock
            left, rows = np.setdiff1d(left, rows[fits], assume_unique=True), rows[~fits]
    return pl.Series(forms.tolist(), dtype=pl.String)


def _date_form_in(forms: Mapping[str, float]) -> str:
    """The 17th of a month does not show whether the 7th is padded, so any form without padding speaks for the rest."""
    told = {form.removeprefix(DATE): rows for form, rows in forms.items() if form.startswith(DATE)}
    told = {form: rows for form, rows in told.items() if _is_a_date_form(form)}
    usual = _commonest(told).replace("%-", "%")
    alike = (form for form in sorted(told) if form.replace("%-", "%") == usual)
    return max(alike, key=lambda form: form.count("%-"), default=ISO_DATE)


def _is_a_date_form(form: str) -> bool:
    """A form may have come from another site, and strftime fails on one that it does not know."""
    return any(form.startswith(day) and form.removeprefix(day) in CLOCKS for day in DAYS)


def _moments(seconds: Floats) -> pl.Series:
    return (pl.Series(seconds, nan_to_null=True) * 1e6).cast(pl.Int64).cast(pl.Datetime("us"))


def _on_a_clock(seconds: float, notation: str) -> str:
    hours, rest = divmod(round(abs(seconds)), HOUR)
    clock = f"{'-' if seconds < 0 else ''}{hours:02}:{rest // MINUTE:02}"
    return clock if notation == MINUTES else f"{clock}:{rest % MINUTE:02}"


def _decimals(step: float) -> int:
    return len(np.format_float_positional(step, precision=MOST_DECIMALS + 2, trim="-").partition(".")[2])


def _commonest(counts: Mapping[str, float]) -> str:
    return max(sorted(counts), key=counts.__getitem__, default="")
