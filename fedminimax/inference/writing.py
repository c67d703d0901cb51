"""Writing results so that they harm neither the files they came from nor the person who opens them."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import polars as pl

from fedminimax.errors import InputError
from fedminimax.runs.storage.contents import is_a_runs_name
from fedminimax.runs.storage.folder import holds_a_run
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.files import result_file
from fedminimax.utils.outputs import check_apart, check_replaceable, head
from fedminimax.utils.text import FORMULA, SIGNED_NUMBER, as_text

MOST_HEADER_BYTES = 1 << 22
# The columns with which `predict` ends a row, joined by line breaks. Bare scores may be anyone's, and the rest not.
SCORES = r"(^|\n)(score|score_.+(\nscore_.+)*|estimate|estimate_0(\nestimate_\d+)+)$"
DECISIONS = r"\nscore(_.+|)\nprobability\1\nprediction\1(\nscore_.+)*$|\nprediction\nscore(\nprobability_.*){3,}$"
REASONS = r"(\nreason_\d+.*\neffect_\d+.*)+$"


def check_target(out: Path, suffix: str, data: Iterable[object] = ()) -> None:
    """Refuse before the work is done. `data` are the files and folders that the result comes from."""
    if out.is_dir() or out.suffix.lower() != suffix:
        raise InputError(f"--out {out} must be a file that ends in {suffix}. Give such a name.")
    check_apart(out, data)
    if holds_a_run(out.parent) and is_a_runs_name(out.name):
        raise InputError(f"--out {out} would replace a file of the run. Choose another --out.")


def training_data(model: SavedModel) -> list[object]:
    return [model.settings.get("dataset"), model.settings.get("test_data")]


def check_predictions(out: Path, columns: Sequence[str] | None = None) -> None:
    """Earlier predictions are known by their columns.

    Where those end in bare scores, the ones before must be those of the new table, once its `columns` are known.
    """

    def is_own(path: Path) -> bool:
        lines = head(path, MOST_HEADER_BYTES).decode(errors="replace").splitlines(keepends=True)
        with suppress(csv.Error):
            header = _joined(next(csv.reader(lines), []))
            if re.search(DECISIONS, header):
                return True
            if re.search(SCORES, header):
                new = header if columns is None else _joined(map(as_text, columns))
                return _inputs(header) in ("row", "file", _inputs(new))
        return False

    check_replaceable(out, "predict", is_own)


def write_csv(table: pl.DataFrame, out: Path) -> None:
    with result_file(out) as file:
        as_csv(table, file)


def as_csv(table: pl.DataFrame, file: BinaryIO) -> None:
    """Floats get every digit that it takes to read them back unchanged."""
    for part in (pl.DataFrame([table.columns], orient="row"), table):
        # By position: polars takes a name such as * or ^x$ for a pattern.
        numbered = pl.DataFrame([column.alias(str(place)) for place, column in enumerate(part)])
        numbered.with_columns(_as_text(pl.col(pl.String))).write_csv(file, include_header=False)


def _joined(columns: Iterable[str]) -> str:
    return "\n".join(name.replace("\n", " ") for name in columns)


def _inputs(header: str) -> str:
    without_answers = re.sub(f"{DECISIONS}|{SCORES}", "", header)
    return re.sub(REASONS, "", without_answers)


def _as_text(cell: pl.Expr) -> pl.Expr:
    """An apostrophe keeps a spreadsheet from running the cell."""
    runs = cell.str.contains(FORMULA) & ~cell.str.contains(SIGNED_NUMBER)
    return pl.when(runs).then("'" + cell).otherwise(cell).name.keep()
