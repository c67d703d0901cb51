"""Whether a column holds numbers, dates or categories. This is a matter of how the file is written, not of fitting."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.notation import Floats
from fedminimax.data.tabular.parsing import Parsed
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed, counted

# Up to this many different numbers beside words, such as 1, 2 and 3+, lose nothing as categories.
FEW_NUMBERS = 10
FEW_WORDS = 20


@dataclass(frozen=True)
class Column:
    name: str
    # number, date or category.
    kind: str
    # Numbers and dates are NaN where missing. Categories are folded text, null where missing.
    values: Floats | pl.Series


def read_column(rows: Rows, name: str, kind: str) -> tuple[Column, NDArray[np.bool_]]:
    """The column as `kind`, and which of its cells could not be read so."""
    if kind == "category":
        return Column(name, kind, categories(rows.known(name), rows.reading.missing)), np.zeros(len(rows), bool)
    parsed = rows.parse(name, kind)
    return Column(name, kind, parsed.values), parsed.stray


def infer_column(rows: Rows, name: str, used: NDArray[np.bool_]) -> Column:
    """The column as what its `used` cells are."""
    if any(parser.may_hold_values(name) for parser in rows.parsers):
        for kind in ("number", "date"):
            parsed = rows.parse(name, kind)
            stray = parsed.stray & used
            if not stray.any():
                return Column(name, kind, parsed.values)
            if _meant_as_values(Parsed(parsed.values[used], stray[used]), rows.text(name).filter(stray)):
                keep = f"--numeric {as_typed(name)} to take every word as missing, " if kind == "number" else ""
                fixes = f", {keep}or name the column in --categorical or --drop-columns"
                raise stray_error(rows, name, kind, stray, fixes)
    return read_column(rows, name, "category")[0]


def _meant_as_values(parsed: Parsed, words: pl.Series) -> bool:
    values = parsed.values[~np.isnan(parsed.values)]
    share, different = len(values) / (len(values) + len(words)), len(np.unique(values))
    if different <= FEW_NUMBERS:
        return share >= 0.98 or (len(words) == 1 and share >= 0.8)
    return share >= 0.9 or words.n_unique() <= min(FEW_WORDS, different)


def stray_error(rows: Rows, name: str, kind: str, stray: NDArray[np.bool_], other_fixes: str = "") -> InputError:
    row, count = int(stray.argmax()), int(stray.sum())
    others = f" (there are {counted(count, 'such cell')})" if count > 1 else ""
    return InputError(
        f"{rows.cell(row, name)} is not a {kind}, which the column otherwise holds{others}. "
        f"Correct it, or give --missing {as_typed(rows.text(name)[row])}{other_fixes}."
    )
