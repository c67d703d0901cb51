"""Weka's ARFF, and KEEL's dialect of it, as a table.

liac-arff reads the rows. It has no dates or ranges, and would cut 1.5 to 1 in a column of integers, so it is told that
all but the nominal attributes are text.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax.data.tabular import limits
from fedminimax.data.tabular.table import Table
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, shown

QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
ATTRIBUTE = re.compile(rf"@attribute\S*\s+({QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
# Outside quotes: a comment at the line's end, spaces before a comma or brace, and KEEL's word for no value.
CLUTTER = re.compile(rf"({QUOTED})|\s+%.*|\s+(?=[,}}])|<null>")
NUMERIC = ("numeric", "real", "integer")
# The letters of Java's date patterns, the longest first.
DIRECTIVES = {
    **{"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d", "d": "%d"},
    **{"EEEE": "%A", "EEE": "%a", "HH": "%H", "H": "%H", "hh": "%I", "h": "%I", "mm": "%M", "ss": "%S", "SSS": "%f"},
    **{"a": "%p", "XXX": "%z", "X": "%z", "Z": "%z", "z": "%Z"},
}


def read_arff(path: Path, text: str, warnings: tuple[str, ...]) -> Table:
    import arff

    name, lines = shown(path.name, 80), _Lines(path, text)
    try:
        content = arff.load(lines, return_type=arff.DENSE_GEN)
        limits.check_cells(name, text.count("\n"), len(lines.types))
        numbered = [(lines.number, row) for row in content["data"]]
    except InputError:
        raise
    except arff.BadNominalValue:
        raise lines.error("a value is not among those of its @attribute. Correct it, or list it there.") from None
    except arff.BadDataFormat:
        raise lines.error(f"this row does not have {len(lines.types)} values, parted by commas. Correct it.") from None
    except (arff.ArffException, ValueError, IndexError):
        raise lines.error("this is not ARFF. Correct it, or save the table as CSV.") from None
    if not numbered:
        raise InputError(f"{name} has no rows after @data. Export it again.")

    numbers, rows = zip(*numbered, strict=True)
    stripped = (
        pl.Series(cells, dtype=pl.String).str.strip_chars().replace("", None) for cells in zip(*rows, strict=True)
    )
    table = Table(path, dict(zip(lines.types, stripped, strict=True)), np.array(numbers), True, "comma", warnings)
    for column, declared in lines.types.items():
        table.columns[column] = _as_declared(table, column, declared)
    return table


class _Lines:
    """The file's lines as liac-arff takes them. It notes each attribute's type, and how far the reading has come."""

    def __init__(self, path: Path, text: str) -> None:
        self._name, self._text = shown(path.name, 80), text
        self.types: dict[str, str] = {}
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        for written in self._text.split("\n"):
            self.number += 1
            line = CLUTTER.sub(lambda match: match[1] or "", written.strip())
            if line.lower().startswith("@relation"):
                line = "@relation table"
            elif attribute := ATTRIBUTE.fullmatch(line):
                line = self._declaration(" ".join(_unquoted(attribute[1]).split()), attribute[2])
            yield line

    def error(self, fault: str) -> InputError:
        return InputError(f"{self._name}, line {self.number}: {fault}")

    def _declaration(self, column: str, declared: str) -> str:
        if column in self.types:
            raise self.error(f"a second attribute is named {quoted(column)}. Rename it.")
        if not declared.lower().startswith(("{", "string", "date", *NUMERIC)):
            raise self.error(f"{quoted(column)} is not numeric, nominal, string or date. Correct or remove it.")
        self.types[column] = declared
        return f"@attribute a{self.number} {declared if declared.startswith('{') else 'string'}"


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if re.fullmatch(QUOTED, text) else text


def _as_declared(table: Table, column: str, declared: str) -> pl.Series:
    cells = table.columns[column]
    if declared.startswith("{"):
        return cells.cast(pl.Categorical)
    if declared.lower().startswith(NUMERIC):
        # A cell that is no number leaves the column as text, so that it is named as a CSV file's would be.
        readings = (cells.cast(dtype, strict=False) for dtype in (pl.Int64, pl.Float64))
        return next((each for each in readings if each.null_count() == cells.null_count()), cells)
    pattern = _unquoted(declared[len("date") :].strip()) if declared.lower().startswith("date") else ""
    return _dates(table, column, pattern) if pattern else cells


def _dates(table: Table, column: str, pattern: str) -> pl.Series:
    """Return the cells in a form that needs no pattern. A year of two digits stays so, to be given its century."""
    cells, letters = table.columns[column], "|".join(DIRECTIVES)
    form = re.sub(f"'(.*?)'|{letters}", lambda match: DIRECTIVES.get(match[0], match[1]), pattern)
    day = "%d %b %y " if "%y" in form else "%Y-%m-%d " if "%Y" in form else ""
    if not day and "%M" not in form:
        return cells
    rewritten = {}
    for text in cells.drop_nulls().unique(maintain_order=True):
        try:
            moment = datetime.strptime(text, form)
        except (ValueError, re.error):
            cell = table.cell(int((cells == text).arg_true()[0]), column)
            raise InputError(f"{cell} is no date of the form {quoted(pattern)}. Correct either.") from None
        rewritten[text] = f"{moment.astimezone(UTC) if moment.tzinfo else moment:{day}%H:%M:%S.%f}".removesuffix(
            ".000000"
        )
    return cells.replace(rewritten)
