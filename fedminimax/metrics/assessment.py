"""What a validation reports of a set of rows: each label's figures, and with several labels their mean."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedminimax.metrics.binary import Decision, Flags, Scores, average_precision, has_both
from fedminimax.metrics.resampling import Ranking, Weights, area, estimates, sensitivity_at, share
from fedminimax.utils.randomness import stream

MACRO = "(macro)"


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
        figures = {"auc": area(*roc), "sensitivity_at_specificity": sensitivity_at(self._specificity, *roc)}
        if (called := self._called) is not None:
            figures |= {
                "sensitivity": share(weights, called, known & positive),
                "specificity": share(weights, ~called, known & ~positive),
                "ppv": share(weights, positive, known & called),
                "npv": share(weights, ~positive, known & ~called),
            }
        if self._rival:
            figures["other_auc"] = area(*self._rival.roc(weights))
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
    scores, positive = label.scores[label.known], label.positive[label.known]
    figures: dict[str, float | None] = {
        "average_precision": average_precision(scores, positive) if has_both(positive) else None
    }
    if label.decision:
        figures["brier_score"] = label.decision.figures(scores, positive)["brier_score"]
        figures["threshold"] = label.decision.threshold
    return figures
