"""`--missing COLUMN=VALUE`: values that mean missing in one column only."""

import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from fedminimax.data.specs import Reading
from fedminimax.data.tabular.table import Table, find_column, written
from fedminimax.data.tabular.words import by_value, folded
from fedminimax.errors import InputError

# The name has a letter or a digit, so <=5 is a value.
IN_COLUMN = re.compile(r"(.*\w.*)=(.*)")


def by_column(reading: Reading, names: Sequence[str], tables: Sequence[Table] | None = None) -> Reading:
    """Moves each COLUMN=VALUE from `missing` to `missing_in`. With `tables`, a mistyped column is refused."""
    everywhere, missing_in = [], {name: list(values) for name, values in reading.missing_in.items()}
    for typed in reading.missing:
        if match := IN_COLUMN.fullmatch(typed):
            try:
                column = find_column(match[1].strip(), names, "--missing")
            except InputError:
                if tables is not None and not _is_a_cell(typed, tables):
                    raise
            else:
                missing_in.setdefault(column, []).append(match[2].strip())
                continue
        everywhere.append(typed)
    return replace(reading, missing=everywhere, missing_in=missing_in)


def stored(reading: Reading) -> dict[str, object]:
    """As an encoding remembers them."""
    return {"missing": list(reading.missing)} | ({"missing_in": dict(reading.missing_in)} if reading.missing_in else {})


def blanked(cells: pl.Series, values: Sequence[str]) -> pl.Series:
    """Null where a cell is one of `values`."""
    return cells.clear(len(cells)).zip_with(_is_among(cells, values), cells) if values else cells


def _is_among(cells: pl.Series, values: Sequence[str]) -> pl.Series:
    return by_value(written(cells), folded).is_in(folded(pl.Series(values)).to_list()).fill_null(False)


def _is_a_cell(typed: str, tables: Sequence[Table]) -> bool:
    return any(_is_among(cells, [typed]).any() for table in tables for cells in table.columns.values())
