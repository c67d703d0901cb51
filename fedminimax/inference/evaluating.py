"""`evaluate`: a finished model on labelled rows, overall and by subgroup or period."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from fedminimax.config.spellings import name_key
from fedminimax.data.dataset import Indices
from fedminimax.data.source import Flags
from fedminimax.data.tabular.listed_images import PERSON
from fedminimax.data.tabular.splits import NO_CLIENT, groups_in
from fedminimax.errors import InputError
from fedminimax.inference import explaining
from fedminimax.inference.drift import drift_of, profile_of
from fedminimax.inference.evaluation_report import calibration_picture, evaluation_sections, false_alerts_beyond
from fedminimax.inference.identity import model_digest
from fedminimax.inference.labelled import LabelledRows, Question
from fedminimax.inference.own_metrics import OwnMetrics
from fedminimax.inference.predicting import outputs_of
from fedminimax.inference.subgroups import (
    column_of_run,
    periods,
    range_names,
    ranges_of,
    slicings_named,
    subgroups,
)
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


def evaluate(model: SavedModel, path: Path, question: Question) -> dict[str, Any]:
    """Return the content of evaluation.json."""
    return evaluation_of(LabelledRows(model, path, question))


def evaluation_of(rows: LabelledRows, slices: Parts | None = None) -> dict[str, Any]:
    """`slices` take the place of the question's subgroups and periods, for rows of which none is left out."""
    model, question, predictions, rival = rows.model, rows.question, rows.predictions, rows.rival
    is_judged, doubts = rows.to_judge(leaves_out=question.rows == "auto")
    warnings, chosen = [*rows.warnings, *doubts], rows.choice.description or "all"
    cells, inputs = rows.cells, rows.inputs.values
    if not is_judged.all():
        cells, inputs = cells.filter(is_judged), inputs[np.flatnonzero(is_judged)]
        predictions, rival = predictions.of(is_judged), rival and rival.of(is_judged)
        chosen = "those that are not known to have been trained on"
    if not predictions.labelled.any():
        raise rows.unlabelled()

    group_column, groups = _groups(cells, rows.column("group_column"), warnings)
    if slices is None:
        slices = _subgroups(rows, is_judged) | _periods(rows, is_judged, warnings)
    warnings += rows.inputs.table.warnings() if rows.inputs.table else []
    records = _records(predictions, rival, {(ALL, ALL): np.ones(len(cells), bool)} | slices, groups, question)
    warnings += [*_caveats(records, predictions, "groups" if group_column else "rows"), *rows.reversals()]
    warnings += false_alerts_beyond(model.settings.get("max_fpr", 0), records)
    run = partial(outputs_of, model.network)
    evaluation = {
        "format": FORMAT,
        "model": str(model.path),
        "client": model.client,
        "own_threshold": model.has_own_threshold,
        "against": question.against and str(question.against.path),
        "model_digest": model_digest(model.path),
        "data": str(rows.path),
        "rows": chosen,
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
    if profile := profile_of(model):
        evaluation["drift"] = drift_of(model, profile, profile.of_inputs(inputs[np.flatnonzero(predictions.labelled)]))
    return evaluation


def _subgroups(rows: LabelledRows, is_judged: Flags) -> Parts:
    parts: Parts = {}
    for column, cuts in slicings_named(rows.question.by, rows.cells.columns):
        if cuts:
            names = ranges_of(rows.numbers(column), cuts)[is_judged]
            found = {name: names == name for name in (*range_names(cuts), NO_CLIENT)}
        else:
            found = subgroups(rows.cells.get_column(column).filter(is_judged))
        parts |= {(column, name): members for name, members in found.items()}
    return parts


def _periods(rows: LabelledRows, is_judged: Flags, warnings: list[str]) -> Parts:
    """Return the periods of --time-column. The run's own column may be absent or unreadable, since nobody asked."""
    model, table, typed, column = rows.model, rows.inputs.table, rows.question.columns, rows.column("time_column")
    if typed.time_column and not table:
        raise InputError("--time-column names a column of a table, and this data is none. Use --by.")
    if not table or column not in rows.cells.columns:
        return {}
    is_as_trained = typed.time_format == "auto" and column == column_of_run(model, "time_column")
    spec = replace(typed, time_format=model.settings.get("time_format", "auto")) if is_as_trained else typed
    try:
        times = table.times(column, is_judged, spec)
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
