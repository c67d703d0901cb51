"""`evaluate`: a finished model on labelled rows, overall and by subgroup or period."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from torch import Tensor

from fedminimax.config.specs import Spec
from fedminimax.config.spellings import name_key
from fedminimax.data.dataset import Indices
from fedminimax.data.source import Flags, Inputs
from fedminimax.data.specs import ColumnSpec, Reading
from fedminimax.data.tabular.listed_images import PERSON
from fedminimax.data.tabular.missing import blanked, by_column
from fedminimax.data.tabular.purposes import columns_named
from fedminimax.data.tabular.splits import groups_in
from fedminimax.data.tabular.table import find_column
from fedminimax.errors import InputError, flag
from fedminimax.inference import explaining
from fedminimax.inference.evaluation_report import calibration_picture, evaluation_sections
from fedminimax.inference.identity import model_digest
from fedminimax.inference.own_metrics import OwnMetrics
from fedminimax.inference.predicting import outputs_of
from fedminimax.inference.rows import read_rows, rows_for
from fedminimax.inference.scores import has_own_scale, label_names, predicts_numbers
from fedminimax.inference.subgroups import Choice, column_of_run, periods, subgroups
from fedminimax.inference.truth import predictions_of, truth_in
from fedminimax.inference.unseen import rows_to_judge
from fedminimax.inference.writing import as_csv
from fedminimax.metrics.assessment import assess
from fedminimax.metrics.predictions import ALL, MACRO, Predictions
from fedminimax.runs.logging.rendering import for_terminal
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.utils.manifest import Manifest
from fedminimax.utils.outputs import check_apart
from fedminimax.utils.text import as_typed, counted, quoted, shown, some

# Of evaluation.json, and of the columns of evaluation.csv.
FORMAT = 1
# Stands in the place of a column for the subgroups that are periods.
PERIOD = "(period)"
# With fewer, the resamples say little about the spread.
FEWEST_GROUPS = 30
FILES = TABLE, WHOLE, PLOT = ("evaluation.csv", "evaluation.json", "calibration.png")
MOST_COLUMNS_SHOWN = 10

Evaluation = Mapping[str, Any]
# The rows of each subgroup, by its column and its name.
Parts = dict[tuple[str, str], Flags]


@dataclass(frozen=True, kw_only=True)
class Question(Spec):
    by: str
    rows: str
    specificity: float
    resamples: int
    against: SavedModel | None
    seed: int
    # Where and how this data has its labels, groups and times, if not as the training data did.
    columns: ColumnSpec
    # The given ones of NEW_ROW_SETTINGS.
    flags: Mapping[str, Any]


def evaluate(model: SavedModel, path: Path, question: Question) -> dict[str, Any]:
    """Return the content of evaluation.json."""
    choice, typed = Choice(question.rows, model), question.columns
    reading = rows_for(model, path, question.flags).reading
    rows, outputs = _scored(model, path, question.flags, choice)
    warnings = [*rows.warnings, *filter(None, [model.warning])]
    cleaned = replace(rows, cells=_without_missing(rows.cells, model, reading))
    missing = [*model.settings.get("missing", ()), *reading.missing]
    unlabelled = f"no row of {path.name} has a label. Name the column of the labels with --label."
    truth = truth_in(cleaned, model, typed.label, typed.positive, missing)
    if np.isnan(list(truth.values())).all():
        raise InputError(unlabelled)
    predictions = predictions_of(model, outputs, truth, question.specificity)

    scored, rival, other = [(model, rows)], None, question.against
    if other:
        other_rows, other_outputs = _scored(other, path, question.flags, choice)
        _check_comparable(model, other)
        if len(other_outputs) != len(outputs):
            raise InputError(f"the two runs find different rows in {path.name}. Say how it is written, with --header.")
        rival = predictions_of(other, other_outputs, truth, question.specificity)
        warnings += [*other_rows.warnings, *filter(None, [other.warning]), *_other_label(model, other)]
        scored.append((other, other_rows))

    read = partial(_read, path, question.flags, choice)
    group_column = _column(rows.cells, model, "group_column", typed.group_column)
    is_judged, doubts = rows_to_judge(scored, path, read, group_column, question.rows == "auto")
    warnings += doubts
    cells, inputs = cleaned.cells, rows.values
    if not is_judged.all():
        cells, inputs = cells.filter(is_judged), inputs[np.flatnonzero(is_judged)]
        predictions, rival = predictions.of(is_judged), rival and rival.of(is_judged)
        choice.description = "those that are not known to have been trained on"
    if not predictions.labelled.any():
        raise InputError(unlabelled)

    group_column, groups = _groups(cells, group_column, warnings)
    parts = _subgroups(cells, question.by) | _periods(rows, is_judged, model, typed, warnings)
    warnings += rows.table.warnings() if rows.table else []
    records = _records(predictions, rival, parts, groups, question)
    warnings += _caveats(records, predictions, "groups" if group_column else "rows")
    run = partial(outputs_of, model.network)
    return {
        "format": FORMAT,
        "model": str(model.path),
        "client": model.client,
        "against": other and str(other.path),
        "model_digest": model_digest(model.path),
        "data": str(path),
        "rows": choice.description or "all",
        "group_column": group_column or None,
        "specificity": question.specificity,
        "resamples": question.resamples,
        "seed": question.seed,
        "main_figure": predictions.compared[0],
        "own_metrics": list(predictions.names) if isinstance(predictions, OwnMetrics) else [],
        "figures": records,
        "calibration": predictions.calibration(),
        "importance": explaining.importances(model, run, inputs, predictions, question.seed),
        "warnings": list(dict.fromkeys(warnings)),
    }


def _scored(model: SavedModel, path: Path, flags: Mapping[str, Any], choice: Choice) -> tuple[Inputs, Tensor]:
    if model.sampler:
        raise InputError(f"{model.path.parent} trained a GAN, which predicts nothing. Use `fedminimax score`.")
    rows = _read(path, flags, choice, model)
    choice.description = choice.description or rows.part
    outputs = outputs_of(model.network, rows.values)
    if lost := int((~outputs.isfinite().all(1)).sum()):
        raise InputError(
            f"{model.path}'s output is not finite for {counted(lost, 'row')}. Look for extreme values in them."
        )
    return rows, outputs


def _subgroups(cells: pl.DataFrame, by: str) -> Parts:
    parts = {(ALL, ALL): np.ones(len(cells), bool)}
    for column in columns_named(by, cells.columns, "--by"):
        parts |= {(column, name): members for name, members in subgroups(cells.get_column(column)).items()}
    return parts


def _periods(rows: Inputs, is_judged: Flags, model: SavedModel, typed: ColumnSpec, warnings: list[str]) -> Parts:
    """Return the periods of --time-column. The run's own column may be absent or unreadable, since nobody asked."""
    column = _column(rows.cells, model, "time_column", typed.time_column)
    if typed.time_column and not rows.table:
        raise InputError("--time-column names a column of a table, and this data is none. Use --by.")
    if not rows.table or column not in rows.cells.columns:
        return {}
    is_as_trained = typed.time_format == "auto" and column == column_of_run(model, "time_column")
    spec = replace(typed, time_format=model.settings.get("time_format", "auto")) if is_as_trained else typed
    try:
        times = rows.table.times(column, is_judged, spec)
    except InputError as error:
        if typed.time_column:
            raise
        warnings.append(f"there are no figures by period, because {error}")
        return {}
    return {(PERIOD, name): members for name, members in periods(times).items()}


