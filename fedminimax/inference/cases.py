"""The rows that `evaluate` judges a model on, with what the data says of them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedminimax.data.images.files import files_below, is_image
from fedminimax.data.sources.image_folder import layout_of
from fedminimax.data.sources.npz import read_labelled
from fedminimax.data.splitting import TEST, VALIDATION
from fedminimax.data.tabular.labels import label_keys
from fedminimax.data.tabular.splits import NO_CLIENT, SPELLINGS, clients_in
from fedminimax.data.tabular.table import find_column
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.inference.rows import Inputs, fitted_arrays, input_kind, read_rows
from fedminimax.metrics.binary import Flags
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.text import quoted, shown, some

# The column that holds the labels of data that has no columns of its own.
LABEL = "label"


def column_of_run(model: SavedModel, setting: str) -> str:
    """The name of the column that this setting meant in training, or nothing."""
    typed, names = model.settings.get(setting), (model.encoding or {}).get("names")
    return find_column(typed, names, setting) if typed and names else ""


class Choice:
    """`--rows`: auto, all, or COLUMN=VALUE. `auto` takes the test rows where the data has the run's split column."""

    def __init__(self, typed: str, model: SavedModel) -> None:
        if typed not in ("auto", "all") and "=" not in typed:
            raise InputError(f"--rows takes auto, all or COLUMN=VALUE, as in site=north; got {typed!r}.")
        self._typed, self._split = typed, column_of_run(model, "split_column")
        # Which rows were chosen, in words. Empty for all of them.
        self.description = ""
        # The column and the values that they were chosen by.
        self._column, self._values = "", pl.Series(dtype=pl.String)

    def is_held_out(self, model: SavedModel) -> bool:
        """Whether the chosen rows of a run's own data are known to have had no part in its training."""
        if not self._column:
            return bool(self.description)
        if self._column == column_of_run(model, "split_column"):
            return all(SPELLINGS.get(value) in (TEST, VALIDATION) for value in self._values)
        if model.settings.get("folds") == "clients" and self._column == column_of_run(model, "client_column"):
            return self._values.to_list() == categories(pl.Series(_tested_clients(model), dtype=pl.String)).to_list()
        return False

    def __call__(self, cells: pl.DataFrame) -> Flags:
        if "=" in self._typed:
            name, _, value = self._typed.partition("=")
            column = cells.get_column(find_column(name.strip(), cells.columns, "--rows"))
            chosen = (categories(column) == categories(pl.Series([value]))[0]).fill_null(False).to_numpy()
            if not chosen.any():
                known = some(map(shown, column.drop_nulls().unique().sort()))
                raise InputError(f"--rows: no row has {quoted(value)} in {quoted(column.name)}. It holds: {known}.")
            self.description = f"those with {shown(self._typed, 80)}"
            self._column, self._values = column.name, categories(column.filter(chosen)).unique()
            return chosen
        if self._typed == "auto" and self._split in cells.columns:
            roles = (
                categories(cells.get_column(self._split)).replace_strict(SPELLINGS, default=-1).fill_null(-1).to_numpy()
            )
            for role, word in ((TEST, "test"), (VALIDATION, "validation")):
                if role in roles:
                    self.description = f"those that {quoted(self._split)} marks as {word}; --rows all takes every row"
                    self._column, self._values = self._split, pl.Series([word])
                    return roles == role
        return np.ones(len(cells), bool)


def _tested_clients(model: SavedModel) -> list[str]:
    report = model.path.with_name("report.json")
    return list(json.loads(report.read_bytes())["clients"]) if report.exists() else []


def read_cases(model: SavedModel, path: Path, reading: Mapping[str, Any], choice: Choice) -> Inputs:
    if (kind := input_kind(model)) == "can":
        raise InputError(
            "evaluate reads tables, images and arrays, not CAN logs. `fedminimax predict` scores their frames."
        )
    if kind != "table" and path.suffix.lower() == ".npz" and path.is_file():
        return _arrays(model, path, choice)
    if kind != "table" and path.is_dir():
        return _folder(model, path, reading, choice)
    return read_rows(model, path, reading, choice)


