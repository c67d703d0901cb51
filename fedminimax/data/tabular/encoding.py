"""From a column's values to its inputs, by an encoding.

An encoding is saved with the model, so every later release must read it and give the same inputs. Format 1 of a table:

    kind, format   "table", 1
    names          all the columns of the training file, in order
    header         whether those names were in the file
    label          the label's column
    reading        missing, delimiter, decimal, date_order, text_encoding, sheet: how that file was written;
                   and missing_in, where there are any: for a column's name, more values that mean missing in it;
                   recode, likewise: for a column's name, the new spelling of each folded old one;
                   lacks, likewise: the columns that a training file lacked, and that new rows may lack too
    centuries      "nearest", if there are dates (`centuries.py`); without it, a year of two digits is 1969 to 2068
    columns        the columns that give inputs, in order, each with `name`, `kind` and `flag_missing`, and
        number     mean, scale, words_are_missing: one input, (value − mean) / scale within ±100,000; 0 if missing
        date       the same, of the seconds since 1970
        category   values: an input for each, 1 where the folded cell (`words.folded`) equals it

`flag_missing` adds an input after the column's own, which is 1 where the cell is missing. Of a LIBSVM file:

    kind, format   "libsvm", 1
    first, last    the range of the training file's indices
    indices        the indices that give inputs, in order, and for each its `mean` and `scale`

Only `--scaling robust` writes format 2. There a number or a date has more fields, and these inputs:

    level          if true, one: (g − mean) / scale within ±`limit`; g is asinh(value / knee), or the value for knee 0
    cycles         two for each of these periods, in seconds: the sine and the cosine of 2π · value / period
    spikes         one for each of these values, 1 where the cell equals it

The level and the cycles are 0 where the cell is missing or a spike. A LIBSVM file has one `limit`, and for each index a
`knee` and a list of `spikes`. The inputs of all the spikes follow those of all the levels.

A table's encoding has format 3 if any of its numbers has a `unit` (`units.py`). Such a column's cells are read as
amounts in that unit (`amounts.py`), and its other fields are those of format 1 or 2.

A generator's has format 4, with one input for each column, which is its code (`codes/column.py`).
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.tabular.codes.column import codes_of
from fedminimax.data.tabular.limits import MOST_CATEGORIES, check_size
from fedminimax.data.tabular.parsing import Floats

DAY = 86_400
WEEK = 7 * DAY
# The Gregorian calendar's mean year.
YEAR = 31_556_952

Encoding = dict[str, Any]

# For each --scaling.
FORMATS = {"exact": 1, "standard": 1, "robust": 2}
FORMAT_WITH_UNITS, FORMAT_WITH_CODES = 3, 4
# A category that a single row has teaches nothing.
FEWEST_ROWS = 2


@dataclass(frozen=True)
class Scaling:
    """Of a column of numbers or dates. The defaults are those of format 1."""

    mean: float = 0.0
    scale: float = 1.0
    # In standard deviations. This one only keeps a wild new value finite in float32.
    limit: float = 1e5
    knee: float = 0.0
    level: bool = True
    cycles: Sequence[int] = ()
    spikes: Sequence[float] = ()

    @classmethod
    def of(cls, column: Mapping[str, Any]) -> Self:
        own: dict[str, Any] = {name: column[name] for name in FIELDS if name in column}
        return cls(cycles=tuple(own.pop("cycles", ())), spikes=tuple(own.pop("spikes", ())), **own)

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"cycles": list(self.cycles), "spikes": list(self.spikes)}

    @property
    def width(self) -> int:
        return self.level + 2 * len(self.cycles) + len(self.spikes)

    def scores(self, values: Floats) -> Floats:
        """Before they are limited."""
        return ((np.arcsinh(values / self.knee) if self.knee else values) - self.mean) / self.scale

    def ordinary(self, values: Floats) -> NDArray[np.bool_]:
        ordinary = ~np.isnan(values)
        for spike in self.spikes:
            ordinary &= values != spike
        return ordinary

    def inputs(self, values: Floats) -> Iterator[Floats]:
        ordinary = self.ordinary(values)
        if self.level:
            yield np.where(ordinary, np.clip(self.scores(values), -self.limit, self.limit), 0)
        for period in self.cycles:
            angles = np.fmod(values, period) * (2 * np.pi / period)
            yield np.where(ordinary, np.sin(angles), 0)
            yield np.where(ordinary, np.cos(angles), 0)
        for spike in self.spikes:
            yield np.equal(values, spike).astype(float)


FIELDS = [field.name for field in fields(Scaling)]


def common_values(counts: Mapping[str, int]) -> list[str]:
    frequent = ((-rows, value) for value, rows in counts.items() if rows >= FEWEST_ROWS)
    return sorted(value for _, value in heapq.nsmallest(MOST_CATEGORIES, frequent))


def has_codes(column: Encoding) -> bool:
    return "shares" in column


def width(column: Encoding) -> int:
    if has_codes(column):
        return 1
    own = len(column["values"]) if column["kind"] == "category" else Scaling.of(column).width
    return own + column["flag_missing"]


def places_of_levels(columns: Sequence[Encoding]) -> list[int]:
    """Which of a table's inputs are scaled numbers."""
    starts = accumulate(map(width, columns), initial=0)
    pairs = zip(columns, starts, strict=False)
    return [start for column, start in pairs if column["kind"] != "category" and Scaling.of(column).level]


def scalings_of(libsvm: Encoding) -> list[Scaling]:
    """For each of its indices."""
    shared = {"limit": libsvm["limit"]} if "limit" in libsvm else {}
    own = [name for name in ("mean", "scale", "knee", "spikes") if name in libsvm]
    return [Scaling.of(shared | {name: libsvm[name][place] for name in own}) for place in range(len(libsvm["indices"]))]


def encode(columns: list[Encoding], values: Iterable[Floats | pl.Series], rows: int) -> Tensor:
    """[rows, inputs], from each column's values."""
    total = sum(map(width, columns))
    check_size("the encoded table", rows, total)
    inputs, start = np.zeros((rows, total), np.float32), 0
    for column, cells in zip(columns, values, strict=True):
        if has_codes(column):
            inputs[:, start] = codes_of(column, cells)
            start += 1
            continue
        if isinstance(cells, pl.Series):
            known = column["values"]
            places = cells.replace_strict(known, range(len(known)), default=-1, return_dtype=pl.Int64).to_numpy()
            inputs[np.flatnonzero(places >= 0), start + places[places >= 0]] = 1
            missing = cells.is_null().to_numpy()
        else:
            for place, each in enumerate(Scaling.of(column).inputs(cells), start):
                inputs[:, place] = each
            missing = np.isnan(cells)
        start += width(column)
        if column["flag_missing"]:
            inputs[:, start - 1] = missing
    return torch.from_numpy(inputs)