def _records(
    predictions: Predictions, rival: Predictions | None, parts: Parts, groups: Indices, question: Question
) -> list[dict[str, Any]]:
    """Return the figures of each part and label, with None for one that is undefined."""
    records = []
    for (column, name), members in parts.items():
        rows = members & predictions.labelled
        if not rows.any():
            continue
        found = assess(predictions.of(rows), rival and rival.of(rows), groups[rows], question.resamples, question.seed)
        for record in found:
            figures = {key: None if _is_nan(value) else value for key, value in record.items()}
            records.append({"by": column, "subgroup": name, **figures})
    return records


def _caveats(records: Sequence[Mapping[str, Any]], predictions: Predictions, unit: str) -> Iterator[str]:
    few = [record for record in records if record["groups"] < FEWEST_GROUPS]
    if few:
        yield f"intervals from fewer than {FEWEST_GROUPS} {unit} are rough: {_subgroups_of(few)}."
    unranked = [record for record in records if record["label"] != MACRO and record.get("auc", 0) is None]
    if unranked and len(predictions.labels) > 1:
        yield f"the macro AUC leaves out the labels whose AUC is undefined, in: {_subgroups_of(unranked)}."
    unlabelled = int((~predictions.labelled).sum())
    if unlabelled:
        yield f"left out {counted(unlabelled, 'row')} without a label."


