"""What a model says of some rows, beside the truth. Each kind of label has its own figures.

A figure is computed for many sets of weights at once, each of which gives every row a weight. That is all that
intervals, subgroups, comparisons and the importance of columns need, so they know nothing of the kind of label.
"""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedminimax.metrics.binary import (
    Decision,
    Flags,
    Roc,
    Scores,
    auc_of_counts,
    average_precision,
    calibration_bins,
    has_both,
)

# These stand in the place of a label: for the mean over the labels, and for a figure of all of them together.
MACRO, ALL = "(macro)", "(all)"

# [sets of weights, rows]
Weights = NDArray[np.float64]
# A label, and the name of one of its figures.
Key = tuple[str, str]


class Range(NamedTuple):
    """The values that a figure can take."""

    low: float = -math.inf
    high: float = math.inf


SHARE = Range(0, 1)
# Every other figure is a share.
RANGES = {
    "log_loss": Range(low=0),
    "rms_error": Range(low=0),
    "absolute_error": Range(low=0),
    "r2": Range(high=1),
    "mean_error": Range(),
}


@dataclass(frozen=True)
class Predictions(ABC):
    labels: Sequence[str]
    # Both are [rows, labels]. The truth is NaN where it is unknown.
    predicted: Scores
    truth: Scores

    @property
    @abstractmethod
    def compared(self) -> tuple[str, ...]:
        """The figures by which two models are compared. The first is the main one."""

    @property
    def higher_is_better(self) -> bool:
        return True

    def range_of(self, figure: str) -> Range:
        return RANGES.get(figure, SHARE)

    @cached_property
    def known(self) -> Flags:
        return ~np.isnan(self.truth)

    @property
    def labelled(self) -> Flags:
        return np.asarray(self.known.any(axis=1))

    def of(self, rows: Flags | NDArray[np.int64]) -> Self:
        return replace(self, predicted=self.predicted[rows], truth=self.truth[rows])

    def overall(self) -> dict[str, float]:
        """Return the figures that stand for all the labels, with every row counting once."""
        figures = self.figures(np.ones((1, len(self.truth))))
        return {name: float(values[0]) for (label, name), values in figures.items() if label == self.overall_label}

    @property
    def overall_label(self) -> str:
        return self.labels[0] if len(self.labels) == 1 else ALL

    @abstractmethod
    def figures(self, weights: Weights) -> dict[Key, Scores]:
        """Return each figure's value for each set of weights. It is NaN where the figure is undefined."""

    def counts(self) -> dict[str, dict[str, int]]:
        """Return what is counted for each label, beside its rows."""
        return {}

    def without_intervals(self) -> dict[str, dict[str, float | None]]:
        """Return each label's further figures."""
        return {}

    @abstractmethod
    def calibration(self) -> dict[str, dict[str, Any]]:
        """Return for each label the mean prediction and the mean truth, in bins of about equal size."""


@dataclass(frozen=True)
class TwoSided(Predictions):
    """One label or several, each positive (1) or negative (0). The predictions are log-odds."""

    # A label has no decision if the run chose no threshold for it.
    decisions: Sequence[Decision | None]
    # The sensitivity is given at this specificity.
    specificity: float = 0.9

    compared: ClassVar[tuple[str, ...]] = ("auc",)

    @property
    def overall_label(self) -> str:
        return self.labels[0] if len(self.labels) == 1 else MACRO

    def figures(self, weights: Weights) -> dict[Key, Scores]:
        found: dict[Key, Scores] = {}
        for place, label in enumerate(self.labels):
            found |= {(label, name): values for name, values in self._figures_of(place, weights).items()}
        if len(self.labels) > 1:
            aucs = [found[label, "auc"] for label in self._ranked] or [np.full(len(weights), np.nan)]
            found[MACRO, "auc"] = np.mean(aucs, axis=0)
        return found

    def counts(self) -> dict[str, dict[str, int]]:
        return {label: {"positives": int(positive.sum())} for label, (_, positive) in self._marked.items()}

    def without_intervals(self) -> dict[str, dict[str, float | None]]:
        precisions = {label: average_precision(*self._marked[label]) for label in self._ranked}
        found = {label: {"average_precision": precisions.get(label)} for label in self.labels}
        for label, decision in zip(self.labels, self.decisions, strict=True):
            if decision:
                found[label]["brier_score"] = decision.figures(*self._marked[label])["brier_score"]
                found[label] |= self._threshold_of(decision)
        if len(self.labels) > 1:
            found[MACRO] = {"average_precision": statistics.fmean(precisions.values()) if precisions else None}
        return found

    def calibration(self) -> dict[str, dict[str, Any]]:
        curves = {}
        for (label, (scores, positive)), decision in zip(self._marked.items(), self.decisions, strict=True):
            bins = calibration_bins((decision or Decision()).probability(scores), positive)
            named = [dict(zip(("probability", "positive_share", "rows"), each, strict=True)) for each in bins]
            curves[label] = {"has_probability": decision is not None, "bins": named}
        return curves

    def _figures_of(self, place: int, weights: Weights) -> dict[str, Scores]:
        roc = self._rankings[place].roc(weights)
        figures = {
            "auc": auc_of_counts(roc.negatives, roc.positives),
            "sensitivity_at_specificity": roc.sensitivity_at(self.specificity),
        }
        called = self._called[place]
        if called is not None:
            positive, known = self.truth[:, place] == 1, self.known[:, place]
            figures["sensitivity"] = _mean(weights, called, known & positive)
            figures["specificity"] = _mean(weights, ~called, known & ~positive)
            figures["ppv"] = _mean(weights, positive, known & called)
            figures["npv"] = _mean(weights, ~positive, known & ~called)
        return figures

    def _threshold_of(self, decision: Decision) -> Mapping[str, float]:
        return {"threshold": decision.threshold}

    @cached_property
    def _called(self) -> list[Flags | None]:
        """For each label, the rows that the model calls positive."""
        return [
            decision.probability(scores) >= decision.threshold if decision else None
            for scores, decision in zip(self.predicted.T, self.decisions, strict=True)
        ]

    @cached_property
    def _marked(self) -> dict[str, tuple[Scores, Flags]]:
        """For each label, the scores of the rows that it is known for, and which of those are positive."""
        columns = zip(self.labels, self.predicted.T, self.truth.T, self.known.T, strict=True)
        return {label: (scores[known], truth[known] == 1) for label, scores, truth, known in columns}

    @cached_property
    def _ranked(self) -> list[str]:
        """The labels that have rows of both sides."""
        return [label for label, (_, positive) in self._marked.items() if has_both(positive)]

    @cached_property
    def _rankings(self) -> list["Ranking"]:
        return list(map(Ranking, self.predicted.T, self.truth.T))


