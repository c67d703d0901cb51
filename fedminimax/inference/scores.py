"""From a network's outputs to one score for each of the model's labels: log-odds, or a regression's estimate."""

import math

import torch
from torch import Tensor

from fedminimax.config.code_digests import is_own
from fedminimax.data.source import LABEL
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.tasks.scoring import class_indices, logit


def calls_one_class(model: SavedModel) -> bool:
    """Whether the model chooses among more than two classes."""
    return model.outcomes > 2 and not (model.multilabel or model.targets)


def has_own_scale(model: SavedModel) -> bool:
    """Whether a user's task has learnt no classes, so that only that task knows what the outputs mean."""
    # An earlier release stored a number's deciles as its classes.
    has_no_classes = len(model.classes) < 2 or all(name.startswith("decile ") for name in model.classes)
    return is_own(model.settings["task"]) and has_no_classes and not model.targets


def predicts_numbers(model: SavedModel) -> bool:
    return bool(model.targets) or has_own_scale(model)


def positive_labels(model: SavedModel) -> list[str]:
    """Return the positive side of a model with one label and two sides."""
    if model.decision:
        return [str(label) for label in model.decision.positive]
    named = model.settings.get("positive")
    return [model.classes[index] for index in class_indices(named, model.classes)] if named else [model.classes[-1]]


def label_column(model: SavedModel) -> str:
    """Return the name of the column that held the label in training."""
    return (model.encoding or {}).get("label", LABEL)


def label_names(model: SavedModel) -> list[str]:
    """Return what each score is for. A regression's several targets are numbered from 0."""
    if model.multilabel:
        return list(model.multilabel)
    if has_own_scale(model):
        return [label_column(model)]
    if model.targets:
        return [label_column(model)] if model.outcomes == 1 else list(map(str, range(model.outcomes)))
    if calls_one_class(model):
        return list(model.classes)
    return [",".join(sorted(positive_labels(model)))]


def scores_of(model: SavedModel, outputs: Tensor) -> Tensor:
    """Return [rows, labels], in the order of `label_names`. Outputs on a task's own scale stay as they are."""
    if has_own_scale(model):
        return outputs
    places = range(len(label_names(model)))
    return torch.stack([score_of(model, outputs, torch.full((len(outputs),), place)) for place in places], 1)


def score_of(model: SavedModel, outputs: Tensor, places: Tensor) -> Tensor:
    """Return each row's score for the label at its place. Of more than two classes, each stands against the rest."""
    if not (model.multilabel or model.targets or calls_one_class(model)):
        return logit(outputs)
    places = places.to(outputs.device)[:, None]
    if model.targets:
        return in_units(model.targets, outputs).gather(1, places).squeeze(1)
    own = outputs.gather(1, places).squeeze(1)
    if model.multilabel:
        return own
    return own - outputs[:, : model.outcomes].scatter(1, places, -math.inf).logsumexp(1)


def in_units(targets: dict[str, list[float]], outputs: Tensor) -> Tensor:
    """Return a regression's outputs in the units of its targets."""
    return outputs * outputs.new_tensor(targets["deviation"]) + outputs.new_tensor(targets["mean"])
