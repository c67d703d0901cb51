"""Which of a table's columns a model goes by: over many rows, and for each."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedminimax.data.tabular.encoding import width
from fedminimax.errors import InputError
from fedminimax.metrics.assessment import Label
from fedminimax.metrics.binary import has_both, roc_curve
from fedminimax.models.recurrent import differentiable, recurrent_layers
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.tasks.scoring import logit

MOST_ROWS_SHUFFLED, SHUFFLES = 20_000, 3
STEPS_ON_THE_PATH, ROWS_AT_A_TIME = 64, 256


def inputs_by_column(model: SavedModel) -> dict[str, slice]:
    """Empty unless the model has one score for the rows of a table."""
    columns = (model.encoding or {}).get("columns", ())
    if model.multilabel or model.targets or model.outcomes > 2:
        return {}
    ends = pairwise(accumulate(map(width, columns), initial=0))
    return {column["name"]: slice(*pair) for column, pair in zip(columns, ends, strict=True)}


def importances(
    columns: Mapping[str, slice], score: Callable[[Tensor], Tensor], inputs: Tensor, label: Label, seed: int
) -> dict[str, float]:
    """The AUC that is lost when a column is shuffled among the rows (Breiman, 2001), from the largest down."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.flatnonzero(label.known))[:MOST_ROWS_SHUFFLED]
    inputs, positive = inputs[rows], label.positive[rows]
    if not (columns and has_both(positive)):
        return {}
    whole, lost = roc_curve(score(inputs), positive).auc, dict.fromkeys(columns, 0.0)
    for name, places in columns.items():
        for _ in range(SHUFFLES):
            shuffled = inputs.clone()
            shuffled[:, places] = inputs[rng.permutation(len(rows)), places]
            lost[name] += (whole - roc_curve(score(shuffled), positive).auc) / SHUFFLES
    return dict(sorted(lost.items(), key=lambda pair: -pair[1]))


def contributions(model: SavedModel, inputs: Tensor) -> Tensor:
    """[rows, columns]: integrated gradients (Sundararajan, Taly, Yan, 2017), from mean numbers and no categories."""
    weight, parts = next(model.network.parameters()), []
    shares = ((torch.arange(STEPS_ON_THE_PATH) + 0.5) / STEPS_ON_THE_PATH).to(weight)
    for rows in inputs.split(ROWS_AT_A_TIME):
        path = (shares[:, None, None] * (rows := rows.to(weight))).flatten(0, 1).requires_grad_()
        with torch.enable_grad(), differentiable(recurrent_layers(model.network)):
            (slopes,) = torch.autograd.grad(logit(model.network(path).reshape(len(path), -1)).sum(), path)
        parts.append((slopes.view(STEPS_ON_THE_PATH, *rows.shape).mean(0) * rows).cpu())
    by_input = torch.cat(parts)
    return torch.stack([by_input[:, places].sum(1) for places in inputs_by_column(model).values()], 1)


def reasons(model: SavedModel, inputs: Tensor, count: int) -> pl.DataFrame:
    """For each row, the columns that moved its score most, and by how much."""
    if not (names := list(inputs_by_column(model))):
        raise InputError("--reasons needs a model of a table with one label of two sides. Leave it out.")
    moves, columns = contributions(model, inputs), dict[str, pl.Series]()
    for place, chosen in enumerate(moves.abs().topk(min(count, len(names))).indices.T, 1):
        columns[f"reason_{place}"] = pl.Series(names).gather(chosen.numpy())
        columns[f"effect_{place}"] = pl.Series(moves.gather(1, chosen[:, None]).flatten().numpy())
    return pl.DataFrame(columns)
