"""From a file or a folder to tables of text cells."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax.config.data_kinds import is_table_name, plain_name
from fedminimax.data.images.files import entries
from fedminimax.data.specs import Reading
from fedminimax.data.tabular.contents import as_utf8, read_parquet, read_workbook, unpacked
from fedminimax.data.tabular.delimited import read_delimited
from fedminimax.data.tabular.header import SAMPLE_ROWS, Top, remarks, repeats_of, rules
from fedminimax.data.tabular.table import INDEX, CellGrid, Table
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, shown, some


def read_tables(path: Path, reading: Reading) -> list[Table]:
    """The file, or the folder's tables in the order of their names."""
    if not path.is_dir():
        return [_read_file(path, reading)]
    is_table = {entry: entry.is_file() and is_table_name(entry) for entry in entries(path)}
    tables = [_read_file(entry, reading) for entry in is_table if is_table[entry]]
    if not tables:
        raise InputError(f"{path} holds no tables. Name a file, or a folder of CSV, TSV, Parquet or xlsx files.")
    if strays := [shown(entry.name) for entry in is_table if not is_table[entry]]:
        warning = f"{shown(path.name)}: ignored what is not a table: {some(strays)}."
        tables[0] = replace(tables[0], warnings=(warning, *tables[0].warnings))
    return tables


def short_names(paths: list[Path]) -> list[str]:
    """The files' names without the words that they all start or end with, unless only a number would be left."""
    stems = [plain_name(path).stem for path in paths]
    if len(set(stems)) < len(stems):
        return [shown(path.name, 255) for path in paths]
    parts = [re.findall(r"[^._\- ]+|[._\- ]+", stem) for stem in stems]
    start, end = (_shared_start([part[::way] for part in parts]) for way in (1, -1))
    short = ["".join(part[start : len(part) - end]).strip("._- ") for part in parts]
    serves = len(set(short)) == len(short) and all(len(name) > 1 and not name.isdigit() for name in short)
    return [shown(name, 255) for name in (short if serves else stems)]


def _shared_start(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _read_file(path: Path, reading: Reading) -> Table:
    data = unpacked(path)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:1000]):
        table = read_parquet(path, data)
    elif data.startswith(b"PK\3\4"):
        sheet = reading.sheet or _remembered(reading, "sheet")
        table = _table(path, read_workbook(path, data, sheet, reading.whole_files), reading)
    else:
        data, warnings = as_utf8(path, data, reading.text_encoding or _remembered(reading, "text_encoding"))
        grid = read_delimited(shown(path.name, 80), data, reading)
        table = _table(path, replace(grid, warnings=warnings + grid.warnings), reading)
    if not len(table):
        raise InputError(f"{table.name} has column names and no rows. Export it again, or give --header none.")
    return table


def _remembered(reading: Reading, setting: str) -> str:
    return reading.remembered.get(setting, "")


def _table(path: Path, grid: CellGrid, reading: Reading) -> Table:
    name, warnings = shown(path.name, 80), list(grid.warnings)
    stripped = pl.all().str.strip_chars()
    cells = grid.cells.select(pl.when(stripped != "").then(stripped))
    kept = np.logical_or.reduce([column.is_not_null().to_numpy() for column in cells])
    kept &= grid.lines >= (int(reading.header) if reading.header.isdigit() else 0)
    cells, lines = cells.filter(kept), grid.lines[kept]
    if (is_rule := rules(cells, reading.known_values)).any():
        warnings.append(f"{name}: passed over line {some(map(str, lines[is_rule]))}, taken for a ruled line.")
        cells, lines = cells.filter(~is_rule), lines[~is_rule]
    if cells.is_empty():
        raise InputError(f"{name} has no rows. Export it again, or change --header.")
    header, start = Top(name, cells, lines[:SAMPLE_ROWS].tolist(), reading).layout()
    if passed := [str(lines[row]) for row in range(start) if row != header]:
        warnings.append(f"{name}: passed over line {some(passed)}, taken for a title or units. See --header.")
    kept = np.arange(len(cells)) >= start
    if header is not None:
        kept &= ~repeats_of(cells, header)
    names, cells, lines = None if header is None else cells.row(header), cells.filter(kept), lines[kept]
    if (is_remark := remarks(cells, reading.known_values)).any():
        word = next(filter(None, cells.row(int(is_remark.argmax()))))
        first, *more = map(str, lines[is_remark])
        likewise = f" Likewise line {some(more)}." if more else ""
        warnings.append(f"{name}: passed over line {first}, which starts with {quoted(word)}.{likewise}")
        cells, lines = cells.filter(~is_remark), lines[~is_remark]
    named = _named([column.alias("") for column in cells], names)
    return Table(path, named, lines, header is not None, grid.delimiter, tuple(warnings))


def _named(columns: list[pl.Series], header: tuple[str | None, ...] | None) -> dict[str, pl.Series]:
    named: dict[str, pl.Series] = {}
    for place, column in enumerate(columns):
        name = " ".join((header[place] or "").split()) if header else ""
        if header and not name and column.null_count() == len(column):
            continue
        if header and not place and name in ("", "Unnamed: 0") and _labels_rows(column):
            name = INDEX
        name = unique = name or f"column {place + 1}"
        copies = 1
        while unique in named:
            copies += 1
            unique = f"{name} ({copies})"
        named[unique] = column
    return named


def _labels_rows(column: pl.Series) -> bool:
    return column.n_unique() > len(column) / 2 and not column.str.contains(r"^-?\d*[.,]\d+$").any()
