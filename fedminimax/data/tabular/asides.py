"""Lines among a table's rows that are no rows: rules, repeated headers, notes and totals.

They are told without the label, which new rows lack, so training and prediction pass over the same lines.
"""

import re
from collections.abc import Collection

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.tabular.notation import looks_like_values

Marks = NDArray[np.bool_]

RULE = r"^(?:[-=_.–—]+|[-=+:]*[-=]{2}[-=+:]*)$"
TOTAL = r"(?:(?:grand|sub)[- ]?)?totals?|sum|summe|gesamt"
SUMMARY = re.compile(rf"(?:{TOTAL}|average|mean):?", re.IGNORECASE)
SAMPLE_ROWS = 200


def rules(cells: pl.DataFrame, known_values: Collection[str]) -> Marks:
    """Rows of dashes and the like, unless the table's own cells are such marks, as in a table of + and -."""
    rows = np.arange(len(cells))
    for column in cells:
        if len(rows):
            rows = rows[column.gather(rows).str.contains(RULE).fill_null(True).to_numpy()]
    is_rule = _marks(rows, len(cells))
    if not len(rows):
        return is_rule
    others = cells.filter(~is_rule).head(SAMPLE_ROWS)
    has_numbers = [looks_like_values(column).any() for column in others]
    words = {*known_values, *others.to_numpy().ravel()}
    for row in rows.tolist():
        filled = [(cell, numbers) for cell, numbers in zip(cells.row(row), has_numbers, strict=True) if cell]
        is_rule[row] = len(filled) > 1 and any(numbers or cell not in words for cell, numbers in filled)
    return is_rule


def repeats_of(cells: pl.DataFrame, header: int) -> Marks:
    """Files that were joined end to end keep their headers."""
    rows = np.arange(len(cells) * any(not name.isdigit() for name in cells.row(header) if name))
    for column in cells.get_columns()[-20:]:
        folded = column.gather(np.r_[header, rows]).str.to_lowercase()
        rows = rows[folded[1:].eq_missing(folded[0]).to_numpy()]
    return _marks(rows, len(cells))


def remarks(cells: pl.DataFrame, known_values: Collection[str]) -> Marks:
    """Notes and totals. Both begin with a word, and leave a column empty that every row fills, or come last."""
    columns = [column for column in cells if column.null_count() < len(column)]
    if len(columns) < 2:
        return np.zeros(len(cells), bool)
    first, counts = columns[0], np.zeros(len(cells), int)
    for column in columns:
        counts += column.is_not_null().to_numpy()
    rows = np.flatnonzero(first.is_not_null().to_numpy() & (counts < len(columns)))
    words = first.gather(rows)
    among_numbers = bool(looks_like_values(first.head(SAMPLE_ROWS)).to_numpy().mean() > 0.5)
    is_prose = words.str.contains(r"\p{L}.*[ :]") | among_numbers
    is_note = (is_prose & words.str.contains(r"\p{L}{2}") & ~looks_like_values(words)).to_numpy() & (counts[rows] == 1)
    is_total = words.str.contains(f"(?i)^(?:{TOTAL}):?$").to_numpy()
    is_aside = _marks(rows[is_note & (len(columns) > 2) | is_total], len(cells))
    if is_aside.any():
        is_aside &= _leave_gaps(columns, is_aside)
        is_aside &= ~first.is_in(first.filter(~is_aside).implode()).fill_null(False).to_numpy()
    return is_aside | _closing_summaries(cells, np.flatnonzero(~is_aside), known_values)


def _leave_gaps(columns: list[pl.Series], suspects: Marks) -> Marks:
    gaps = np.zeros(len(suspects), bool)
    for empty in (column.is_null().to_numpy() for column in columns):
        if not empty[~suspects].any():
            gaps |= empty
    return gaps


def _closing_summaries(cells: pl.DataFrame, rows: NDArray[np.intp], known_values: Collection[str]) -> Marks:
    """The last of `rows`, for as long as each starts with a word such as Total, which its column has only once."""
    end = len(rows)
    while end > 2:
        row = int(rows[end - 1])
        column, word = next((column, column[row]) for column in cells if column[row] is not None)
        if not SUMMARY.fullmatch(word) or word.lower() in known_values or (column == word).sum() > 1:
            break
        end -= 1
    return _marks(rows[end:], len(cells))


def _marks(rows: NDArray[np.intp], count: int) -> Marks:
    marks = np.zeros(count, bool)
    marks[rows] = True
    return marks
