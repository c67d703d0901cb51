"""What labelled data says of its rows: which to judge a model on, their subgroups, and their true labels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedminimax.config.spellings import name_key
from fedminimax.data.labels import UNKNOWN, split_synonyms
from fedminimax.data.source import LABEL
from fedminimax.data.splitting import TEST, VALIDATION
from fedminimax.data.tabular.labels import check_lists, label_keys, marks_in, named_classes
from fedminimax.data.tabular.purposes import columns_named
from fedminimax.data.tabular.splits import NO_CLIENT, SPELLINGS, clients_in
from fedminimax.data.tabular.table import find_column
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.metrics.assessment import Label
from fedminimax.metrics.binary import Decision, Flags
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.tasks.scoring import class_indices, logit
from fedminimax.utils.text import quoted, shown, some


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


def positive_labels(model: SavedModel) -> list[str]:
    """Of a model with one label and two sides."""
    if model.decision:
        return [str(label) for label in model.decision.positive]
    named = model.settings.get("positive")
    return [model.classes[index] for index in class_indices(named, model.classes)] if named else [model.classes[-1]]


def scores_of(model: SavedModel, outputs: Tensor) -> dict[str, np.ndarray]:
    """Log-odds by the name of their label. Of more than two classes, each stands against the rest."""
    if model.multilabel:
        return dict(zip(model.multilabel, outputs.T.numpy(), strict=True))
    if model.outcomes == 2:
        return {",".join(sorted(positive_labels(model))): logit(outputs).numpy()}
    outputs, itself = outputs[:, : model.outcomes], torch.eye(model.outcomes, dtype=torch.bool)
    return {
        name: (outputs[:, index] - outputs[:, ~itself[index]].logsumexp(1)).numpy()
        for index, name in enumerate(model.classes)
    }


def labels_in(
    cells: pl.DataFrame,
    model: SavedModel,
    outputs: Tensor,
    label: str,
    positive: Sequence[str | int],
    missing: Sequence[str],
) -> dict[str, Label]:
    """`label` and `positive` say where and how this data writes the labels, if not as the training data did."""
    scores, columns = scores_of(model, outputs), _label_columns(cells, model, label)
    if model.multilabel:
        marks = [_finding(column, positive or model.settings.get("positive", ()), missing) for column in columns]
        decisions = list(model.multilabel.values())
    elif model.outcomes == 2:
        marks, decisions = [_side(columns[0], model, positive_labels(model), positive, missing)], [model.decision]
    else:
        marks = [_side(columns[0], model, [name], (), missing) for name in model.classes]
        decisions = [None] * len(marks)
    # A network trained on cross-entropy gives probabilities by itself.
    usual = (
        Decision()
        if model.settings.get("base_task", model.settings["task"]) in ("classify", "robust", "fair", "constrained")
        else None
    )
    return {
        name: Label(
            own, mark == 1, mark != UNKNOWN, Decision(each.slope, each.intercept, each.threshold) if each else usual
        )
        for (name, own), mark, each in zip(scores.items(), marks, decisions, strict=True)
    }


def _label_columns(cells: pl.DataFrame, model: SavedModel, typed: str) -> list[pl.Series]:
    wanted = list(model.multilabel or [(model.encoding or {}).get("label", LABEL)])
    if typed:
        names = columns_named(typed, cells.columns, "--label")
        if len(names) != len(wanted):
            raise InputError(f"--label needs a column for each of these, in order: {some(map(shown, wanted))}.")
        if model.multilabel:
            # A column that has the name of a label is that label's, wherever it stands in the list.
            own = {label: name for label in wanted for name in names if name_key(name) == name_key(label)}
            own |= {label: label for label in wanted if label in names}
            others = (name for name in names if name not in own.values())
            names = [own.get(label) or next(others) for label in wanted]
        return [cells.get_column(name) for name in names]
    by_key = {name_key(name): name for name in cells.columns}
    if not model.multilabel and name_key(wanted[0]) not in by_key and LABEL in cells.columns:
        wanted = [LABEL]
    if absent := [name for name in wanted if name_key(name) not in by_key]:
        raise InputError(
            f"the data has no column {quoted(absent[0])}, of true labels. Name it with --label. "
            f"It has: {some(map(shown, cells.columns), 20)}."
        )
    return [cells.get_column(name if name in cells.columns else by_key[name_key(name)]) for name in wanted]


def _finding(column: pl.Series, positive: Sequence[str | int], missing: Sequence[str]) -> np.ndarray:
    marks, stray = marks_in(column, positive, missing)
    if stray.any():
        raise InputError(
            f"{quoted(column.name)} holds {quoted(column[int(stray.argmax())])}, not 1, 0, −1 or blank. Correct "
            "it, or name the positive values with --positive."
        )
    return marks


def _side(
    column: pl.Series, model: SavedModel, trained: Sequence[str], given: Sequence[str | int], missing: Sequence[str]
) -> np.ndarray:
    keys, classes = label_keys(column, missing), label_keys(pl.Series(model.classes)).to_list()
    values = keys.drop_nulls().unique().sort().to_list()
    if set(classes) == {"0", "1"} and "0" in values and "-1" not in map(str, given):
        values = [value for value in values if value != "-1"]  # Beside 0 and 1, it means unknown.
    if not values:
        raise InputError(f"{quoted(column.name)} is empty in these rows. Name the column of the labels with --label.")
    if not given and (unknown := [value for value in values if value not in classes]):
        other_fix = ", or name the positive ones with --positive" if model.outcomes == 2 else ""
        raise InputError(
            f"{quoted(column.name)} has the label {some(map(quoted, unknown), 3)}, and the run knows only "
            f"{some(map(quoted, model.classes))}. Write them alike{other_fix}."
        )
    check_lists(column.name, values, given)
    chosen = named_classes(values, given or trained)
    if given and not chosen:
        raise InputError(f"--positive names no value of {quoted(column.name)}. It holds: {some(map(shown, values))}.")
    # Labels that the run was trained to tell apart may stay apart.
    if not set(values) <= set(classes) and (fault := split_synonyms(values, chosen)):
        raise InputError(f"in the column {quoted(column.name)}, {fault}")
    marks = {value: int(index in chosen) for index, value in enumerate(values)}
    return keys.replace_strict(marks, default=UNKNOWN, return_dtype=pl.Int64).fill_null(UNKNOWN).to_numpy()
