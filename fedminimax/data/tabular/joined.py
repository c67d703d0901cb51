"""Several files as one table: their columns are matched by name, or by position where there is no header."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from fedminimax.config.spellings import name_key
from fedminimax.data.specs import Reading
from fedminimax.data.tabular.missing import blanked
from fedminimax.data.tabular.parsing import Parsed, Parser, sentinels
from fedminimax.data.tabular.table import INDEX, Table
from fedminimax.errors import InputError, suggestion
from fedminimax.utils.text import as_typed, quoted, shown, some


class Rows:
    """The rows of all the files, in order. Each file's numbers and dates are read in its own notation."""

    def __init__(self, tables: list[Table], reading: Reading) -> None:
        self.tables, self.reading = tables, reading
        self.parsers = [Parser(self._without_missing(table), reading) for table in tables]
        self.files = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        # Warnings of how whole columns were read.
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self.files)

    def text(self, column: str) -> pl.Series:
        """Null in the files that lack the column."""
        parts = [table.text(column) if column in table.columns else _nulls(len(table)) for table in self.tables]
        return pl.concat(parts, rechunk=True)

    def known(self, column: str) -> pl.Series:
        """The text, without what --missing names for this column."""
        return blanked(self.text(column), self.reading.missing_in.get(column, ()))

    def is_nominal(self, column: str) -> bool:
        """Whether the files declare that the column holds categories."""
        parts = [table.columns[column] for table in self.tables]
        return {cells.dtype == pl.Categorical for cells in parts if cells.count()} == {True}

    def parse(self, column: str, kind: str) -> Parsed:
        parts = [parser.parse(column, kind) for parser in self.parsers]
        values = np.concatenate([part.values for part in parts])
        values[np.isin(values, sentinels(self.reading.missing_in.get(column, ())))] = np.nan
        return Parsed(values, np.concatenate([part.stray for part in parts]))

    def cell(self, row: int, column: str) -> str:
        file = self.files[row]
        return self.tables[file].cell(row - int(np.searchsorted(self.files, file)), column)

    def warnings(self) -> list[str]:
        of_files = (each for parser in self.parsers for each in (*parser.table.warnings, *parser.warnings))
        return list(dict.fromkeys([*of_files, *self.notes]))

    def _without_missing(self, table: Table) -> Table:
        missing_in = self.reading.missing_in
        return replace(table, columns={name: blanked(x, missing_in.get(name, ())) for name, x in table.columns.items()})


def _nulls(count: int) -> pl.Series:
    return pl.Series(dtype=pl.String).extend_constant(None, count)


def usual_columns(tables: list[Table], dropped: Collection[str] = ()) -> tuple[Table, list[str]]:
    """The file whose columns are those of most files, and their names."""
    tables = [table for table in tables if table.has_header] or tables
    layouts = [tuple(map(name_key, _without_padding(table))) for table in tables]
    usual = tables[layouts.index(Counter(layouts).most_common(1)[0][0])]
    usual = with_further_columns(usual, tables, dropped)
    return usual, _without_padding(usual)


def with_further_columns(usual: Table, tables: list[Table], dropped: Collection[str]) -> Table:
    """Return a file with more columns than `usual`, if at least half of the files have each and it is not dropped."""
    keys = [{*map(name_key, table.columns)} - {INDEX} for table in tables]
    holders, own = Counter(key for each in keys for key in each), {*map(name_key, usual.columns)} - {INDEX}
    wanted = own | {key for key in holders.keys() - {*map(name_key, dropped)} if 2 * holders[key] >= len(tables)}
    wider = (table for table, each in zip(tables, keys, strict=True) if each >= wanted > own and table.has_header)
    return min(wider, key=lambda table: len(table.columns), default=usual)


def _without_padding(table: Table) -> list[str]:
    """Delimiters at the ends of lines make empty columns."""
    names = list(table.columns)
    while not table.has_header and table.columns[names[-1]].null_count() == len(table):
        names.pop()
    return names


def matched(table: Table, names: Sequence[str], named: bool, layouts: Sequence[Sequence[str]]) -> Table:
    """`table` with its columns called as in `names`, which come from a header if `named`.

    Without names on both sides, the first of `layouts` that has as many columns says which is which.
    """
    if table.has_header and named:
        keys, known = Counter(map(name_key, table.columns)), set(names)
        by_key = {name_key(name): name for name in names if name not in table.columns}
        renamed = {
            by_key.get(name_key(name), name) if name not in known and keys[name_key(name)] == 1 else name: cells
            for name, cells in table.columns.items()
        }
        return replace(table, columns=renamed)
    columns = [cells for name, cells in table.columns.items() if name != INDEX]
    for listed in layouts:
        layout = [name for name in listed if name != INDEX]
        if len(layout) <= len(columns) and all(cells.null_count() == len(table) for cells in columns[len(layout) :]):
            by_position = (
                (f"{table.name} has no header, so its columns are taken in the usual order.",) if named else ()
            )
            return replace(
                table, columns=dict(zip(layout, columns, strict=False)), warnings=table.warnings + by_position
            )
    raise InputError(
        f"{table.name} has {len(columns)} columns where {len(layouts[0])} are expected, and with no header to go by "
        f"they are matched by position. Give it these, in order: {some(map(shown, layouts[0]))}."
    )


def check_columns(table: Table, needed: Collection[str], source: str) -> None:
    if absent := [name for name in needed if name not in table.columns]:
        others = [shown(name) for name in table.columns if name not in needed]
        raise InputError(
            f"{table.name} has no column {some(map(quoted, absent), 5)}, which {source}."
            f"{suggestion(absent[0], others)} Add or rename it."
        )


def check_no_others(table: Table, known: Collection[str], usual: Table) -> None:
    if extra := [name for name in table.columns if name not in known and name != INDEX]:
        raise InputError(
            f"{table.name} has the column {quoted(extra[0])}, which {usual.name} lacks. "
            f"Add it there, or give --drop-columns {as_typed(','.join(extra[:5]))}."
        )