def _subgroups_of(records: Sequence[Mapping[str, Any]]) -> str:
    return some(dict.fromkeys(shown(record["subgroup"]) for record in records))


def _without_missing(cells: pl.DataFrame, model: SavedModel, reading: Reading) -> pl.DataFrame:
    """--missing may name the label's column, or a subgroup's."""
    remembered = (model.encoding or {}).get("reading", {}).get("missing_in", {})
    missing_in = by_column(replace(reading, missing_in=remembered), cells.columns).missing_in
    return pl.DataFrame([blanked(column, missing_in.get(column.name, ())) for column in cells])


def _read(path: Path, flags: Mapping[str, Any], choice: Choice, model: SavedModel) -> Inputs:
    return read_rows(replace(rows_for(model, path, flags), choose=choice, labelled=True), flags)


def _other_label(model: SavedModel, other: SavedModel) -> list[str]:
    """Two findings that are both written as 1 and 0 look alike in all but their columns' names."""
    own, theirs = ((each.encoding or {}).get("label") for each in (model, other))
    if model.multilabel or not (own and theirs) or name_key(own) == name_key(theirs):
        return []
    return [f"--against {other.path.parent.name} learnt {quoted(theirs)}, and is judged on the run's {quoted(own)}."]


def _check_comparable(model: SavedModel, other: SavedModel) -> None:
    own, theirs = label_names(model), label_names(other)
    if predicts_numbers(model) or predicts_numbers(other):
        if _what_of(model) != _what_of(other):
            raise InputError(
                f"--against {other.path.parent} predicts {_what_of(other)}, and the run predicts {_what_of(model)}. "
                "Give a run of the same task and label."
            )
    elif not set(own) <= set(theirs):
        raise InputError(
            f"--against {other.path.parent} scores {some(map(quoted, theirs))}, and the run scores "
            f"{some(map(quoted, own))}. Give a run with the same positive labels."
        )


def _what_of(model: SavedModel) -> str:
    if has_own_scale(model):
        return f"a number under the task {model.settings['task'].rpartition(':')[2]}"
    return counted(model.outcomes, "number") if model.targets else "classes"


def _column(cells: pl.DataFrame, model: SavedModel, setting: str, typed: str) -> str:
    """Return the column that was typed for this setting, or else the run's."""
    return find_column(typed, cells.columns, flag(setting)) if typed else column_of_run(model, setting)


def _groups(cells: pl.DataFrame, name: str, warnings: list[str]) -> tuple[str, Indices]:
    if name in cells.columns:
        return name, groups_in(cells.get_column(name))
    if name:
        warnings.append(
            f"the data has no column {quoted(name)}, so each row counts as independent. See --group-column."
        )
    for column in cells:
        if PERSON.fullmatch(name_key(column.name)) and len(np.unique(groups_in(column))) < len(column):
            warnings.append(
                f"{quoted(column.name)} repeats, but each row counts as independent, so the intervals may be too "
                f"narrow. Give --group-column {as_typed(column.name)}."
            )
    return "", np.arange(len(cells))


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def checked_folder(folder: Path, data: Sequence[object]) -> Manifest:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, and evaluate writes {', '.join(FILES)} into a folder. Name one.")
    for name in FILES:
        check_apart(folder / name, data)
    outputs = Manifest(folder, "evaluate")
    outputs.check(*FILES)
    return outputs


def describe(evaluation: Evaluation) -> str:
    return for_terminal(evaluation_sections(evaluation, MOST_COLUMNS_SHOWN))


def write(evaluation: Evaluation, outputs: Manifest) -> list[str]:
    """Write the files in the place of an earlier evaluation's, and return their names."""
    figures = io.BytesIO()
    as_csv(pl.DataFrame(evaluation["figures"], infer_schema_length=None), figures)
    contents = {TABLE: figures.getvalue(), WHOLE: json.dumps(evaluation, indent=2).encode() + b"\n"}
    if evaluation["calibration"]:
        contents[PLOT] = calibration_picture(evaluation["calibration"])
    try:
        for name, content in contents.items():
            outputs.write(name, content)
        outputs.remove([name for name in FILES if name not in contents])
    except OSError as error:
        raise InputError(f"cannot write to {outputs.folder}: {error.strerror}. Choose another --out.") from None
    return list(contents)
