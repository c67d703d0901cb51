"""Data frames of pandas or polars as tables, which are then read as a Parquet file's would be."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedminimax.config.data_kinds import is_frame
from fedminimax.data.source import LABEL
from fedminimax.data.tabular.files import typed_table
from fedminimax.data.tabular.table import Table
from fedminimax.errors import InputError


def tables_of(given: Any, split: str = "train") -> list[Table]:
    """One for each client. A frame may have its labels beside it, as in (frame, y)."""
    if isinstance(given, Mapping) and "train" in given:
        if strange := [key for key in given if key not in ("train", "test")]:
            raise InputError(f"{strange[0]!r} stands beside train. Give train and test, or see --split-column.")
        return tables_of(given[split]) if split in given else []
    if split != "train":
        return []
    if is_frame(given) or _is_labelled(given):
        return [_table("the data frame", given)]
    clients = given.items() if isinstance(given, Mapping) else enumerate(given)
    # As a file's, the name loses its suffix.
    return [_table(f"{str(name).replace('/', '-')}.frame", frame) for name, frame in clients]


def _is_labelled(given: Any) -> bool:
    if not (isinstance(given, tuple) and len(given) == 2 and is_frame(given[0])):
        return False
    return not isinstance(given[1], tuple) and not (is_frame(given[1]) and len(given[1].columns) > 1)


def _table(name: str, given: Any) -> Table:
    frame, labels = given if _is_labelled(given) else (given, None)
    if not is_frame(frame):
        raise InputError(f"{name} is a {type(frame).__name__}, beside data frames. Give each client one.")
    frame = _in_polars(frame)
    if labels is not None:
        column = _in_polars(labels).to_series() if is_frame(labels) else _series(getattr(labels, "name", ""), labels)
        if len(column) != len(frame) or column.name in frame.columns:
            raise InputError("give the labels once, with one for each row: as a column of the frame, or beside it.")
        frame = frame.with_columns(column if column.name else column.alias(LABEL))
    if frame.is_empty():
        raise InputError(f"{name} has no rows. Give some.")
    return typed_table(Path(name), frame)


def _in_polars(frame: Any) -> pl.DataFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy().collect()
    # Polars' own conversion would need pyarrow.
    columns = [_series(name, cells) for name, cells in frame.items()]
    if len({column.name for column in columns}) < len(columns):
        raise InputError("two columns of the data frame have the same name. Rename one.")
    return pl.DataFrame(columns)


def _series(name: object, cells: Any) -> pl.Series:
    name = "" if name is None else str(name)
    if isinstance(cells, pl.Series):
        return cells
    if (array := np.asarray(cells)).dtype != object:
        return pl.Series(name, array.reshape(len(array)), nan_to_null=True)
    missing = cells.isna() if hasattr(cells, "isna") else [cell is None for cell in array]
    return pl.Series(name, [None if gone else str(cell) for cell, gone in zip(array, missing, strict=True)], pl.String)
