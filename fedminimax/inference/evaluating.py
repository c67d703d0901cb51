"""`evaluate`: a finished model on labelled rows, overall and by subgroup, as text, as files and as a plot."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.figure import Figure
from torch import Tensor

from fedminimax.config.specs import Spec
from fedminimax.config.spellings import name_key
from fedminimax.data.dataset import Indices
from fedminimax.data.source import Inputs
from fedminimax.data.specs import Reading
from fedminimax.data.tabular.listed_images import PERSON
from fedminimax.data.tabular.missing import blanked, by_column
from fedminimax.data.tabular.purposes import columns_named
from fedminimax.data.tabular.splits import groups_in
from fedminimax.data.tabular.table import find_column
from fedminimax.errors import InputError
from fedminimax.inference import explaining
from fedminimax.inference.cases import Choice, column_of_run, labels_in, scores_of, subgroups
from fedminimax.inference.identity import model_digest
from fedminimax.inference.predicting import outputs_of
from fedminimax.inference.rows import read_rows, rows_for
from fedminimax.inference.unseen import rows_to_judge
from fedminimax.inference.writing import as_csv
from fedminimax.metrics.assessment import MACRO, Label, assess, calibration
from fedminimax.runs.logging import summary
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.tasks.scoring import logit
from fedminimax.utils.manifest import Manifest
from fedminimax.utils.outputs import check_apart
from fedminimax.utils.text import as_typed, counted, quoted, shown, some

# Of evaluation.json, and of the columns of evaluation.csv.
FORMAT = 1
ALL = "(all)"
# With fewer, the resamples say little about the spread.
FEWEST_GROUPS = 30
FILES = ("evaluation.csv", "evaluation.json", "calibration.png")
MOST_PANELS, PANELS_A_ROW = 20, 4
MOST_COLUMNS_SHOWN = 10

Evaluation = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Question(Spec):
    by: str
    rows: str
    specificity: float
    resamples: int
    against: SavedModel | None
    seed: int
    # Where and how this data has its labels and groups, if not as the training data did.
    label: str
    positive: Sequence[str | int]
    group_column: str
    # The given ones of NEW_ROW_SETTINGS.
    flags: Mapping[str, Any]


def evaluate(model: SavedModel, path: Path, question: Question) -> dict[str, Any]:
    """The content of evaluation.json."""
    choice, reading = Choice(question.rows, model), rows_for(model, path, question.flags).reading
    missing = [*model.settings.get("missing", ()), *reading.missing]
    rows, outputs = _scored(model, path, question.flags, choice)
    cells, warnings = rows.cells, [*rows.warnings, *filter(None, [model.warning])]
    cells = _without_missing(cells, model, reading)
    labels = labels_in(cells, model, outputs, question.label, question.positive, missing)
    scored = [(model, rows)]
    if other := question.against:
        other_rows, other_outputs = _scored(other, path, question.flags, choice)
        if len(other_outputs) != len(outputs):
            raise InputError(f"the two runs find different rows in {path.name}. Say how it is written, with --header.")
        labels = _paired(labels, scores_of(other, other_outputs), other)
        warnings += [*other_rows.warnings, *filter(None, [other.warning]), *_other_label(model, other)]
        scored.append((other, other_rows))
    read = partial(_read, path, question.flags, choice)
    group_column = _group_column(cells, model, question.group_column)
    judged, doubts = rows_to_judge(scored, path, read, group_column, question.rows == "auto")
    warnings += doubts
    if not judged.all():
        cells, labels = cells.filter(judged), {name: label.of(judged) for name, label in labels.items()}
        rows = replace(rows, values=rows.values[np.flatnonzero(judged)])
        choice.description = "those that were not trained on"
    group_column, groups = _groups(cells, group_column, warnings)
    parts = {(ALL, ALL): np.ones(len(cells), bool)}
    for name in columns_named(question.by, cells.columns, "--by"):
        parts |= {(name, value): members for value, members in subgroups(cells.get_column(name)).items()}

    labelled, records = np.logical_or.reduce([label.known for label in labels.values()]), []
    if not labelled.any():
        raise InputError(f"no row of {path.name} has a label. Name the column of the labels with --label.")
    for (name, value), members in parts.items():
        if (members := members & labelled).any():
            own = {key: label.of(members) for key, label in labels.items()}
            found = assess(own, groups[members], question.specificity, question.resamples, question.seed)
            records += [{"by": name, "subgroup": value, **record} for record in found]
    if few := {shown(record["subgroup"]): 0 for record in records if record["groups"] < FEWEST_GROUPS}:
        unit = "groups" if group_column else "rows"
        warnings.append(f"intervals from fewer than {FEWEST_GROUPS} {unit} are rough: {some(few)}.")
    lacking = [each for each in records if len(labels) > 1 and each["label"] != MACRO and math.isnan(each["auc"])]
    if incomplete := {shown(record["subgroup"]): 0 for record in lacking}:
        warnings.append(f"the macro AUC leaves out the labels whose AUC is undefined, in: {some(incomplete)}.")
    if count := int((~labelled).sum()):
        warnings.append(f"left out {counted(count, 'row')} without a label.")
    return {
        "format": FORMAT,
        "model": str(model.path),
        "against": other and str(other.path),
        "model_digest": model_digest(model.path),
        "data": str(path),
        "rows": choice.description or "all",
        "group_column": group_column or None,
        "specificity": question.specificity,
        "resamples": question.resamples,
        "seed": question.seed,
        "figures": [{key: None if _is_nan(value) else value for key, value in each.items()} for each in records],
        "calibration": {name: _curve(label) for name, label in labels.items()},
        "importance": explaining.importances(
            explaining.inputs_by_column(model),
            lambda inputs: logit(outputs_of(model.network, inputs)),
            rows.values,
            next(iter(labels.values())),
            question.seed,
        ),
        "warnings": list(dict.fromkeys(warnings)),
    }


def _scored(model: SavedModel, path: Path, flags: Mapping[str, Any], choice: Choice) -> tuple[Inputs, Tensor]:
    if model.targets:
        raise InputError(f"{model.path.parent} is a regression, and evaluate judges classes. Use `fedminimax predict`.")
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


def _paired(labels: dict[str, Label], rivals: dict[str, np.ndarray], other: SavedModel) -> dict[str, Label]:
    if not set(labels) <= set(rivals):
        raise InputError(
            f"--against {other.path.parent} scores {some(map(quoted, rivals))}, and the run scores "
            f"{some(map(quoted, labels))}. Give a run with the same positive labels."
        )
    return {name: replace(label, rival=rivals[name]) for name, label in labels.items()}


def _group_column(cells: pl.DataFrame, model: SavedModel, typed: str) -> str:
    return find_column(typed, cells.columns, "--group-column") if typed else column_of_run(model, "group_column")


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


def _curve(label: Label) -> dict[str, Any]:
    bins = [dict(zip(("probability", "positive_share", "rows"), each, strict=True)) for each in calibration(label)]
    return {"has_probability": label.decision is not None, "bins": bins}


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
    figures, group = evaluation["figures"], evaluation["group_column"]
    several = len({record["label"] for record in figures}) > 1
    columns = {
        "auc": "AUC",
        "sensitivity_at_specificity": f"sensitivity at {100 * evaluation['specificity']:g}% specificity",
    }
    columns |= {"ppv": "PPV"} if "ppv" in {key for record in figures for key in record} else {}
    columns |= {"other_auc": "other's AUC", "auc_difference": "difference"} if evaluation["against"] else {}
    plain = ["rows", "groups", "positives"] if group else ["rows", "positives"]
    plain = ["label", *plain] if several else plain
    rows = [
        [
            ALL if record["by"] == ALL else f"{record['by']} = {record['subgroup']}",
            *(record.get(key, "") for key in plain),
            *(_cell(record, key) for key in columns),
        ]
        for record in figures
    ]
    unit = f"the groups of {summary.shown(group)}" if group else "the rows"
    lines = [
        f"Rows of {Path(evaluation['data']).name}: {evaluation['rows']}."
        + ("" if several else f" Positive: {summary.shown(figures[0]['label'])}."),
        summary.table(["subgroup", *plain, *columns.values()], rows),
        f"In brackets: 95% intervals from {evaluation['resamples']:,} resamples of {unit}.",
        "PPV is at the run's threshold."
        if "ppv" in columns
        else "No PPV: the run had too few validation rows to choose a threshold.",
    ]
    if first := list(evaluation["importance"].items())[:MOST_COLUMNS_SHOWN]:
        lines.append(summary.table(["column", "AUC lost if it is shuffled"], first))
    if evaluation["against"]:
        lines.append(f"The difference is this run's AUC minus that of {Path(evaluation['against']).parent}, paired.")
    return "\n".join(lines)


def write(evaluation: Evaluation, outputs: Manifest) -> None:
    as_csv(pl.DataFrame(evaluation["figures"], infer_schema_length=None), figures := io.BytesIO())
    whole, picture = json.dumps(evaluation, indent=2).encode() + b"\n", calibration_picture(evaluation["calibration"])
    try:
        for name, content in zip(FILES, (figures.getvalue(), whole, picture), strict=True):
            outputs.write(name, content)
    except OSError as error:
        raise InputError(f"cannot write to {outputs.folder}: {error.strerror}. Choose another --out.") from None


def calibration_picture(curves: Evaluation) -> bytes:
    names = list(curves)[:MOST_PANELS]
    across, down = min(len(names), PANELS_A_ROW), math.ceil(len(names) / PANELS_A_ROW)
    figure = Figure(figsize=(4 * across, 4 * down), layout="constrained")
    for place, name in enumerate(names, 1):
        bins, axes = curves[name]["bins"], figure.add_subplot(down, across, place)
        predicted, observed = ([each[key] for each in bins] for key in ("probability", "positive_share"))
        # A rare finding would fill only a corner.
        top = min(1, 1.15 * max(0.01, *predicted, *observed, 0))
        axes.plot([0, 1], [0, 1], color="0.7", linestyle="--", label="perfect")
        axes.plot(
            predicted,
            observed,
            marker="o",
            clip_on=False,
            label=f"{sum(each['rows'] for each in bins):,} rows in {len(bins)} bins",
        )
        given = "predicted probability" if curves[name]["has_probability"] else "sigmoid of the score (not calibrated)"
        axes.set(xlim=(0, top), ylim=(0, top), xlabel=given, ylabel="observed positive share")
        axes.set_title(f"positive: {summary.shown(name)[:36]}", parse_math=False)
        axes.legend(loc="upper left")
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()


def _cell(record: Mapping[str, Any], key: str) -> str:
    if key not in record:
        return ""
    low, high = record[f"{key}_low"], record[f"{key}_high"]
    return summary.shown(record[key]) + (
        f" ({low:.3f} to {high:.3f})" if low is not None and key != "other_auc" else ""
    )
