"""A file's rows as the inputs of a trained model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from torch import Tensor

from fedminimax.data.specs import Reading
from fedminimax.data.tabular.checks.distance import distance_warnings
from fedminimax.data.tabular.encoding import Encoding, Scaling, check_format, encode
from fedminimax.data.tabular.features import read_column, stray_error
from fedminimax.data.tabular.files import read_tables
from fedminimax.data.tabular.joined import Rows, check_columns, matched
from fedminimax.data.tabular.libsvm import encode_libsvm
from fedminimax.data.tabular.missing import by_column
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.words import name_key
from fedminimax.utils.text import counted, quoted, some


def encode_file(path: Path, encoding: Encoding, flags: Reading) -> tuple[pl.DataFrame, Tensor, list[str]]:
    """The rows of a file or folder as text, as inputs, and warnings.

    Columns that the training file had are named as they were there, so the label is under `encoding["label"]`.
    """
    check_format(encoding)
    if encoding["kind"] == "libsvm":
        return encode_libsvm(path, encoding)
    columns = encoding["columns"]
    rows, warnings = rows_like(path, encoding, [column["name"] for column in columns], flags), list[str]()
    inputs = encode(columns, (_values(rows, column, warnings) for column in columns), len(rows))
    warnings = rows.warnings() + warnings
    if len(warnings) > 20:
        warnings[20:] = [f"{len(warnings) - 20:,} more warnings of these kinds are not shown."]
    return cells_of(rows, path), inputs, warnings


def rows_like(path: Path, encoding: Encoding, needed: list[str], flags: Reading) -> Rows:
    """Read as the training file was, with its columns named as they were there."""
    names, remembered = encoding["names"], encoding["reading"]
    reading = replace(
        flags,
        missing=[*remembered["missing"], *flags.missing],
        missing_in=remembered.get("missing_in", {}),
        known_names={name_key(name) for name in names},
        known_values={value for column in encoding["columns"] for value in column.get("values", ())},
        remembered=remembered,
    )
    layouts = [names, [name for name in names if name != encoding["label"]], needed]
    tables = []
    for table in read_tables(path, reading):
        # Names such as "column 3" are those that predictions for a file without a header are written under.
        named = encoding["header"] or (table.has_header and set(needed) <= set(table.columns))
        tables.append(matched(table, names, named, layouts))
        check_columns(tables[-1], needed, "the model needs")
    given = by_column(replace(reading, missing=flags.missing), names, tables)
    return Rows(tables, replace(given, missing=[*remembered["missing"], *given.missing]))


def cells_of(rows: Rows, path: Path) -> pl.DataFrame:
    cells = {name: rows.text(name) for name in dict.fromkeys(name for table in rows.tables for name in table.columns)}
    if path.is_dir() and "file" not in cells:
        cells = {"file": pl.Series([table.path.name for table in rows.tables]).gather(rows.files), **cells}
    return pl.DataFrame(cells)


def _values(rows: Rows, encoding: Encoding, warnings: list[str]) -> Floats | pl.Series:
    name, kind = encoding["name"], encoding["kind"]
    column, stray = read_column(rows, name, kind)
    if stray.any() and not encoding["words_are_missing"]:
        raise stray_error(rows, name, kind, stray)
    values = column.values
    if isinstance(values, pl.Series):
        missing, unseen = values.null_count(), values.filter(~values.is_in(encoding["values"]))
        if len(unseen):
            examples = some(map(quoted, unseen.unique(maintain_order=True)), 3)
            warnings.append(
                f"{quoted(name)} has categories that were rare or absent in training, in "
                f"{counted(len(unseen), 'row')}: {examples}. They count as none of the known ones."
            )
    else:
        missing = int(np.isnan(values).sum())
        warnings += distance_warnings(quoted(name), values, Scaling.of(encoding), lambda row: rows.cell(row, name))
    if missing and not encoding["flag_missing"]:
        warnings.append(f"{quoted(name)} is missing in {counted(missing, 'row')}, and the model has no input for that.")
    return values
