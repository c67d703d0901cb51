"""What a generator needs to know of a column beyond a classifier's summary.

Its spellings and its forms travel as two further columns of words. So the rule on few rows, the masks and the noise
cover them as they cover any category. A number has no spellings, so its bounds take their place (`bounds.py`).
"""

from collections.abc import Iterable
from decimal import ROUND_CEILING, Context

import numpy as np
import polars as pl

from fedminimax.data.tabular.codes.notation import forms_of
from fedminimax.data.tabular.features import Cells, Column
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.words import by_value, tidied

SPELLINGS, FORMS = " (spellings)", " (forms)"


def with_companions(names: Iterable[str]) -> list[str]:
    return [name + ending for name in names for ending in ("", SPELLINGS, FORMS)]


def spellings(cells: Cells, is_word: pl.Series) -> pl.Series:
    """Return the training cells as they are spelt, where they are words."""
    return by_value(_text(cells), tidied).set(~is_word, None)


def forms(cells: Cells, numbers: Floats, dates: Floats, is_missing: pl.Series) -> pl.Series:
    return forms_of(_text(cells), numbers, dates, is_missing)


def as_cells(name: str, words: pl.Series) -> Cells:
    return Cells(Column(name, "category", words), np.ones(len(words), bool), "category")


def capped(values: Floats, fewest_rows: int) -> Floats:
    """Return the values with the highest few set to one round number, and the lowest few to another.

    Those two then show the range from inside, and each rests on enough rows.
    """
    known = np.sort(values[~np.isnan(values)])
    if len(known) < 2 * fewest_rows:
        return values
    outer, inner = fewest_rows - 1, min(2 * fewest_rows, len(known) // 2) - 1
    low = known[outer] if known[0] == known[outer] else _roundest(known[outer], known[inner])
    high = known[-1] if known[-1] == known[-1 - outer] else -_roundest(-known[-1 - outer], -known[-1 - inner])
    return values.clip(low, high)


def _roundest(low: float, high: float) -> float:
    """Return the lowest of the numbers from `low` to `high` that have the fewest digits."""
    if low <= 0 <= high:
        return 0.0
    rounded = (float(Context(digits, ROUND_CEILING).create_decimal(repr(float(low)))) for digits in range(1, 18))
    return next(each for each in rounded if each <= high)


def _text(cells: Cells) -> pl.Series:
    assert cells.rows is not None
    return cells.rows.text(cells.name).filter(cells.training)
