"""From a network's outputs to the user's answers. `predict` makes a table of it, and `export` traces it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor, nn

from fedminimax.data import Samples
from fedminimax.errors import InputError
from fedminimax.inference import explaining
from fedminimax.inference.rows import read_rows, rows_for
from fedminimax.inference.scores import calls_one_class, has_own_scale, in_units, positive_labels
from fedminimax.models.false_warnings import without_gradients
from fedminimax.runs.storage.saved import SavedDecision, SavedModel
from fedminimax.tasks.scoring import logit, rows_per_pass
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.randomness import exact_kernels
from fedminimax.utils.text import quoted


def answers(model: SavedModel, outputs: Tensor) -> dict[str, Tensor]:
    """`prediction` is an index into `prediction_names`. Of several labels, each has its own `score_LABEL` and so on."""
    if model.targets:
        columns = in_units(model.targets, outputs).unbind(-1)
        return {"estimate" if len(columns) == 1 else f"estimate_{n}": column for n, column in enumerate(columns)}
    if model.multilabel:
        labels = zip(model.multilabel.items(), outputs.unbind(-1), strict=True)
        return {f"{key}_{name}": x for (name, own), score in labels for key, x in _decided(score, own).items()}
    if calls_one_class(model):
        probabilities = outputs[:, : model.outcomes].softmax(-1)
        return {"prediction": probabilities.argmax(-1), "score": probabilities.amax(-1), "probabilities": probabilities}
    return _decided(logit(outputs), model.decision)


def _decided(score: Tensor, decision: SavedDecision | None) -> dict[str, Tensor]:
    """The score is the log-odds, because probabilities saturate and tie."""
    if decision is None:
        return {"score": score}
    probability = (decision.slope * score + decision.intercept).sigmoid()
    return {"score": score, "probability": probability, "prediction": (probability >= decision.threshold).long()}


def prediction_names(model: SavedModel) -> list[str]:
    """For two sides, the negative comes first. A side of several labels is named after what it is not."""
    if model.outcomes > 2 or model.decision is None:
        return list(model.classes)
    positive = [str(label) for label in model.decision.positive]
    match [label for label in model.classes if label not in positive], positive:
        case [no], [yes]:
            return [no, yes]
        case _, [yes]:
            return [f"not {yes}", yes]
        case [no], _:
            return [no, f"not {no}"]
    return ["negative", "positive"]


def clear_of(names: list[str], ours: list[str]) -> dict[str, str]:
    """New names for columns that clash with ours. Spreadsheets and databases ignore case, so this does too."""
    reserved = {name.lower() for name in ours}
    taken, renamed = reserved | {name.lower() for name in names}, {}
    for name in names:
        if name.lower() in reserved:
            renamed[name] = name
            while renamed[name].lower() in taken:
                renamed[name] = f"input_{renamed[name]}"
            taken.add(renamed[name].lower())
    return renamed


def predictions(
    model: SavedModel, path: Path | Any, reading: Mapping[str, Any], reasons: int = 0
) -> tuple[pl.DataFrame, list[str]]:
    """The input's own columns and then the model's, and any warnings. `path` may be the rows themselves."""
    if model.sampler:
        raise InputError(f"{model.path.parent} trained a GAN, which predicts nothing. Use `fedminimax sample`.")
    model.check_sound()
    rows = read_rows(rows_for(model, path, reading), reading)
    if not len(rows.values):
        raise InputError(f"{path} has no rows. Give a file with at least one.")
    outputs = outputs_of(model.network.eval(), rows.values)
    columns = _columns(model, outputs)
    columns = explaining.reasons(model, rows.values, outputs, reasons).hstack(columns) if reasons else columns
    columns = columns if rows.samples is None else columns[rows.samples]
    renamed = clear_of(rows.cells.columns, columns.columns)
    warnings = [*rows.warnings, *(f"the input's column {old!r} is written as {new!r}." for old, new in renamed.items())]
    warnings += filter(None, [model.warning])
    if lost := int((~outputs.isfinite().all(1)).sum()):
        warnings.append(f"the model's output is not finite for {lost:,} samples. Look for extreme values in them.")
    return rows.cells.rename(renamed).hstack(columns), warnings


def meaning(model: SavedModel) -> str:
    """Which class the numbers are for, where their columns' names do not say."""
    if model.multilabel or model.targets or calls_one_class(model) or has_own_scale(model):
        return ""
    label, positive = (model.encoding or {}).get("label"), " or ".join(map(quoted, positive_labels(model)))
    columns = "`score` and `probability` are" if model.decision else "`score` is"
    return f"{columns} for {quoted(label) if label else 'the label'} being {positive}."


@without_gradients()
def outputs_of(network: nn.Module, values: Tensor) -> Tensor:
    samples, weight = Samples(values, torch.empty(len(values))), next(network.parameters())
    size = rows_per_pass(samples)
    with exact_kernels():
        rows = (samples.inputs(slice(start, start + size)) for start in range(0, len(samples), size))
        pieces = (in_precision(piece.to(weight.device), weight.dtype) for piece in rows)
        return torch.cat([network(piece).reshape(len(piece), -1).cpu() for piece in pieces]).double()


def _columns(model: SavedModel, outputs: Tensor) -> pl.DataFrame:
    columns: dict[str, Any] = {}
    for name, values in answers(model, outputs).items():
        if name == "prediction":
            columns[name] = pl.Series(prediction_names(model)).gather(values.numpy())
        elif name == "probabilities":
            columns |= {f"probability_{label}": values[:, index].numpy() for index, label in enumerate(model.classes)}
        else:
            columns[name] = values.numpy()
    return pl.DataFrame(columns)
