"""From a column's values to its codes, and back.

A generator's encoding has format 4. It is as in `encoding.py`, but the label is among its `columns`, and each has:

    name, kind      as in any encoding; a number also has its `unit`, if any, and `words_are_missing`
    values          of a category: a code for each of these folded words, which is written as in `spellings`
    lows, highs     of a number or a date: a code for each range, in ascending order, with both of its ends. Where those
                    are equal it is one value, and that goes before any range around it
    step            every value is a multiple of this, unless it is 0
    notation        how a value is written (`notation.py`)
    mean, scale     of the values, roughly
    flag_missing    whether there is a last code for a missing cell, which is written as `blank`
    shares          each code's share of the rows, as far as the summaries show it
    knots           how many smooth functions of the codes' order the networks go by (`models/codebook.py`)
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.dataset import NO_CODE, Indices
from fedminimax.data.tabular.parsing import Floats
from fedminimax.utils.text import quoted, some

Column = Mapping[str, Any]

# As a share of the rows.
MANY_UNCODED = 0.02


def codes_of(column: Column, values: Floats | pl.Series) -> Indices:
    """A number beyond every range takes the nearest code. A category that the encoding lacks has none."""
    if isinstance(values, pl.Series):
        known = column["values"]
        codes = values.replace_strict(known, range(len(known)), default=NO_CODE, return_dtype=pl.Int64).to_numpy()
        is_missing = values.is_null().to_numpy()
    else:
        codes, is_missing = _nearest(column, np.nan_to_num(values)), np.isnan(values)
    return np.where(is_missing, missing_code(column), codes)


def missing_code(column: Column) -> int:
    return len(column["shares"]) - 1 if column["flag_missing"] else NO_CODE


def numbers_for(column: Column, codes: Indices, places: Floats) -> Floats:
    """Return a value within each code's range, or NaN. `places` are uniform on [0, 1)."""
    lows, highs = (np.append(column[ends], np.nan)[codes] for ends in ("lows", "highs"))
    step = column["step"]
    if not step:
        return lows + places * (highs - lows)
    return lows + step * np.floor(places * (np.rint((highs - lows) / step) + 1))


def uncoded_warnings(columns: Sequence[Column], codes: NDArray[Any]) -> list[str]:
    """Name the columns in which many of these rows have a value that the generator cannot give."""
    shares = (codes == NO_CODE).mean(0)
    lacking = [
        f"{quoted(column['name'])} ({share:.0%})"
        for column, share in zip(columns, shares, strict=True)
        if share > MANY_UNCODED
    ]
    if not lacking:
        return []
    return [f"some values are too rare to be generated, and commoner ones take their place, in {some(lacking)}."]


def _nearest(column: Column, values: Floats) -> Indices:
    lows, highs = np.array(column["lows"]), np.array(column["highs"])
    if not len(lows):
        return np.full(len(values), NO_CODE)
    different, rows = np.unique(values, return_inverse=True)
    codes, least = np.zeros(len(different), np.int64), np.full(len(different), np.inf)
    for code in np.argsort(highs - lows, kind="stable"):
        gaps = np.maximum(lows[code] - different, different - highs[code])
        # A value that was read from text and one that was worked out may differ in their last bits.
        gaps = np.where(gaps > 1e-12 * np.abs(different), gaps, 0)
        codes[gaps < least], least = code, np.minimum(gaps, least)
    return codes[rows]
