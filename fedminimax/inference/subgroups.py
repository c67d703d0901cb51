"""Which rows of labelled data a model is judged on, and the subgroups and periods into which they fall."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import torch

from fedminimax.config.spellings import name_key
from fedminimax.data import Samples
from fedminimax.data.splitting import TEST, VALIDATION
from fedminimax.data.tabular.splits import NO_CLIENT, SPELLINGS, clients_in
from fedminimax.data.tabular.table import find_column
from fedminimax.data.tabular.times import Times
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Flags
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.tasks.periods import periods_of
from fedminimax.utils.text import quoted, shown, some


def column_of_run(model: SavedModel, setting: str) -> str:
    """Return the name of the column that this setting meant in training, or nothing."""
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

    def __call__(self, cells: pl.DataFrame) -> Flags:
        if "=" in self._typed:
            name, _, value = self._typed.partition("=")
            column = cells.get_column(find_column(name.strip(), cells.columns, "--rows"))
            chosen = (categories(column) == categories(pl.Series([value]))[0]).fill_null(False).to_numpy()
            if not chosen.any():
                known = some(map(shown, column.drop_nulls().unique().sort()))
                raise InputError(f"--rows: no row has {quoted(value)} in {quoted(column.name)}. It holds: {known}.")
            self.description = f"those with {shown(self._typed, 80)}"
            return chosen
        if self._typed == "auto" and self._split in cells.columns:
            roles = (
                categories(cells.get_column(self._split)).replace_strict(SPELLINGS, default=-1).fill_null(-1).to_numpy()
            )
            for role, word in ((TEST, "test"), (VALIDATION, "validation")):
                if role in roles:
                    self.description = f"those that {quoted(self._split)} marks as {word}; --rows all takes every row"
                    return roles == role
        return np.ones(len(cells), bool)


# A column of numbers with more values than this, such as an age, is cut at its quartiles.
MOST_NUMBERS = 30
MOST_SUBGROUPS = 200
WITH_CUTS = re.compile(r"(.+?)((?::-?\d+(?:\.\d+)?)+)")


def subgroups(column: pl.Series) -> dict[str, Flags]:
    """Return each subgroup's rows by its name. Rows without a value are one too."""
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
            "For a patient's number, use --group-column, and for dates --time-column."
        )
    order = np.argsort(numbers.to_numpy()[firsts] if is_numeric else different == NO_CLIENT, kind="stable")
    return {str(name): names == name for name in different[order]}


def slicings_named(typed: str, names: Sequence[str], may_be_new: bool = False) -> list[tuple[str, list[float]]]:
    """Return the columns of --by, each with the cuts that follow it, as in age:40:60.

    With `may_be_new`, a column need not be among the `names`.
    """
    is_one = any(name_key(name) == name_key(typed) for name in names)
    found: dict[str, list[float]] = {}
    for word in [typed] if is_one else filter(None, map(str.strip, typed.split(","))):
        match = None if is_one or word in names else WITH_CUTS.fullmatch(word)
        word, cuts = (match[1], sorted({float(cut) for cut in match[2].split(":")[1:]})) if match else (word, [])
        try:
            word = find_column(word, names, "--by")
        except InputError:
            if not may_be_new:
                raise
        if word in found or len(cuts) >= MOST_SUBGROUPS:
            raise InputError(
                f"--by names {quoted(word)} twice, or with over {MOST_SUBGROUPS} ranges. Name it once, with fewer."
            )
        found[word] = cuts
    return list(found.items())


def range_names(cuts: Sequence[float]) -> list[str]:
    """Return the names of the ranges between the cuts, of which each begins at its cut."""
    marks = [f"{cut:.10g}" for cut in cuts]
    return [f"under {marks[0]}", *(f"{low} to under {high}" for low, high in pairwise(marks)), f"{marks[-1]} or more"]


def ranges_of(values: np.ndarray, cuts: Sequence[float]) -> np.ndarray:
    return np.where(np.isnan(values), NO_CLIENT, np.array(range_names(cuts))[np.searchsorted(cuts, values, "right")])


def _quarters(values: np.ndarray) -> dict[str, Flags]:
    cuts = np.nanquantile(values, [0.25, 0.5, 0.75], method="lower")
    parts = ((values > low) & (values <= high) for low, high in pairwise([-np.inf, *cuts, np.inf]))
    return {f"{values[rows].min():.10g} to {values[rows].max():.10g}": rows for rows in parts if rows.any()}


def periods(times: Times) -> dict[str, Flags]:
    """Return each period's rows by its name, cut as in a run's report."""
    values = torch.from_numpy(times.values)
    found = {}
    for name, rows in periods_of(Samples(values, values, fields={times.field: values})).items():
        found[name] = np.zeros(len(values), bool)
        found[name][rows] = True
    return found
