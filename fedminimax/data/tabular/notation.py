"""The ways in which numbers and dates are written. Each way gives its own reading of a column, NaN where it fails."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.tabular.words import folded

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
    def number(name: str, otherwise: int = 0) -> Floats:
        return parts[name].cast(pl.Float64, strict=False).fill_null(otherwise).to_numpy()

    named_month = parts["month"].str.head(3).replace_strict(MONTHS, range(1, 13), default=0).to_numpy()
    year, month, day, hour = number("year"), number("month") + named_month, number("day", 1), number("hour")
    year = year + np.where(year < 69, 2000, 1900) * (parts["year"].str.len_chars().to_numpy() == 2)
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    first, following = ((months + later).astype("datetime64[D]").astype(np.int64) for later in (0, 1))
    half = parts["half"].fill_null("")
    hour = np.where((half == "").to_numpy(), hour, hour % 12 + 12 * (half == "pm").to_numpy())
    zone = number("zone_hours") * 60 + np.copysign(number("zone_minutes"), number("zone_hours"))
    seconds = (((first + day - 1) * 24 + hour) * 60 + number("minute") - zone) * 60 + number("second")
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first)
    return np.where(exists & (hour <= 24) & (number("minute") < 60), seconds, np.nan)
