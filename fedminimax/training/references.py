"""The models that an engineer would try first, on the pooled rows of the same split and encoding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fedminimax.data import Dataset, Samples
from fedminimax.data.dataset import UNLABELLED
from fedminimax.data.labels import UNKNOWN
from fedminimax.metrics.binary import Scores
from fedminimax.metrics.predictions import Classes, Numbers, Predictions, TwoSided
from fedminimax.tasks.scoring import positive_classes

FILE = "references.csv"


class References(NamedTuple):
    """scikit-learn's linear model and its boosted trees for one kind of label, with their default settings."""

    # The figures that they are judged by, named as the tasks name them.
    figures: tuple[str, ...]
    # By the models' names: each fits its model, and returns the predictions on the test rows.
    fits: dict[str, Callable[[], Predictions]]

    def rows(self, figures: Sequence[str]) -> list[list[Any]]:
        """Fit the models, and return a row for each with its name and these figures."""
        rows = []
        for name, fit in self.fits.items():
            predictions = fit()
            found = predictions.overall() | predictions.without_intervals().get(predictions.overall_label, {})
            rows.append([name, *(found[figure] for figure in figures)])
        return rows


def references(dataset: Dataset, positive: Sequence[str | int], seed: int) -> References:
    """Return those for the data's kind of label. `positive` divides its classes into two sides, unless it is empty."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.linear_model import LogisticRegression, Ridge

    seed %= 2**32
    if dataset.has_targets:
        models = {"ridge regression": Ridge(), "boosted trees": HistGradientBoostingRegressor(random_state=seed)}
        fits = {name: partial(_numbers, model, dataset) for name, model in models.items()}
        return References(("rms_error", "absolute_error", "r2"), dict(fits))

    models = {
        "logistic regression": LogisticRegression(max_iter=1000),
        "boosted trees": HistGradientBoostingClassifier(random_state=seed),
    }
    if dataset.multilabel or positive:
        marks = dataset.multilabel or {"positive": positive_classes(dataset, positive).long().tolist()}
        fits = {name: partial(_two_sided, model, dataset, marks) for name, model in models.items()}
        return References(("auc", "average_precision"), dict(fits))
    return References(("accuracy",), {name: partial(_classes, model, dataset) for name, model in models.items()})


def _numbers(model: Any, dataset: Dataset) -> Predictions:
    """A table has one column of numbers for its label."""
    train, test = dataset.train, dataset.test
    targets = train.targets.cpu().numpy()
    is_known = ~np.isnan(targets)
    estimates = model.fit(_inputs(train)[is_known], targets[is_known]).predict(_inputs(test))
    return Numbers(["target"], estimates[:, None], test.targets.cpu().numpy()[:, None])


def _two_sided(model: Any, dataset: Dataset, marks: dict[str, list[int]]) -> Predictions:
    """`marks` has each label's side for each of the data's classes. Every label gets a model of its own."""
    scores, truth = [], []
    for by_class in marks.values():
        sides = np.array([*by_class, UNKNOWN])  # The last entry is that of a row without a label.
        train, test = (sides[part.labels.cpu().numpy()] for part in (dataset.train, dataset.test))
        scores.append(_class_scores(model, dataset, np.where(train == UNKNOWN, UNLABELLED, train), 2)[:, 1])
        truth.append(np.where(test == UNKNOWN, np.nan, test))
    return TwoSided(list(marks), np.stack(scores, 1), np.stack(truth, 1), [None] * len(marks))


def _classes(model: Any, dataset: Dataset) -> Predictions:
    count = len(dataset.classes)
    scores = _class_scores(model, dataset, dataset.train.labels.cpu().numpy(), count)
    truth = dataset.test.labels.cpu().numpy()[:, None] == np.arange(count)
    return Classes(dataset.classes, scores, truth.astype(float), [None] * count)


def _class_scores(model: Any, dataset: Dataset, labels: np.ndarray, classes: int) -> Scores:
    """Fit a classifier, and return its scores of [test rows, classes]. A class without training rows gets −∞."""
    from sklearn.base import clone

    is_known = labels != UNLABELLED
    present, sizes = np.unique(labels[is_known], return_counts=True)
    scores = np.full((len(dataset.test), classes), -np.inf)
    if len(present) < 2:
        scores[:, present] = 0
        return scores
    model = clone(model)
    if sizes.min() < 2 and "early_stopping" in model.get_params():  # Its stratified split needs two rows of each.
        model.set_params(early_stopping=False)
    found = model.fit(_inputs(dataset.train)[is_known], labels[is_known]).decision_function(_inputs(dataset.test))
    scores[:, present] = found if found.ndim == 2 else np.stack([-found, found], 1)
    return scores


def _inputs(samples: Samples) -> np.ndarray:
    return samples.values.cpu().numpy()
