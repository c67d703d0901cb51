"""The units that people write beside numbers, each under one name however it is spelt."""

import re
from collections.abc import Collection

from fedminimax.utils.text import shown

# The unit of every duration and time of day, whatever it is written in.
SECONDS = "seconds"
# The same, in a column where 59:30 stands beside 1:02:10, and so has no hours.
SECONDS_OF_MINUTES = "seconds (m:ss)"
TIME, MONEY, RATIO = "time", "money", "ratio"

# For each dimension its units, and for each of those its spellings in the singular. The first is its name.
SPELLINGS = {
    "mass": "μg ug mcg microgram, mg milligram, g gm gr gram gramme, kg kgs kilo kilogram, t ton tonne, oz ounce, "
    "lb lbs pound, stone",
    "length": "nm, μm um micron, mm millimeter millimetre, cm cms centimeter centimetre, m meter metre mtr, "
    'km kms kilometer kilometre, in inch ", ft foot feet, yd yard, mi mile',
    "area": "cm2, m2 sqm sqmeter sqmetre, km2 sqkm, ft2 sqft sqfeet, sqyd sqyard, acre, ha hectare",
    "volume": "μl ul, ml cc cm3 milliliter millilitre, cl, dl, l ltr liter litre, m3, floz, gal gallon",
    "power": "w watt, kw kilowatt, mw, hp horsepower, bhp, ps",
    "energy": "j joule, kj, cal calorie, kcal, wh, kwh, mwh",
    "pressure": "pa, hpa, kpa, mpa, mbar, bar, psi, atm, mmhg",
    "temperature": "°c c degc celsius, °f f degf fahrenheit, kelvin",
    "angle": "° deg degree, rad radian",
    "frequency": "hz, khz, mhz, ghz, rpm, bpm",
    "voltage": "mv, v volt, kv",
    "charge": "mah, ah",
    "information": "byte, kb, mb, gb, tb, kib, mib, gib, tib",
    "loudness": "db",
    "acidity": "ph",
    MONEY: "$ usd us$ dollar, € eur euro, £ gbp, ¥ jpy yen, ₹ inr rs rupee, r$ brl, a$ aud, c$ cad, chf, cny rmb, "
    "pln zł, sek, nok, dkk, czk kč, ₽ rub, ₩ krw",
    RATIO: "km/h kmh kph kmph, mph, km/l kmpl, mpg, ppm, ppb, kbps, mbps, gbps",
}
_UNITS = [(dimension, unit.split()) for dimension, units in SPELLINGS.items() for unit in units.split(", ")]
NAMES = {spelling: spellings[0] for _, spellings in _UNITS for spelling in spellings}
DIMENSIONS = {spellings[0]: dimension for dimension, spellings in _UNITS} | {SECONDS: TIME, SECONDS_OF_MINUTES: TIME}
CURRENCY_SIGNS = "$¢-¥֏৳฿៛₠-₿"


def name_of(spelling: str) -> str:
    """Return the unit's name, which is the same for `Sq. Ft.` and `sqft`, or for `stop` and `stops`."""
    word = re.sub(r"[ .]", "", re.sub(r"\bper\b", "/", spelling.lower()))
    singular = re.sub(r"(?<=\w[sx]|[cs]h)es$|(?<=\w\w[^\Ws])s$", "", re.sub(r"(?<=\w\w\w)ies$", "y", word))
    return NAMES.get(word) or NAMES.get(singular, singular)


def dimension_of(unit: str) -> str:
    """Return what the unit measures, or nothing for a word that is not known as a unit."""
    if re.fullmatch(f"[a-z]*[{CURRENCY_SIGNS}]", unit):
        return MONEY
    return DIMENSIONS.get(unit, RATIO if "/" in unit else "")


def are_of_one_quantity(units: Collection[str]) -> bool:
    dimensions = set(map(dimension_of, units))
    return len(dimensions) == 1 and "" not in dimensions


def can_be_pooled(unit: str, other: str) -> bool:
    """A currency's sign is often a spreadsheet's format, so amounts without one go with any."""
    return unit == other or (not (unit and other) and dimension_of(unit or other) == MONEY)


def in_unit(unit: str) -> str:
    """Return the words that follow "numbers" in a message."""
    return f"in {shown(unit)}" if unit else "without a unit"
