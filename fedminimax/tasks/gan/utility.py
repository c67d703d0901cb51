"""How well trees that are trained on generated rows predict the label of real ones."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.labels import UNKNOWN
from fedminimax.metrics.binary import has_both
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.scores import Scores
from fedminimax.statistics.statistic import Floats, Statistics, Values

UTILITY = "utility"
# A number with more different values than this is no label of classes.
MOST_CLASSES = 10
# Among many classes the trees are fewer, so that an evaluation takes a second or two.
MOST_STEPS, MOST_TREES = 100, 300


@dataclass(frozen=True)
class Utility:
    """Labels are whole numbers from 0, or UNKNOWN. Those of a number are its codes."""

    kind: Literal["auc", "accuracy", "r2"]
    # Of a number, the share of the rows below each code.
    ranks: tuple[float, ...] = ()
    # Which inputs are categories, if any.
    categories: tuple[bool, ...] | None = None

    @property
    def name(self) -> str:
        return f"{UTILITY}_{self.kind}"

    def predicted(self, inputs: Floats, labels: NDArray[np.int64], real: Floats) -> Floats:
        """Train on these rows, and return a logit, a class or a rank for each `real` one."""
        from sklearn import ensemble  # It takes a second to import.

        inputs, labels = inputs[labels != UNKNOWN], labels[labels != UNKNOWN]
        classes = np.unique(labels)
        if len(classes) < 2:
            return np.full(len(real), classes.max(initial=0) if self.kind == "accuracy" else 0.0)
        # Trees can take no column without a value.
        inputs = np.where(np.isnan(inputs).all(0), 0, inputs)
        settings = {"early_stopping": False, "random_state": 0, "categorical_features": self.categories}
        if self.kind == "r2":
            trees = ensemble.HistGradientBoostingRegressor(max_iter=MOST_STEPS, max_leaf_nodes=15, **settings)
            return trees.fit(inputs, np.array(self.ranks)[labels]).predict(real).clip(0, 1)
        steps = int(np.clip(MOST_TREES // len(classes), 10, MOST_STEPS))
        trees = ensemble.HistGradientBoostingClassifier(
            max_iter=steps, max_leaf_nodes=15, l2_regularization=1, **settings
        )
        trees.fit(inputs, labels)
        return trees.decision_function(real) if self.kind == "auc" else trees.predict(real)

    def statistics(self) -> Statistics:
        """They take the predictions as the first of the outputs, and the labels as the targets."""
        if self.kind == "auc":
            return {UTILITY: Scores(1, lambda outputs: outputs[:, :1], has_several_labels=True)}
        return {UTILITY: Mean(self._terms, bounds=(0, 1), columns=2 if self.kind == "accuracy" else 4)}

    def figure(self, values: Values) -> float:
        if self.kind == "auc":
            (scores,) = values[UTILITY]
            return scores.roc().auc if has_both(scores.positive) else math.nan
        known, *totals = values[UTILITY].means
        if not known > 0:
            return math.nan
        if self.kind == "accuracy":
            return float(min(1, totals[0] / known))
        error, mean, square = np.array(totals) / known
        return float(1 - error / (square - mean**2)) if square - mean**2 > 1e-9 else math.nan

    def _terms(self, outputs: Tensor, labels: Tensor) -> Tensor:
        known, predictions = labels != UNKNOWN, outputs[:, 0]
        if self.kind == "accuracy":
            return torch.stack([known, known & (predictions == labels)], 1)
        ranks = predictions.new_tensor(self.ranks)[labels]
        return torch.stack([torch.ones_like(ranks), (predictions - ranks) ** 2, ranks, ranks**2], 1) * known[:, None]