def _arrays(model: SavedModel, path: Path, choice: Choice) -> Inputs:
    x, y, others, is_test = read_labelled(path)
    choice.description = "its test rows" * is_test
    y = y.reshape(len(y), -1)
    if model.multilabel and y.shape[1] == len(model.multilabel):
        columns = dict(zip(model.multilabel, y.T, strict=True))
    elif y.shape[1] == 1 or (y.sum(axis=1) == 1).all():
        columns = {LABEL: y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)}
    else:
        raise InputError(f"{path.name} has {y.shape[1]} labels a row, unlike the run. Give labels like its own.")
    numbers = {name: cells.astype(int) if cells.dtype == bool else cells for name, cells in (others | columns).items()}
    cells = pl.DataFrame({name: cells.astype(str) for name, cells in numbers.items()})
    return Inputs(cells, fitted_arrays(model, path, x), []).only(choice(cells))


def _folder(model: SavedModel, folder: Path, reading: Mapping[str, Any], choice: Choice) -> Inputs:
    """Its test images, or all if it has none. A subfolder names the class."""
    layout = layout_of(folder, [file for file in files_below(folder) if is_image(file)])
    classes = layout.test or layout.train
    class_of = {file.relative_to(folder).as_posix(): name for name, files in classes.items() for file in files}
    if label_keys(pl.Series(list(classes))).to_list() == ["image"]:
        raise InputError(
            f"{folder} has no subfolder for each class. Arrange it so, or give a table that lists the images."
        )

    def labelled(cells: pl.DataFrame) -> pl.DataFrame:
        return cells.with_columns(pl.col("file").replace_strict(class_of, default=None).alias(LABEL))

    def choose(cells: pl.DataFrame) -> Flags:
        return labelled(cells)[LABEL].is_not_null().to_numpy() & choice(labelled(cells))

    rows = read_rows(model, folder, reading, choose)
    choice.description = choice.description or "those of its test folder" * bool(layout.test)
    return replace(rows, cells=labelled(rows.cells))


# A column of numbers with more values than this, such as an age, is cut at its quartiles.
MOST_NUMBERS = 30
MOST_SUBGROUPS = 200


def subgroups(column: pl.Series) -> dict[str, Flags]:
    """Each subgroup's rows by its name. Rows without a value are one too."""
    words = categories(column)
    numbers = words.cast(pl.Float64, strict=False)
    is_numeric = numbers.null_count() == words.null_count() and bool(numbers.is_finite().all())
    if is_numeric and numbers.drop_nulls().n_unique() > MOST_NUMBERS:
        found = _quarters(numbers.to_numpy()) | {NO_CLIENT: words.is_null().to_numpy()}
        return {name: rows for name, rows in found.items() if rows.any()}
    names = np.asarray(clients_in(column))
    different, firsts = np.unique(names, return_index=True)
    if len(different) > MOST_SUBGROUPS:
        raise InputError(
            f"--by {quoted(column.name)} has {len(different):,} different values, and the limit is {MOST_SUBGROUPS}. "
            "For a patient's number, use --group-column."
        )
    order = np.argsort(numbers.to_numpy()[firsts] if is_numeric else different == NO_CLIENT, kind="stable")
    return {str(name): names == name for name in different[order]}


def _quarters(values: np.ndarray) -> dict[str, Flags]:
    cuts = np.nanquantile(values, [0.25, 0.5, 0.75], method="lower")
    parts = ((values > low) & (values <= high) for low, high in pairwise([-np.inf, *cuts, np.inf]))
    return {f"{values[rows].min():.10g} to {values[rows].max():.10g}": rows for rows in parts if rows.any()}