@dataclass(frozen=True)
class Classes(TwoSided):
    """One class for each row. Every class stands against the rest, and the model calls the likeliest."""

    compared = ("accuracy", "auc")

    @property
    def overall_label(self) -> str:
        return ALL

    def figures(self, weights: Weights) -> dict[Key, Scores]:
        is_class = self.truth == 1
        is_right = is_class[np.arange(len(is_class)), self.predicted.argmax(axis=1)]
        found = super().figures(weights)
        recalls = [found[label, "sensitivity"] for label, (_, positive) in self._marked.items() if positive.any()]
        found[ALL, "accuracy"] = _mean(weights, is_right, self.labelled)
        found[ALL, "balanced_accuracy"] = np.mean(recalls, axis=0)
        if all(self.decisions):  # Otherwise the outputs are no probabilities.
            losses = np.logaddexp(0, -self.predicted).sum(axis=1, where=is_class)
            found[ALL, "log_loss"] = _mean(weights, losses, self.labelled)
        return found

    def _threshold_of(self, decision: Decision) -> Mapping[str, float]:
        return {}

    @cached_property
    def _called(self) -> list[Flags | None]:
        likeliest = self.predicted.argmax(axis=1)
        return [likeliest == place for place in range(len(self.labels))]


@dataclass(frozen=True)
class Numbers(Predictions):
    """One real number for each row, or several. The predictions are in the labels' own units."""

    compared = ("rms_error",)
    higher_is_better = False

    def figures(self, weights: Weights) -> dict[Key, Scores]:
        by_label = [self._figures_of(place, weights) for place in range(len(self.labels))]
        found = {
            (label, name): values
            for label, figures in zip(self.labels, by_label, strict=True)
            for name, values in figures.items()
        }
        if len(self.labels) > 1:
            found[ALL, "rms_error"] = np.sqrt(np.mean([figures["rms_error"] ** 2 for figures in by_label], axis=0))
            for name in ("absolute_error", "r2"):
                found[ALL, name] = np.mean([figures[name] for figures in by_label], axis=0)
        return found

    def calibration(self) -> dict[str, dict[str, Any]]:
        curves = {}
        for label, estimates, truth, known in zip(
            self.labels, self.predicted.T, self.truth.T, self.known.T, strict=True
        ):
            bins = calibration_bins(estimates[known], truth[known])
            curves[label] = {"bins": [dict(zip(("estimate", "observed", "rows"), each, strict=True)) for each in bins]}
        return curves

    def _figures_of(self, place: int, weights: Weights) -> dict[str, Scores]:
        truth, known = self.truth[:, place], self.known[:, place]
        errors = self.predicted[:, place] - truth
        squared_error = _mean(weights, errors**2, known)
        # A variance is taken about one of the values, since their own squares could drown it in rounding.
        shifted = truth - truth[known.argmax()]
        mean_square = _mean(weights, shifted**2, known)
        variance = mean_square - _mean(weights, shifted, known) ** 2
        return {
            "rms_error": np.sqrt(squared_error),
            "absolute_error": _mean(weights, np.abs(errors), known),
            "r2": 1 - squared_error / np.where(variance > 1e-12 * mean_square, variance, np.nan),
            "mean_error": _mean(weights, errors, known),
        }


class Ranking:
    """One label's rows in the order of their scores, which is the same for every set of weights."""

    def __init__(self, scores: Scores, truth: Scores) -> None:
        self._order = np.argsort(scores, kind="stable")
        self._starts = np.unique(scores[self._order], return_index=True)[1]
        self._sides = [truth[self._order] == side for side in (0, 1)]

    def roc(self, weights: Weights) -> Roc:
        ordered = weights[:, self._order]
        return Roc(*(np.add.reduceat(ordered * side, self._starts, axis=1) for side in self._sides))


def _mean(weights: Weights, values: Scores | Flags, among: Flags) -> Scores:
    """Return the weighted mean of the values in the rows that `among` marks."""
    with np.errstate(invalid="ignore"):
        return (weights @ np.where(among, values, 0.0)) / (weights @ among)
