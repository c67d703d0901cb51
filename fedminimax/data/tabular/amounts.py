"""One cell as an amount: a number with a unit, a duration or a time of day. No other cell has a say in this."""

import re
from enum import IntEnum
from typing import NamedTuple

from fedminimax.data.tabular.encoding import DAY, WEEK, YEAR
from fedminimax.data.tabular.units import CURRENCY_SIGNS, MONEY, dimension_of, name_of

# A cell's form is its unit's name, or one of these.
BARE, WORD = "", "(word)"
CLOCK, SHORT_DURATION, LONG_DURATION = "(clock)", "(hours)", "(days)"
TIMES = (CLOCK, SHORT_DURATION, LONG_DURATION)
LONGEST_CELL = 60

MINUTE, HOUR = 60, 3600
_TIME_UNITS = {
    0.001: "ms msec millisecond",
    1: "s sec second",
    MINUTE: "m min minute",
    HOUR: "h hr hour",
    DAY: "d day",
    WEEK: "wk week",
    YEAR / 12: "mo mon mth month",
    YEAR: "yr year",
}
SECONDS_IN = {
    word + plural: seconds
    for seconds, words in _TIME_UNITS.items()
    for word in words.split()
    for plural in ("", "s" * (len(word) > 1))
}

DECIMAL = r"\d+(?:[.,]\d+)?"
NUMBER = r"[-+−–]?[.,]?\d(?:[\d.,'’ ]*\d)?(?:e[-+]?\d+)?"
BARE_NUMBER = re.compile(r"[-+−–(' ]*[.,]?\d[\d.,'’ ]*(?:e[-+]?\d+)? ?%?[-)']?", re.I)
CURRENCY = re.compile(rf"(?:\b(?:us|r|a|c|hk|nz))?[{CURRENCY_SIGNS}]|\b(?:usd|eur|gbp|chf)\b", re.I)
UNIT_AFTER = re.compile(rf"({NUMBER})( ?)((?:[°/\"]|[^\W\d_])(?:[^\W\d_]|[ ./°])*[23]?(?:/\w+)?)", re.I)
UNIT_BEFORE = re.compile(rf"([^\W\d_]+)(\.? ?)({NUMBER})", re.I)
ORDINAL = re.compile(r"\d+(?:st|nd|rd|th)\b", re.I)

# A workbook's time of day comes with the date of its day 0. After seconds, an offset cannot be the end of a range.
COLONS = re.compile(
    r"(?:1899-12-3[01] )?(?:(?P<days>-?\d+) ?d(?:ays?)?,? \+?)?(?P<minus>-)?(?P<first>\d+)(?::|(?-i:h))"
    r"(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?(?P<fraction>[.,]\d+)?(?(third)(?:[-+]\d\d:?\d\d)?)"
    r" ?(?:z|utc|gmt|h|hrs?|hours|(?P<minutes>mins?|minutes))?",
    re.I,
)
HALF_DAY = re.compile(r"(0?\d|1[0-2])(?:[:.]([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)? ?([ap])\.? ?m\.?", re.I)
ISO_PARTS = (YEAR, YEAR / 12, WEEK, DAY, HOUR, MINUTE, 1)
ISO_DURATION = re.compile(
    "P(?=.)(?:(#)Y)?(?:(#)M)?(?:(#)W)?(?:(#)D)?(?:T(?=.)(?:(#)H)?(?:(#)M)?(?:(#)S)?)?".replace("#", DECIMAL)
)
FEET_AND_INCHES = re.compile(
    rf"(\d{{1,3}}) ?(?:['’′]|ft\.?|feet|foot),? ?-? ?({DECIMAL}) ?(?:[\"”″]|''|in\.?|inch|inches)", re.I
)
WHOLE_FEET = re.compile(r"(\d)['’′]()")
DECADE = re.compile(r"(?:1[5-9]|20)\d0'?s", re.I)
TERM = re.compile(rf"({DECIMAL}) ?([a-z]+)\.?,? ?(?:and )?", re.I)


class Evidence(IntEnum):
    """How plainly a cell is an amount, and not a code."""

    # Such as 12B or P12. Only --numeric takes these for amounts.
    NONE = 0
    # Such as 4G, 2 stops or 1:20. Many different ones are amounts, and a few are categories.
    WEAK = 1
    STRONG = 2


class Amount(NamedTuple):
    form: str
    evidence: Evidence = Evidence.NONE
    # Its value is this factor times the number, if it has one. The file's notation says how that is read.
    number: str | None = None
    factor: float = 1
    # Whether it is written as 59:30, which is taken for hours and minutes unless its column says otherwise.
    is_pair: bool = False


def amount_of(text: str) -> Amount:
    if height := _in_feet_and_inches(text):
        return height
    if BARE_NUMBER.fullmatch(text):
        return Amount(BARE, Evidence.STRONG, text)
    if len(text) > LONGEST_CELL or ORDINAL.match(text) or DECADE.fullmatch(text):
        return Amount(WORD)
    if currency := CURRENCY.search(text):
        return _with_currency(name_of(currency[0]), text.replace(currency[0], "", 1).strip())
    readers = (_on_a_half_day, _with_colons, _in_iso_8601, _in_terms, _with_unit_after, _with_unit_before)
    return next(filter(None, (read(text) for read in readers)), Amount(WORD))


