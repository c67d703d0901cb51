"""What a validation reports of a set of rows: each label's figures, and with several labels their mean.

The intervals hold where a patient has many rows, since the bootstrap draws groups, each with all its rows. A resample
is a weight for each row, the number of times that its group was drawn. So the scores are sorted once, and figures that
share their resamples, such as two models' AUCs, are paired. The resamples give a standard error, and the interval is
Student's, for a share on the logit scale. Percentiles cover less often where there are few groups.
"""

from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import (
    Decision,
    Flags,
    Roc,
    Scores,
    auc_of_counts,
    has_both,
    logit_interval,
)
from fedminimax.utils.randomness import stream

MACRO = "(macro)"

Key = TypeVar("Key", bound=Hashable)
# [resamples, rows]
Weights = NDArray[np.float64]

WEIGHTS_PER_PASS = 1 << 18
# Where a figure is undefined in more of the resamples than this, the rest say too little.
MOST_UNDEFINED = 0.1


@dataclass(frozen=True)
class Label:
    scores: Scores
    positive: Flags
    known: Flags
    # None for a run that chose no threshold.
    decision: Decision | None = None
    # Another model's scores of the same rows.
    rival: Scores | None = None

    def of(self, rows: Flags) -> "Label":
        rival = None if self.rival is None else self.rival[rows]
        return replace(
            self, scores=self.scores[rows], positive=self.positive[rows], known=self.known[rows], rival=rival
        )


def assess(
    labels: Mapping[str, Label], groups: NDArray[np.int64], specificity: float, resamples: int, seed: int
) -> list[dict[str, Any]]:
    """A record for each label. A figure with an interval also has `_low` and `_high`. NaN is undefined."""
    measures = {name: _Measure(label, specificity) for name, label in labels.items()}
    ranked = [name for name, label in labels.items() if has_both(label.positive[label.known])]

    def figures(weights: Weights) -> dict[tuple[str, str], Scores]:
        found = {(name, key): values for name in labels for key, values in measures[name](weights).items()}
        for key in ("auc", "other_auc", "auc_difference") if len(labels) > 1 and ranked else ():
            if (ranked[0], key) in found:
                found[MACRO, key] = np.mean([found[name, key] for name in ranked], axis=0)
        return found

    records = {name: _counts(label, groups) for name, label in labels.items()}
    if len(labels) > 1:
        records[MACRO] = {"rows": len(groups), "groups": len(np.unique(groups))}
    rng, differences = stream(seed, "resampling"), {(name, "auc_difference") for name in records}
    for (name, key), estimate in estimates(figures, groups, resamples, rng, differences).items():
        records[name] |= dict(zip((key, f"{key}_low", f"{key}_high"), estimate, strict=True))
    return [{"label": name, **record, **_plain(labels.get(name))} for name, record in records.items()]


def calibration(label: Label, most_bins: int = 10) -> list[tuple[float, float, int]]:
    """The mean probability, the positive share and the size of each bin, the bins being about equal in size."""
    probability, positive = (
        (label.decision or Decision()).probability(label.scores[label.known]),
        label.positive[label.known],
    )
    if not len(positive):
        return []
    edges = np.percentile(probability, np.linspace(0, 100, most_bins + 1))
    bins = np.searchsorted(edges[1:-1], probability)
    members = (bins == place for place in np.unique(bins))
    return [(float(probability[rows].mean()), float(positive[rows].mean()), int(rows.sum())) for rows in members]


