"""Making one site's table like the others': its spellings, and the columns that it lacks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import polars as pl

from fedminimax.config.recodings import parts_of
from fedminimax.data.tabular.table import INDEX, Table, find_column
from fedminimax.data.tabular.words import by_value, folded
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, some

# For a column's name, the new spelling of each folded old one.
Recodings = Mapping[str, Mapping[str, str]]


def recodings_in(typed: Sequence[str], names: Sequence[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for column, old, new in map(parts_of, typed):
        changes = found.setdefault(find_column(column, names, "--recode"), {})
        if changes.setdefault(folded(pl.Series([old]))[0], new) != new:
            raise InputError(f"--recode changes {quoted(old)} in {quoted(column)} in two ways. Keep one.")
    return found


def recoded(table: Table, recodings: Recodings) -> Table:
    """All the changes are made at once, so two values may trade places. An empty new spelling blanks the cell."""
    columns = dict(table.columns)
    for name in recodings.keys() & columns.keys():
        cells = table.text(name)
        new = by_value(cells, folded).replace_strict(dict(recodings[name]), default=None, return_dtype=pl.String)
        cells = cells.zip_with(new.is_null(), new).replace("", None)
        columns[name] = cells.cast(pl.Categorical) if columns[name].dtype == pl.Categorical else cells
    return replace(table, columns=columns)


def unused_recodings(tables: Sequence[Table], recodings: Recodings) -> list[str]:
    """Warn of old spellings that no cell has, since they may be mistyped."""
    warnings = []
    for name, changes in recodings.items():
        cells = (table.text(name).drop_nulls().unique() for table in tables if name in table.columns)
        if unused := sorted(changes.keys() - {word for own in cells for word in folded(own)}):
            warnings.append(f"--recode names {some(map(quoted, unused))}, which no cell of {quoted(name)} holds.")
    return warnings


def lacking_in(table: Table, inputs: Collection[str], known: Collection[str]) -> list[str]:
    """Return the `inputs` that the table lacks, if they may count as missing.

    They may not if they are most of them, or if the table has a column beyond the `known` ones, which may be one of
    them under another name.
    """
    lacking = [name for name in inputs if name not in table.columns]
    has_others = any(name not in known and name != INDEX for name in table.columns)
    return [] if has_others or 2 * len(lacking) > len(inputs) else lacking


def with_blank(table: Table, names: Collection[str]) -> Table:
    """Add those of the columns that the table lacks, with every cell missing."""
    lacking = [name for name in names if name not in table.columns]
    if not lacking:
        return table
    blank = pl.Series(dtype=pl.String).extend_constant(None, len(table))
    columns = table.columns | dict.fromkeys(lacking, blank)
    return replace(table, columns=columns, warnings=(*table.warnings, describe_lacking(table.name, lacking)))


def without_columns(hidden: Sequence[str], table: Table) -> Table:
    """Take out the columns that a site keeps to itself."""
    names = {find_column(typed, list(table.columns), "--drop-columns") for typed in hidden}
    return replace(table, columns={name: cells for name, cells in table.columns.items() if name not in names})


def describe_lacking(site: str, names: Sequence[str]) -> str:
    return f"{site} has no column {some(map(quoted, names))}, so that counts as missing in all its rows."