def _with_currency(currency: str, rest: str) -> Amount:
    if BARE_NUMBER.fullmatch(rest):
        return Amount(currency, Evidence.STRONG, rest)
    if match := UNIT_AFTER.fullmatch(rest):  # As in $12/month or $1.5M.
        return Amount(f"{currency} {name_of(match[3])}", Evidence.WEAK, match[1])
    return Amount(WORD)


def _on_a_half_day(text: str) -> Amount | None:
    if not (match := HALF_DAY.fullmatch(text)):
        return None
    hour = int(match[1]) % 12 + 12 * (match[4].lower() == "p")
    return Amount(CLOCK, Evidence.STRONG, factor=hour * HOUR + _decimal(match[2]) * MINUTE + _decimal(match[3]))


def _with_colons(text: str) -> Amount | None:
    if not (match := COLONS.fullmatch(text)):
        return None
    first, second, fraction = int(match["first"]), int(match["second"]), _decimal(match["fraction"])
    has_hours = bool(match["third"] or not (match["fraction"] or match["minutes"]))
    seconds = (first * MINUTE + second) * (MINUTE if has_hours else 1) + _decimal(match["third"]) + fraction
    is_clock = has_hours and seconds <= DAY and not (match["days"] or match["minus"])
    is_pair = has_hours and not (match["third"] or match["days"]) and ":" in text
    # Ratios and scores are written as pairs too.
    evidence = Evidence.WEAK if is_pair and not (is_clock and len(match["first"]) == 2) else Evidence.STRONG
    seconds = _decimal(match["days"]) * DAY + (-seconds if match["minus"] else seconds)
    return Amount(CLOCK if is_clock else SHORT_DURATION, evidence, factor=seconds, is_pair=is_pair)


def _in_iso_8601(text: str) -> Amount | None:
    if not (match := ISO_DURATION.fullmatch(text)):
        return None
    seconds = sum(_decimal(number) * part for number, part in zip(match.groups(), ISO_PARTS, strict=True))
    if "T" in text:
        return Amount(SHORT_DURATION, Evidence.STRONG, factor=seconds)
    return Amount(LONG_DURATION, Evidence.WEAK, factor=seconds)


def _in_terms(text: str) -> Amount | None:
    """Read several terms of falling size, as in 2h 50m."""
    terms = TERM.findall(text)
    if len(terms) < 2 or TERM.sub("", text) not in ("", "-"):
        return None
    parts = [SECONDS_IN.get(word.lower(), 0) for _, word in terms]
    if not all(parts) or parts != sorted(set(parts), reverse=True):
        return None
    if terms[1][1].lower() == "m" and parts[0] > WEEK:  # After years, it stands for months.
        parts[1] = YEAR / 12
    seconds = sum(_decimal(number) * part for (number, _), part in zip(terms, parts, strict=True))
    evidence = Evidence.WEAK if text.isupper() and text.isalnum() else Evidence.STRONG
    return Amount(_duration_down_to(min(parts)), evidence, factor=-seconds if text[0] == "-" else seconds)


def _in_feet_and_inches(text: str) -> Amount | None:
    if not (match := FEET_AND_INCHES.fullmatch(text) or WHOLE_FEET.fullmatch(text)):
        return None
    return Amount(name_of("inch"), Evidence.STRONG, factor=12 * int(match[1]) + _decimal(match[2]))


def _with_unit_after(text: str) -> Amount | None:
    if not (match := UNIT_AFTER.fullmatch(text)):
        return None
    number, gap, spelling = match.groups()
    word = spelling.lower().removesuffix(".").removesuffix(" old")
    # Codes have neither fractions nor a gap before their letters.
    is_like_code = not gap and number.isdigit()
    evidence = Evidence.WEAK if is_like_code and len(word) == 1 and word.isalpha() else Evidence.STRONG
    if word in SECONDS_IN and word != "m":
        return Amount(_duration_down_to(SECONDS_IN[word]), evidence, number, SECONDS_IN[word])
    unit = name_of(spelling)
    if dimension_of(unit):
        return Amount(unit, evidence, number)
    if " " in word:
        return None
    return Amount(unit, Evidence.NONE if is_like_code and len(word) < 3 else Evidence.WEAK, number)


def _with_unit_before(text: str) -> Amount | None:
    if not (match := UNIT_BEFORE.match(text)):
        return None
    spelling, gap, number = match.groups()
    unit = name_of(spelling)
    if gap and dimension_of(unit) == MONEY:
        return _with_currency(unit, text[match.start(3) :])
    if match.end() < len(text):
        return None
    # Ward 12, C 12 and rs1234 name things.
    if not (gap and len(spelling) > 1 and dimension_of(unit)):
        return Amount(unit, Evidence.NONE, number)
    return Amount(unit, Evidence.WEAK, number)


def _duration_down_to(seconds: float) -> str:
    return SHORT_DURATION if seconds < DAY else LONG_DURATION


def _decimal(digits: str | None) -> float:
    return float(digits.replace(",", ".")) if digits else 0
