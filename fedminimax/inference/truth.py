"""The true labels of some rows, and a model's predictions beside them."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from torch import Tensor

from fedminimax.config.spellings import name_key
from fedminimax.data.labels import UNKNOWN, split_synonyms
from fedminimax.data.source import LABEL, Inputs
from fedminimax.data.tabular.labels import check_lists, label_keys, marks_in, named_classes
from fedminimax.data.tabular.purposes import columns_named
from fedminimax.errors import InputError
from fedminimax.inference.own_metrics import own_metrics
from fedminimax.inference.scores import (
    calls_one_class,
    has_own_scale,
    label_column,
    label_names,
    positive_labels,
    predicts_numbers,
    scores_of,
)
from fedminimax.metrics.binary import Decision, Scores
from fedminimax.metrics.predictions import Classes, Numbers, Predictions, TwoSided
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.text import quoted, shown, some

# These train on cross-entropy, so their networks give probabilities without being calibrated.
WITH_PROBABILITIES = ("classify", "robust", "fair", "constrained")


def truth_in(
    rows: Inputs, model: SavedModel, label: str, positive: Sequence[str | int], missing: Sequence[str]
) -> dict[str, Scores]:
    """Return the truth of each of the model's labels: a number, or 1 and 0 for two sides, and NaN where it is unknown.

    `label` and `positive` say where and how this data writes the labels, if not as the training data did.
    """
    columns = _label_columns(rows.cells, model, label)
    if predicts_numbers(model):
        if positive:
            raise InputError(f"--positive names a class, and {model.path.parent} predicts numbers. Leave it out.")
        return dict(zip(label_names(model), (_numbers(rows, column) for column in columns), strict=True))
    if model.multilabel:
        marks = [_finding(column, positive or model.settings.get("positive", ()), missing) for column in columns]
    elif calls_one_class(model):
        marks = [_side(columns[0], model, [name], (), missing) for name in model.classes]
    else:
        marks = [_side(columns[0], model, positive_labels(model), positive, missing)]
    return {name: np.where(own == UNKNOWN, np.nan, own) for name, own in zip(label_names(model), marks, strict=True)}


def predictions_of(model: SavedModel, outputs: Tensor, truth: Mapping[str, Scores], specificity: float) -> Predictions:
    """Return the model's scores beside the truth, which may be that of another model's labels."""
    scores = scores_of(model, outputs).numpy()
    if has_own_scale(model):
        return own_metrics(model, *next(iter(truth.items())), scores)
    if model.targets:
        return Numbers(list(truth), scores, np.stack(list(truth.values()), 1))
    labels = label_names(model)
    # A label that only this model has gets no positive rows, and so no figures.
    sides = np.stack([truth.get(name, np.zeros(len(scores))) for name in labels], 1)
    return (Classes if calls_one_class(model) else TwoSided)(labels, scores, sides, decisions_of(model), specificity)


def decisions_of(model: SavedModel) -> list[Decision | None]:
    """Return the calibration and the threshold of each of a classifier's labels, where it has them."""
    usual = Decision() if model.settings.get("base_task", model.settings["task"]) in WITH_PROBABILITIES else None
    if calls_one_class(model):
        return [usual] * len(label_names(model))
    saved = model.multilabel.values() if model.multilabel else [model.decision]
    return [Decision(each.slope, each.intercept, each.threshold) if each else usual for each in saved]


def columns_of_labels(model: SavedModel) -> list[str]:
    """Return the names of the labels if each has a column of its own, and nothing if there is only one column."""
    return label_names(model) if model.multilabel or (model.targets and model.outcomes > 1) else []


def _label_columns(cells: pl.DataFrame, model: SavedModel, typed: str) -> list[pl.Series]:
    several = columns_of_labels(model)
    wanted = several or [label_column(model)]
    if typed:
        names = columns_named(typed, cells.columns, "--label")
        if len(names) != len(wanted):
            raise InputError(f"--label needs a column for each of these, in order: {some(map(shown, wanted))}.")
        if several:
            # A column that has the name of a label is that label's, wherever it stands in the list.
            own = {label: name for label in wanted for name in names if name_key(name) == name_key(label)}
            own |= {label: label for label in wanted if label in names}
            others = (name for name in names if name not in own.values())
            names = [own.get(label) or next(others) for label in wanted]
        return [cells.get_column(name) for name in names]
    by_key = {name_key(name): name for name in cells.columns}
    if not several and name_key(wanted[0]) not in by_key and LABEL in cells.columns:
        wanted = [LABEL]
    if absent := [name for name in wanted if name_key(name) not in by_key]:
        raise InputError(
            f"the data has no column {quoted(absent[0])}, of true labels. Name it with --label. "
            f"It has: {some(map(shown, cells.columns), 20)}."
        )
    return [cells.get_column(name if name in cells.columns else by_key[name_key(name)]) for name in wanted]


def _numbers(rows: Inputs, column: pl.Series) -> Scores:
    if rows.table:
        return rows.table.numbers(column.name)
    numbers = column.cast(pl.Float64, strict=False)
    stray = column.filter(numbers.is_null() | numbers.is_infinite()).drop_nulls()
    if len(stray):
        raise InputError(f"{quoted(column.name)} holds {quoted(str(stray[0]))}, which is no number. Correct it.")
    return numbers.to_numpy()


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
        other_fix = ", or name the positive ones with --positive" if not calls_one_class(model) else ""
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
