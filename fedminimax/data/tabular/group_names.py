"""The names in a table's column of groups, as digests that other files can be compared by."""

import hashlib
from collections.abc import Sequence

import polars as pl

from fedminimax.config.spellings import name_key
from fedminimax.data.dataset import Indices
from fedminimax.data.group_matching import NAMELESS
from fedminimax.data.seen_rows import SeenRows
from fedminimax.data.tabular.words import by_value, categories


def group_column_of(run: SeenRows, columns: Sequence[str]) -> str:
    """The one of `columns` that named the run's groups, or nothing."""
    return next((name for name in columns if run.group_column and name_key(name) == name_key(run.group_column)), "")


def name_digests(cells: pl.Series) -> Indices:
    """7, 7.0 and 007 are one name, since a spreadsheet turns each into another."""

    def convert(values: pl.Series) -> pl.Series:
        names = values.str.replace(r"^0+([0-9]+)$", "${1}")
        digests = (hashlib.sha256(name.encode()).digest()[:8] for name in names)
        return pl.Series([int.from_bytes(digest, "little", signed=True) for digest in digests], dtype=pl.Int64)

    return by_value(categories(cells), convert).fill_null(NAMELESS).to_numpy(writable=True)
