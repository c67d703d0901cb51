"""Writing results so that they harm neither the files they came from nor the person who opens them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import polars as pl

from fedminimax.errors import InputError
from fedminimax.files import atomic_file
from fedminimax.runs.folder import OPTIONAL_FILES, RUN_FILES, holds_a_run
from fedminimax.spreadsheets import FORMULA, SIGNED_NUMBER


def check_target(out: Path, suffix: str, source: Path | None = None) -> None:
    """Refuse before the work is done. `source` is the file or folder that is being read."""
    if out.is_dir() or out.suffix.lower() != suffix:
        raise InputError(f"--out {out} must be a file that ends in {suffix}. Give such a name.")
    if source and out.exists() and source.exists() and (out.samefile(source) or out.parent.samefile(source)):
        raise InputError(f"--out {out} would replace the input. Choose another --out.")
    if holds_a_run(out.parent) and any(out.match(pattern) for pattern in (*RUN_FILES, *OPTIONAL_FILES)):
        raise InputError(f"--out {out} would replace a file of the run. Choose another --out.")


@contextmanager
def result_file(out: Path) -> Iterator[BinaryIO]:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(out) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}. Choose another --out.") from None


def write_csv(table: pl.DataFrame, out: Path) -> None:
    """Floats get every digit that it takes to read them back unchanged."""
    header = pl.DataFrame([table.columns], orient="row")
    with result_file(out) as file:
        for part in (header, table):
            # By position: polars takes a name such as * or ^x$ for a pattern.
            numbered = pl.DataFrame([column.alias(str(place)) for place, column in enumerate(part)])
            numbered.with_columns(_as_text(pl.col(pl.String))).write_csv(file, include_header=False)


def _as_text(cell: pl.Expr) -> pl.Expr:
    """An apostrophe keeps a spreadsheet from running the cell."""
    runs = cell.str.contains(FORMULA) & ~cell.str.contains(SIGNED_NUMBER)
    return pl.when(runs).then("'" + cell).otherwise(cell).name.keep()
