"""A table's rows as the inputs of a trained model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax.config.settings import NEW_ROW_SETTINGS, READING_SETTINGS
from fedminimax.config.spellings import name_key
from fedminimax.data.source import Flags, Inputs, NewRows
from fedminimax.data.specs import ColumnSpec, Reading
from fedminimax.data.tabular import frames, listed_images
from fedminimax.data.tabular.centuries import reading_for
from fedminimax.data.tabular.checks.distance import distance_warnings
from fedminimax.data.tabular.checks.spellings import counts_of, unlike_the_model
from fedminimax.data.tabular.encoding import Encoding, Scaling, encode
from fedminimax.data.tabular.features import values_under
from fedminimax.data.tabular.files import read_tables
from fedminimax.data.tabular.harmonising import (
    lacking_in,
    recoded,
    recodings_in,
    unused_recodings,
    with_blank,
    without_columns,
)
from fedminimax.data.tabular.joined import Rows, check_columns, matched
from fedminimax.data.tabular.missing import by_column
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.table import Table, doubting_code_pages, find_column
from fedminimax.data.tabular.times import Times, times_in
from fedminimax.errors import InputError
from fedminimax.utils.text import counted, quoted, some


class ChosenRows:
    """Some of a table's rows. How its numbers and dates are written is settled by all of them."""

    def __init__(self, rows: Rows, chosen: Flags) -> None:
        self.rows, self.chosen = rows, chosen
        self._first_warnings = set(rows.warnings())

    def warnings(self) -> list[str]:
        """Return those that reading the further columns has added."""
        return [warning for warning in self.rows.warnings() if warning not in self._first_warnings]

    def numbers(self, column: str, words_are_missing: bool = False) -> Floats:
        """Return a column of numbers, with NaN where one is missing."""
        parsed = self._having(column).parse(column, "number")
        stray = parsed.stray & self.chosen
        if stray.any() and not words_are_missing:
            raise InputError(f"{self.rows.cell(int(stray.argmax()), column)} is no number. See --label or --missing.")
        return parsed.values[self.chosen]

    def times(self, column: str, wanted: Flags, spec: ColumnSpec) -> Times:
        """Return the times of those of the chosen rows that are `wanted`."""
        is_read = self.chosen.copy()
        is_read[self.chosen] = wanted
        times = times_in(self._having(column), column, is_read, spec)
        return Times(times.field, times.values[is_read])

    def _having(self, column: str) -> Rows:
        for table in self.rows.tables:
            check_columns(table, [column], "the other files have")
        return self.rows


def encoded_rows(new: NewRows, encoding: Encoding) -> Inputs:
    """Columns that the training file had are named as they were there, so the label is under `encoding["label"]`."""
    columns = encoding["columns"]
    (rows, as_written), warnings = _rows_like(new, encoding, [column["name"] for column in columns]), list[str]()
    inputs = encode(columns, (_values(rows, column, warnings) for column in columns), len(rows))
    warnings = rows.warnings() + warnings
    if len(warnings) > 20:
        warnings[20:] = [f"{len(warnings) - 20:,} more warnings of these kinds are not shown."]
    cells, chosen = new.select(_cells_of(rows if new.labelled else as_written, new.path))
    if not chosen.all():
        cells, inputs = cells.filter(chosen), inputs[np.flatnonzero(chosen)]
    return Inputs(cells, inputs, warnings, READING_SETTINGS, table=ChosenRows(rows, chosen))


def listed_rows(new: NewRows) -> Inputs:
    """The images that the chosen rows list."""
    if new.image_column:
        rows = Rows(_tables(new, new.reading), new.reading)
        column = find_column(new.image_column, list(rows.tables[0].columns), "--image-column")
    elif new.encoding:
        column = new.encoding["image"]
        rows, _ = _rows_like(new, new.encoding, [column])
    else:
        raise InputError(
            f"the run trained on images or arrays, and {new.path.name} is neither. Give a folder or an .npz, or "
            "--image-column for a table that lists images."
        )
    spec, warnings = new.images, rows.warnings()
    # Another site may number its files as the training site did, so the table's own folder comes first.
    if not spec.image_root and (root := new.run_image_root):
        if new.path.resolve() == Path(new.run_dataset).resolve():
            spec = replace(spec, image_root=root)
        elif listed_images.has_images_in(root, rows, column) and not listed_images.has_images_in("", rows, column):
            spec = replace(spec, image_root=root)
            warnings.append(f"the images are read from {root}, as in training. --image-root names another folder.")
    cells, chosen = new.select(_cells_of(rows, new.path))
    images, notes = listed_images.read_listed(rows, column, chosen, spec, new.image_shape)
    return Inputs(cells.filter(chosen), images, warnings + notes, NEW_ROW_SETTINGS, table=ChosenRows(rows, chosen))


def _tables(new: NewRows, reading: Reading) -> list[Table]:
    return read_tables(new.path, reading) if new.objects is None else frames.tables_of(new.objects)


def _rows_like(new: NewRows, encoding: Encoding, needed: list[str]) -> tuple[Rows, Rows]:
    """Read as the training file was, with its columns named as they were there. The second rows are not recoded."""
    names, remembered, flags = encoding["names"], encoding["reading"], new.reading
    reading = replace(
        reading_for(encoding, flags),
        missing=[*remembered["missing"], *flags.missing],
        missing_in=remembered.get("missing_in", {}),
        known_names={name_key(name) for name in names},
        known_values={value for column in encoding["columns"] for value in column.get("values", ())},
        remembered=remembered,
    )
    layouts = [names, [name for name in names if name != encoding["label"]], needed]
    as_written, tables = [], []
    for table in _tables(new, reading):
        table = without_columns(new.hidden, table)
        # Names such as "column 3" are those that predictions for a file without a header are written under.
        named = encoding["header"] or (table.has_header and set(needed) <= set(table.columns))
        table = matched(table, names, named, layouts)
        lacking = lacking_in(table, needed, names) if new.may_lack else ()
        as_written.append(table)
        tables.append(with_blank(table, [*lacking, *(name for name in remembered.get("lacks", ()) if name in needed)]))
        with doubting_code_pages([table]):
            check_columns(tables[-1], needed, "the model needs")
    given = by_column(replace(reading, missing=flags.missing), names, tables)
    reading = replace(given, missing=[*remembered["missing"], *given.missing])
    typed = recodings_in(flags.recode, list(dict.fromkeys(name for table in tables for name in table.columns)))
    rows = Rows([recoded(table, remembered.get("recode", {}) | typed) for table in tables], reading)
    rows.notes += unused_recodings(tables, typed)
    return rows, Rows(as_written, reading)


def _cells_of(rows: Rows, path: Path) -> dict[str, pl.Series]:
    cells = {name: rows.text(name) for name in dict.fromkeys(name for table in rows.tables for name in table.columns)}
    if path.is_dir() and "file" not in cells:
        cells = {"file": pl.Series([table.path.name for table in rows.tables]).gather(rows.files), **cells}
    return cells


def _values(rows: Rows, encoding: Encoding, warnings: list[str]) -> Floats | pl.Series:
    name, values = encoding["name"], values_under(encoding, rows, np.ones(len(rows), bool))
    if isinstance(values, pl.Series):
        missing, unseen = values.null_count(), values.filter(~values.is_in(encoding["values"]))
        if len(unseen):
            warnings += unlike_the_model(name, counts_of(values), encoding["values"])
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
