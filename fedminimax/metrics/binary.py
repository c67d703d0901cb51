"""Judging scores for two classes: the ROC curve and its area, precision, calibration and a threshold."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Scores = NDArray[np.float64]
Flags = NDArray[np.bool_]

Z_95 = 1.959964
# For each deviation of the logits. It keeps their order where the validation rows show no sign that it is right.
LEAST_SLOPE = 1e-3
CALIBRATION_BINS = 10


def auc_of_counts(negatives: NDArray[Any], positives: NDArray[Any]) -> NDArray[np.float64]:
    """The chance that a positive outranks a negative, a tie counting half. It is NaN where a side has no rows.

    The last dimension holds each side's rows, or their weights, at each score from the lowest up.
    """
    outranked = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
    with np.errstate(invalid="ignore"):
        return outranked / (negatives.sum(-1) * positives.sum(-1))


@dataclass(frozen=True)
class Roc:
    """Each side's rows at each distinct score, from the lowest up. Tied rows form one straight segment.

    The rows may be weighted, and a leading dimension then holds a curve for each set of weights.
    """

    negatives: NDArray[Any]
    positives: NDArray[Any]

    @property
    def auc(self) -> float:
        return float(auc_of_counts(self.negatives, self.positives))

    @property
    def false_positive_rate(self) -> Scores:
        return _share_from_the_top(self.negatives)

    @property
    def true_positive_rate(self) -> Scores:
        return _share_from_the_top(self.positives)

    def sensitivity_at(self, specificity: float) -> Scores:
        """The highest that a threshold with at least this specificity gives."""
        false_rate = self.false_positive_rate
        allowed = false_rate <= 1 - specificity + 1e-12
        return np.where(np.isnan(false_rate[..., 0]), np.nan, (self.true_positive_rate * allowed).max(-1))


def roc_curve(scores: ArrayLike, positive: ArrayLike) -> Roc:
    distinct, places = np.unique(np.asarray(scores), return_inverse=True, equal_nan=False)
    is_positive = np.asarray(positive)
    return Roc(*(np.bincount(places[side], minlength=len(distinct)) for side in (~is_positive, is_positive)))


def _share_from_the_top(counts: NDArray[Any]) -> Scores:
    running = np.insert(counts[..., ::-1].cumsum(-1), 0, 0, axis=-1)
    with np.errstate(invalid="ignore"):
        return running / running[..., -1:]


def has_both(positive: Flags) -> bool:
    return bool(positive.any() and not positive.all())


def logit_interval(share: float, half_width: float) -> tuple[float, float]:
    """share ± half_width, taken on the logit scale so that it stays within [0, 1]."""
    centre, half = math.log(share / (1 - share)), half_width / (share * (1 - share))
    low, high = _sigmoid(np.array([centre - half, centre + half])).tolist()
    return min(low, share), max(high, share)  # The way there and back rounds, which shows where the width is 0.


def wilson_interval(hits: float, rows: float, z: float = Z_95) -> tuple[float, float]:
    """The 95% interval of a share."""
    centre, half = hits + z**2 / 2, z * math.sqrt(hits * (rows - hits) / rows + z**2 / 4)
    return max(0, (centre - half) / (rows + z**2)), min(1, (centre + half) / (rows + z**2))


def average_precision(scores: Scores, positive: Flags) -> float:
    _, called, hits = _at_each_threshold(scores, positive)
    return float((np.diff(hits, prepend=0) * hits / called).sum() / hits[-1])


def calibration_bins(predicted: Scores, observed: Scores | Flags) -> list[tuple[float, float, int]]:
    """Return the mean prediction, the mean observation and the rows of each bin, from the lowest predictions up.

    The bins are of about equal size, and rows with the same prediction share one.
    """
    if not len(predicted):
        return []
    edges = np.percentile(predicted, np.linspace(0, 100, CALIBRATION_BINS + 1))
    bins = np.searchsorted(edges[1:-1], predicted)
    members = (bins == place for place in np.unique(bins))
    return [(float(predicted[rows].mean()), float(observed[rows].mean()), int(rows.sum())) for rows in members]


class Decision(NamedTuple):
    """probability = sigmoid(slope·logit + intercept), and a row is called positive from `threshold` up."""

    slope: float = 1
    intercept: float = 0
    threshold: float = 0.5

    @classmethod
    def fitted(cls, logits: Scores, positive: Flags, max_fpr: float = 0) -> "Decision":
        """Platt's scaling, and the threshold with the highest F1, or the lowest that keeps within `max_fpr`."""
        calibrated = cls(*_platt(logits, positive))
        cuts, called, hits = _at_each_threshold(calibrated.probability(logits), positive)
        best = int((hits / (called + hits[-1])).argmax())
        if max_fpr and (best := int((called - hits <= max_fpr * (~positive).sum() + 1e-9).sum()) - 1) < 0:
            return calibrated._replace(threshold=float(cuts[0] + 1) / 2)
        return calibrated._replace(threshold=float(cuts[best] + np.append(cuts, 0)[best + 1]) / 2)

    @property
    def cut(self) -> float:
        """The logit whose probability is the threshold."""
        with np.errstate(divide="ignore"):
            log_odds = np.log(self.threshold) - np.log1p(-self.threshold)
        return float((log_odds - self.intercept) / self.slope)

    def at_cut(self, cut: float) -> "Decision":
        """Return this calibration with the threshold that calls the logits from `cut` up."""
        return self._replace(threshold=float(self.probability(np.array([cut]))[0]))

    def probability(self, logits: Scores) -> Scores:
        return _sigmoid(self.slope * logits + self.intercept)

    def figures(self, logits: Scores, positive: Flags) -> dict[str, float | None]:
        """None for a ratio of nothing."""
        probability = self.probability(logits)
        called = probability >= self.threshold
        hits = (called & positive).sum()
        ratios = {
            "sensitivity": (hits, positive.sum()),
            "specificity": ((~called & ~positive).sum(), (~positive).sum()),
            "precision": (hits, called.sum()),
            "f1": (2 * hits, called.sum() + positive.sum() if positive.any() else 0),
            "brier_score": (np.square(probability - positive).sum(), len(positive)),
        }
        return {name: float(part / whole) if whole else None for name, (part, whole) in ratios.items()}