class _Measure:
    def __init__(self, label: Label, specificity: float) -> None:
        self._label, self._specificity = label, specificity
        self._ranking = Ranking(label.scores, label.positive, label.known)
        self._rival = None if label.rival is None else Ranking(label.rival, label.positive, label.known)
        self._called = label.decision and label.decision.probability(label.scores) >= label.decision.threshold

    def __call__(self, weights: Weights) -> dict[str, Scores]:
        roc, positive, known = self._ranking.roc(weights), self._label.positive, self._label.known
        figures = {"auc": area(roc), "sensitivity_at_specificity": roc.sensitivity_at(self._specificity)}
        if (called := self._called) is not None:
            figures |= {
                "sensitivity": _share(weights, called, known & positive),
                "specificity": _share(weights, ~called, known & ~positive),
                "ppv": _share(weights, positive, known & called),
                "npv": _share(weights, ~positive, known & ~called),
            }
        if self._rival:
            figures["other_auc"] = area(self._rival.roc(weights))
            figures["auc_difference"] = figures["auc"] - figures["other_auc"]
        return figures


def _counts(label: Label, groups: NDArray[np.int64]) -> dict[str, Any]:
    return {
        "rows": int(label.known.sum()),
        "groups": len(np.unique(groups[label.known])),
        "positives": int((label.positive & label.known).sum()),
    }


def _plain(label: Label | None) -> dict[str, float | None]:
    """The figures that come without an interval."""
    if label is None:
        return {}
    figures = BinaryScores(label.scores[label.known], label.positive[label.known]).compute(label.decision)
    decided = {"brier_score": figures["brier_score"], "threshold": label.decision.threshold} if label.decision else {}
    return {"average_precision": figures["average_precision"], **decided}


class Estimate(NamedTuple):
    """NaN where undefined. `low` and `high` are the 95% interval."""

    value: float
    low: float
    high: float


class Ranking:
    """One label's rows in the order of their scores."""

    def __init__(self, scores: Scores, positive: Flags, known: Flags) -> None:
        self._order = np.argsort(scores, kind="stable")
        self._starts = np.unique(scores[self._order], return_index=True)[1]
        self._sides = [(known & side)[self._order] for side in (~positive, positive)]

    def roc(self, weights: Weights) -> Roc:
        ordered = weights[:, self._order]
        return Roc(*(np.add.reduceat(ordered * side, self._starts, axis=1) for side in self._sides))


def area(roc: Roc) -> Scores:
    return auc_of_counts(roc.negatives, roc.positives)


def _share(weights: Weights, part: Flags, whole: Flags) -> Scores:
    """The share of the rows in `whole` that are also in `part`."""
    with np.errstate(invalid="ignore"):
        return (weights @ (part & whole)) / (weights @ whole)


def estimates(
    figures: Callable[[Weights], Mapping[Key, Scores]],
    groups: NDArray[np.int64],
    resamples: int,
    rng: np.random.Generator,
    differences: Container[Key] = (),
) -> dict[Key, Estimate]:
    """`figures` gives each figure's value for each row of weights. All but the `differences` lie in [0, 1]."""
    names, members = np.unique(groups, return_inverse=True)
    count, step = len(names), max(1, WEIGHTS_PER_PASS // len(groups))
    passes = []
    for start in range(0, resamples, step):
        size = min(step, resamples - start)
        drawn = rng.integers(count, size=(size, count)) + count * np.arange(size)[:, None]
        times = np.bincount(drawn.ravel(), minlength=size * count).reshape(size, count)
        passes.append(figures(times.astype(np.float64)[:, members]))
    return {
        key: _estimate(float(value[0]), np.concatenate([each[key] for each in passes]), count, key not in differences)
        for key, value in figures(np.ones((1, len(groups)))).items()
    }


def _estimate(value: float, resampled: Scores, groups: int, is_share: bool) -> Estimate:
    """A share of 0 or 1 gets no interval: that all resamples agree on it shows few rows, not certainty."""
    if groups < 2 or np.isnan(resampled).mean() > MOST_UNDEFINED or (is_share and not 1e-9 < value < 1 - 1e-9):
        return Estimate(value, np.nan, np.nan)
    half = stdtrit(groups - 1, 0.975) * np.nanstd(resampled, ddof=1) * np.sqrt(groups / (groups - 1))
    if not is_share:
        return Estimate(value, float(value - half), float(value + half))
    return Estimate(value, *logit_interval(value, half))
