"""One file's cells."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from fedminimax.config.spellings import name_key
from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError, suggestion
from fedminimax.utils.text import quoted, shown, some

# The name given to the row labels that pandas and R write as a first column.
INDEX = "(index)"


@dataclass(frozen=True)
class CellGrid:
    """Rows of equal length, among which titles and the header are still to be found."""

    cells: pl.DataFrame
    lines: Indices
    delimiter: str = ""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Table:
    path: Path
    # Text is stripped of spaces, and null where empty. Stored numbers and durations keep their type, and what a
    # file declares as nominal is categorical. Not a DataFrame, which takes names such as `*` for patterns.
    columns: dict[str, pl.Series]
    # The line of the file on which each row starts.
    lines: Indices
    has_header: bool
    # The delimiter's name. Parquet and Excel files have none.
    delimiter: str = ""
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def name(self) -> str:
        return shown(self.path.name, 80)

    def head(self, rows: int) -> "Table":
        return replace(
            self, columns={name: cells[:rows] for name, cells in self.columns.items()}, lines=self.lines[:rows]
        )

    def text(self, column: str) -> pl.Series:
        cells = self.columns[column]
        return cells if cells.dtype == pl.String else written(cells)

    def cell(self, row: int, column: str) -> str:
        """Where a cell is and what it holds, to start a message."""
        value = self.text(column)[row]
        place = f"{self.name}, {'line' if self.delimiter else 'row'} {self.lines[row]}, column {quoted(column)}"
        return f"{place}: {'an empty cell' if value is None else quoted(value)}"


@contextmanager
def doubting_code_pages(tables: Sequence[Table]) -> Iterator[None]:
    """Add to a refusal that a file's code page was assumed, since misread names or labels may be its cause."""
    try:
        yield
    except InputError as error:
        doubts = [warning for table in tables for warning in table.warnings if "--text-encoding" in warning]
        if doubts and "--text-encoding" not in str(error):
            error.args = (f"{error} {doubts[0]}",)
        raise


def written(cells: pl.Series) -> pl.Series:
    """Typed cells as text. A stored 1.234 is written 1.2340, which cannot be taken for a thousand and more."""
    if cells.dtype == pl.Duration:
        cells = cells.dt.total_microseconds() / 1e6
    if cells.dtype.is_numeric():
        return cells.cast(pl.String).str.replace(r"^(-?[1-9]\d{0,2}\.\d{3})$", "${1}0")
    return cells.cast(pl.String).str.strip_chars().replace("", None)


def find_column(typed: str, names: Sequence[str], flag: str) -> str:
    """The column that the user means by a name, or by a number from 1."""
    if typed in names:
        return typed
    if len(alike := [name for name in names if name_key(name) == name_key(typed)]) == 1:
        return alike[0]
    if typed.isdecimal() and 1 <= int(typed) <= len(names):
        return names[int(typed) - 1]
    listed = some(map(shown, names), 20)
    raise InputError(
        f"{flag} {shown(typed)} is not a column.{suggestion(typed, map(shown, names))} "
        f"Give a number from 1 to {len(names)}, or one of: {listed}."
    )
