"""From statistics to an encoding, and from an encoding to inputs.

An encoding is saved with the model, so every later release must read it and give the same inputs. Format 1 of a table:

    kind, format   "table", 1
    names          all the columns of the training file, in order
    header         whether those names were in the file
    label          the label's column
    reading        missing, delimiter, decimal, date_order, text_encoding, sheet: how that file was written;
                   and missing_in, where there are any: for a column's name, more values that mean missing in it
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
"""

import heapq
from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedminimax.data.tabular.limits import MOST_CATEGORIES, check_size
from fedminimax.data.tabular.notation import Floats
from fedminimax.data.tabular.scaling import Scaling
from fedminimax.data.tabular.statistics import Counts, Sums
from fedminimax.errors import InputError

Encoding = dict[str, Any]

# For each --scaling.
FORMATS = {"exact": 1, "standard": 1, "robust": 2}
# A category that a single row has teaches nothing.
FEWEST_ROWS = 2


def check_format(encoding: Encoding) -> None:
    if encoding.get("kind") not in ("table", "libsvm") or encoding.get("format") not in FORMATS.values():
        raise InputError(
            f"the model's encoding is {encoding.get('kind')} in format {encoding.get('format')}, and this release "
            f"reads tables up to format {max(FORMATS.values())}. Upgrade fedminimax."
        )


def fit(name: str, kind: str, statistics: Sums | Counts, words_are_missing: bool = False) -> Encoding:
    column = {"name": name, "kind": kind, "flag_missing": statistics.missing > 0}
    if isinstance(statistics, Counts):
        return column | {"values": common_values(statistics)}
    scale = statistics.deviation or 1.0
    return column | {"mean": statistics.mean, "scale": scale, "words_are_missing": words_are_missing}


def common_values(counts: Counts) -> list[str]:
    frequent = ((-rows, value) for value, rows in counts.rows.items() if rows >= FEWEST_ROWS)
    return sorted(value for _, value in heapq.nsmallest(MOST_CATEGORIES, frequent))


def width(column: Encoding) -> int:
    return (len(column["values"]) if column["kind"] == "category" else Scaling.of(column).width) + column[
        "flag_missing"
    ]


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
