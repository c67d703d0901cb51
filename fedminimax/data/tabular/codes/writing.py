"""From a generator's codes to a table."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from fedminimax.data.dataset import NO_CODE, Indices
from fedminimax.data.tabular.amounts import BARE, TIMES, amount_of
from fedminimax.data.tabular.codes import notation
from fedminimax.data.tabular.codes.column import codes_of, missing_code, numbers_for
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.parsing import Floats, number_readings
from fedminimax.data.tabular.table import find_column
from fedminimax.data.tabular.units import TIME, dimension_of
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, some

TRUTH = {"true", "false"}


class Held(NamedTuple):
    """A column, by its place, and the code at which it is held. A number or a date has its exact value too."""

    place: int
    code: int
    value: float = np.nan


def held_in(columns: Sequence[Encoding], wanted: Mapping[str, object]) -> list[Held]:
    """`wanted` has a value for some of the columns, by name. None or empty text stands for a missing cell."""
    names = [column["name"] for column in columns]
    places = [names.index(find_column(name, names, "--hold")) for name in wanted]
    if len(set(places)) < len(places):
        raise InputError("--hold names a column twice. Give each one value.")
    return [_held(place, columns[place], value) for place, value in zip(places, wanted.values(), strict=True)]


def table_of(
    columns: Sequence[Encoding], codes: Indices, places: Floats, held: Sequence[Held], as_text: bool
) -> pl.DataFrame:
    """Return the rows with these codes. `places`, uniform on [0, 1), say where in its range each number lies.

    If `as_text`, every cell is as a CSV file would have it.
    """
    exact, cells = {each.place: each.value for each in held}, []
    for place, column in enumerate(columns):
        if column["kind"] == "category":
            own = pl.Series([*column["spellings"], None], dtype=pl.String).gather(codes[:, place])
            if not as_text and {*column["spellings"]} == TRUTH:
                own = own == "true"
        else:
            values = numbers_for(column, codes[:, place], places[:, place])
            values = np.full(len(codes), exact[place]) if place in exact else values
            own = (notation.written if as_text else notation.typed)(column, values)
        cells.append((own.fill_null(column["blank"]) if as_text and column["blank"] else own).alias(column["name"]))
    return pl.DataFrame(cells)


def names_of_codes(column: Encoding) -> list[tuple[str, str]]:
    """Return the lowest and the highest cell of each code, as they are written."""
    if column["kind"] == "category":
        lows = highs = column["spellings"]
    else:
        shortened = column | {"step": column["step"] or 10 ** np.floor(np.log10(column["scale"]) - 2)}
        lows, highs = (notation.written(shortened, np.array(column[ends], float)) for ends in ("lows", "highs"))
    return [*zip(lows, highs, strict=True), *[("(missing)", "(missing)")] * column["flag_missing"]]


def _held(place: int, column: Encoding, value: object) -> Held:
    name, text = quoted(column["name"]), pl.Series([None if value is None else str(value)], dtype=pl.String)
    word = categories(text, [column["blank"]])
    if word[0] is None:
        if not column["flag_missing"]:
            raise InputError(f"the generator leaves no cell of {name} missing. Hold it at a value.")
        return Held(place, missing_code(column))
    if column["kind"] == "category":
        if (code := int(codes_of(column, word)[0])) == NO_CODE:
            known = some(map(quoted, column["spellings"]), 20)
            fix = f"Hold it at one of: {known}." if known else "It leaves every cell there missing."
            raise InputError(f"the generator has no {quoted(text[0])} in {name}. {fix}")
        return Held(place, code)
    number = _as_date(value) if column["kind"] == "date" else _as_number(text[0], column.get("unit", ""))
    ranges = zip(column["lows"], column["highs"], strict=True)
    if column["step"] and np.isfinite(number):
        is_on_grid = abs(number / column["step"] - round(number / column["step"])) < 1e-6
        number = number if is_on_grid else np.nan
    if not any(low - 1e-12 * abs(low) <= number <= high + 1e-12 * abs(high) for low, high in ranges):
        names = names_of_codes(column)[: len(column["lows"])]
        how = ", and give a date as in 2024-12-31" if column["kind"] == "date" else ""
        known = f"Its values go from {names[0][0]} to {names[-1][1]}. Hold it at one of them{how}." if names else ""
        raise InputError(f"the generator has no {quoted(text[0])} in {name}. {known}".strip())
    return Held(place, int(codes_of(column, np.array([number]))[0]), number)


def _as_number(text: str, unit: str) -> float:
    amount = amount_of(text)
    if amount.form not in (BARE, *(TIMES if dimension_of(unit) == TIME else [unit])):
        return np.nan
    if amount.number is None:
        return amount.factor if amount.evidence else np.nan
    return amount.factor * float(number_readings(pl.Series([amount.number]))["point"][0])


def _as_date(value: object) -> float:
    try:
        moment = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value))
    except ValueError:
        return np.nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