def decisions_in(facts: Mapping[str, Any]) -> list[Decision | None]:
    """Return each label's calibration and threshold, as the facts of a model file have them."""
    saved = facts["findings"]["labels"].values() if "findings" in facts else [facts.get("decision")]
    return [Decision(*(each[name] for name in Decision._fields)) if each else None for each in saved]


def _platt(logits: Scores, positive: Flags) -> tuple[float, float]:
    # Platt's targets stop short of 0 and 1, which keeps the slope finite where the classes do not overlap.
    targets = np.where(positive, (positive.sum() + 1) / (positive.sum() + 2), 1 / ((~positive).sum() + 2))
    centre, scale = logits.mean(), logits.std() or 1
    design = np.stack([(logits - centre) / scale, np.ones(len(logits))], axis=1)

    def loss(weights: Scores) -> float:
        return float((np.logaddexp(0, design @ weights) - targets * (design @ weights)).sum())

    weights = np.zeros(2)
    for _ in range(100):  # Newton's method
        p = _sigmoid(design @ weights)
        step = np.linalg.solve((design.T * (p * (1 - p))) @ design + 1e-9 * np.eye(2), design.T @ (p - targets))
        while np.abs(step).max() > 1e-8 and loss(weights - step) > loss(weights):
            step /= 2
        weights = weights - step
        if not np.abs(step).max() > 1e-8:
            break
    if weights[0] < LEAST_SLOPE:
        weights = np.array([LEAST_SLOPE, math.log(targets.mean() / (1 - targets.mean()))])
    return float(weights[0] / scale), float(weights[1] - weights[0] * centre / scale)


def _at_each_threshold(scores: Scores, positive: Flags) -> tuple[Scores, NDArray[np.int64], NDArray[np.int64]]:
    """The distinct scores from the top down, with how many rows, and how many positives, score at least that."""
    cuts, places, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    return -cuts, counts.cumsum(), np.bincount(places[positive], minlength=len(cuts)).cumsum()


def _sigmoid(x: Scores) -> Scores:
    return np.exp(-np.logaddexp(0, -x))
