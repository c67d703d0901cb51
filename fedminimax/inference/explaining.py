"""Which of a table's columns a model goes by: over many rows, and for each."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedminimax.data.tabular.encoding import width
from fedminimax.errors import InputError
from fedminimax.inference.scores import calls_one_class, label_names, score_of, scores_of
from fedminimax.metrics.predictions import Predictions
from fedminimax.models.curves import straightened
from fedminimax.models.recurrent import differentiable, recurrent_layers
from fedminimax.runs.storage.saved import SavedModel

MOST_ROWS_SHUFFLED, SHUFFLES = 20_000, 3
# A row's path gets more steps while its effects miss the change of its score by this share of their sizes.
STEPS_ON_THE_PATH, TOLERANCE = (64, 256, 1024, 4096), 0.01
POINTS_AT_A_TIME = 16_384


def inputs_by_column(model: SavedModel) -> dict[str, slice]:
    """Return the inputs that each of a table's columns becomes. A model of other data has no columns."""
    columns = (model.encoding or {}).get("columns", ())
    ends = pairwise(accumulate(map(width, columns), initial=0))
    return {column["name"]: slice(*pair) for column, pair in zip(columns, ends, strict=True)}


def importances(
    model: SavedModel, run: Callable[[Tensor], Tensor], inputs: Tensor, predictions: Predictions, seed: int
) -> dict[str, float]:
    """Return how much worse the main figure gets when a column is shuffled among the rows (Breiman, 2001).

    `run` gives the model's outputs for some inputs. The column that matters most comes first.
    """
    columns = inputs_by_column(model)
    if not columns:
        return {}
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero(predictions.labelled))[:MOST_ROWS_SHUFFLED]
    inputs, predictions = inputs[rows], predictions.of(rows)

    def merit(inputs: Tensor) -> float:
        scores = scores_of(model, run(inputs)).numpy()
        figure = replace(predictions, predicted=scores).overall()[predictions.compared[0]]
        return figure if predictions.higher_is_better else -figure

    whole = merit(inputs)
    if math.isnan(whole):
        return {}
    lost = dict.fromkeys(columns, 0.0)
    for name, places in columns.items():
        for _ in range(SHUFFLES):
            shuffled = inputs.clone()
            shuffled[:, places] = inputs[rng.permutation(len(rows)), places]
            lost[name] += (whole - merit(shuffled)) / SHUFFLES
    return dict(sorted(lost.items(), key=lambda pair: -pair[1]))


def reasons(model: SavedModel, inputs: Tensor, outputs: Tensor, count: int) -> pl.DataFrame:
    """Return for each row the columns that moved its score most, and by how much. Each label has its own."""
    names = pl.Series(list(inputs_by_column(model)))
    if names.is_empty():
        raise InputError("--reasons names a table's columns, and this model has none. Leave it out.")
    columns = {}
    for suffix, places in _explained(model, outputs).items():
        effects = _effects(model, inputs, places)
        strongest = effects.abs().topk(min(count, len(names))).indices
        for rank, chosen in enumerate(strongest.T, 1):
            columns[f"reason_{rank}{suffix}"] = names.gather(chosen.numpy())
            columns[f"effect_{rank}{suffix}"] = pl.Series(effects.gather(1, chosen[:, None]).flatten().numpy())
    return pl.DataFrame(columns)


def _explained(model: SavedModel, outputs: Tensor) -> dict[str, Tensor]:
    """Return the place of each row's label for every set of reasons, by the ending of that set's column names."""
    if calls_one_class(model):
        return {"": outputs[:, : model.outcomes].argmax(1)}
    names = label_names(model)
    suffixes = [f"_{name}" for name in names] if len(names) > 1 else [""]
    return {suffix: torch.full((len(outputs),), place) for place, suffix in enumerate(suffixes)}


def _effects(model: SavedModel, inputs: Tensor, places: Tensor) -> Tensor:
    """Return [rows, columns] of integrated gradients (Sundararajan, Taly, Yan, 2017).

    Their path starts from a row with mean numbers and no categories.
    """
    by_input, rough = torch.zeros(inputs.shape, dtype=torch.float64), torch.arange(len(inputs))
    for steps in STEPS_ON_THE_PATH:
        missed = torch.zeros(len(inputs), dtype=torch.float64)
        for rows in rough.split(POINTS_AT_A_TIME // steps):
            by_input[rows], missed[rows] = _along_the_path(model, inputs[rows], places[rows], steps)
        rough = (missed.abs() > TOLERANCE * by_input.abs().sum(1)).nonzero().flatten()
        if not len(rough):
            break
    return torch.stack([by_input[:, own].sum(1) for own in inputs_by_column(model).values()], 1).float()


def _along_the_path(model: SavedModel, rows: Tensor, places: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Return each input's effect by the midpoint rule, and what of each row's change of score they leave out."""
    rows = rows.to(next(model.network.parameters()))
    midpoints = (torch.arange(steps) + 0.5) / steps
    shares = torch.cat([midpoints, torch.tensor([0, 1])]).to(rows)
    path, ends = (shares[:, None, None] * rows).flatten(0, 1).requires_grad_(), rows.repeat(len(shares), 1)
    with torch.enable_grad(), differentiable(recurrent_layers(model.network)), straightened(model.network, ends):
        outputs = model.network(path).reshape(len(path), -1)
        scores = score_of(model, outputs, places.repeat(len(shares)))
        (gradients,) = torch.autograd.grad(scores.sum(), path)
    effects = gradients.view(len(shares), *rows.shape)[:steps].mean(0) * rows
    first, last = scores.detach().view(len(shares), -1)[steps:]
    return effects.cpu().double(), (last - first - effects.sum(1)).cpu().double()
