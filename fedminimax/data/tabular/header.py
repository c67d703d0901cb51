"""Which of a grid's lines are titles, column names and data, and which are rules, repeated headers, notes and totals.

They are told without the label, which new rows lack, so training and prediction pass over the same lines.
"""

import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.config.spellings import name_key
from fedminimax.data.specs import Reading
from fedminimax.data.tabular.parsing import looks_like_values
from fedminimax.data.tabular.words import NO_NUMBER, categories
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted

SAMPLE_ROWS = 200
MOST_TITLE_ROWS = 30
SAMPLE_COLUMNS = 500
Marks = NDArray[np.bool_]

RULE = r"^(?:[-=_.–—]+|[-=+:]*[-=]{2}[-=+:]*)$"
TOTAL = r"(?:(?:grand|sub)[- ]?)?totals?|sum|summe|gesamt"
SUMMARY = re.compile(rf"(?:{TOTAL}|average|mean):?", re.IGNORECASE)


class Top:
    """The first rows of a grid. Each cell is a value (a number or a date), a word, or missing."""

    def __init__(self, name: str, cells: pl.DataFrame, lines: list[int], reading: Reading) -> None:
        self.name, self.lines, self.reading = name, lines, reading
        self.text = cells.head(SAMPLE_ROWS).to_numpy()
        if cells.width > SAMPLE_COLUMNS:
            self.text = self.text[:, np.r_[: SAMPLE_COLUMNS // 2, -SAMPLE_COLUMNS // 2 : 0]]
        flat, shape = pl.Series(self.text.ravel().tolist(), dtype=pl.String), self.text.shape
        words = categories(flat, reading.missing)
        self.folded = words.to_numpy().reshape(shape)
        self.filled = flat.is_not_null().to_numpy().reshape(shape)
        self.values = looks_like_values(flat).to_numpy().reshape(shape)
        self.words = (~words.is_in(NO_NUMBER)).fill_null(False).to_numpy().reshape(shape) & ~self.values

    def layout(self) -> tuple[int | None, int]:
        """The row of the header if there is one, and the first row of data."""
        choice = self.reading.header
        if choice == "none":
            return None, self._first_data_row()
        row = 0 if choice.isdigit() else self._row_of_known_names()
        if row is None:
            row = self._first_full_row()
            if choice != "yes" and not self._is_header(row):
                return None, self._first_data_row()
        return row, row + 1 + self._has_units(row)

    def _row_of_known_names(self) -> int | None:
        if not self.reading.known_names:
            return None
        known, rows = self.reading.known_names, range(min(MOST_TITLE_ROWS, len(self.text)))
        for row in rows:
            # Where the names are numbers, only a row of nothing else is the header.
            keys = [name_key(cell) for cell in self.text[row, self.filled[row]]]
            if len(set(keys)) == len(keys) > max(1, min(len(known), SAMPLE_COLUMNS) - 2) and set(keys) <= set(known):
                return row
        found = [sum(name_key(cell) in known for cell in self.text[row, self.words[row]]) for row in rows]
        best = int(np.argmax(found))
        return best if found[best] > self.words[best].sum() / 2 else None

    def _first_full_row(self) -> int:
        counts = self.filled.sum(axis=1)
        # The heading of an index column is empty.
        full = counts + (~self.filled[:, 0] & (counts > 1)) >= 0.75 * np.median(counts[len(counts) // 2 :])
        return int(full[:MOST_TITLE_ROWS].argmax())

    def _first_data_row(self) -> int:
        is_title = (self.filled.sum(axis=1) == 1) & self.words[:, 0] & self._typed(0)[0]
        return int(is_title.argmin()) if self.text.shape[1] > 1 else 0

    def _typed(self, row: int) -> np.ndarray:
        """The columns that hold numbers or dates below `row`."""
        return self.values[row + 1 :].sum(axis=0) > self.words[row + 1 :].sum(axis=0)

    def _is_header(self, row: int) -> bool:
        known = sum(cell in self.reading.known_values for cell in self.folded[row])
        if row + 1 == len(self.text):
            return not (self.values[row].any() or known or self.reading.known_names)
        typed = self._typed(row)
        # A word that is found further down too, such as 3+ among 1 and 2, is no sign of a header.
        below = self.folded[row + 1 :]
        data = below[self.values[row + 1 :].any(axis=1)]
        typed &= ~(self.words[row] & (data == self.folded[row]).any(axis=0))
        words, values = (self.words[row] & typed).sum(), (self.values[row] & typed).sum()
        if words and words >= values:
            return True
        # What a header says of a column of categories is not one of them.
        counts = {column: Counter(below[:, column]) for column in np.flatnonzero(self.words[row] & ~typed)}
        repeated = [column for column, count in counts.items() if len(count) <= count.total() / 4]
        recurring = known or sum(self.folded[row, column] in count for column, count in counts.items())
        numbers = pl.Series(self.text[row, self.values[row]].tolist(), dtype=pl.String).cast(pl.Float64, strict=False)
        steps = {after - before for before, after in pairwise(numbers.fill_null(0))}
        unlike_data = words or (repeated and not recurring)
        if len(numbers) > 2 and steps == {1} and (unlike_data or len(numbers) > 4 or self._only_whole_row(row)):
            return True  # Names such as 0, 1, 2, or years.
        if not values and not recurring:
            return bool(self.words[row].any())
        if not unlike_data and (values or known or recurring >= len(counts) / 2):
            return False
        column = int((self.words[row] & typed).argmax() if words else (repeated or list(counts))[0])
        raise InputError(
            f"{self.name}, line {self.lines[row]}, column {column + 1}: {quoted(self.text[row, column])} may be a "
            "column's name or a value. Give --header yes if this line holds names, and --header none if not."
        )

    def _only_whole_row(self, row: int) -> bool:
        whole = [
            all(cell.isdigit() for cell in cells[kept]) for cells, kept in zip(self.text, self.values, strict=True)
        ]
        return whole[row] and len(whole) > row + 5 and not any(whole[row + 1 :])

    def _has_units(self, header: int) -> bool:
        """Whether the row below the header has words above all the numbers."""
        row = header + 1
        if row + 1 >= len(self.text):
            return False
        typed = self._typed(row)
        # One word may be a stray cell in a row of data, unless the row says nothing else.
        fewest = 1 if self.words[row].sum() == 1 < len(typed) and not self.filled[row].all() else 2
        if (self.words[row] & typed).sum() < fewest or self.values[row].any():
            return False
        names = self.text[row, self.filled[row]]
        undecided = self.reading.header == "auto" and not self.reading.known_names
        if undecided and len(set(names)) >= self.filled[header].sum():
            first, second = self.lines[header], self.lines[row]
            raise InputError(
                f"{self.name}: lines {first} and {second} both look like column names. "
                f"Give --header {first} or --header {second}."
            )
        return True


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
    rows = np.arange(0 if all(name.isdigit() for name in cells.row(header) if name) else len(cells))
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
    for column in columns:
        empty = column.is_null().to_numpy()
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
