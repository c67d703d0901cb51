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
    def number(name: str) -> Floats:
        return parts[name].cast(pl.Float64, strict=False).fill_null(0).to_numpy()

    # As in POSIX, 69 is 1969. Polars would take it for 2069.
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
