"""One label's scores, and what a report says of them."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedminimax.metrics.binary import (
    Decision,
    Flags,
    Roc,
    Scores,
    average_precision,
    calibration_bins,
    has_both,
    roc_curve,
)
from fedminimax.metrics.clustered import GroupNumbers, auc_interval

Figures = dict[str, Any]

FEWEST_FOR_CURVES = 100


@dataclass
class BinaryScores:
    """The logits of the rows that are marked for one label, and which of those rows are positive."""

    logits: Scores = field(default_factory=lambda: np.empty(0))
    positive: Flags = field(default_factory=lambda: np.empty(0, bool))
    # Each row's group, such as its patient, where that is known. Rows that come from elsewhere bring none.
    groups: GroupNumbers = None

    @classmethod
    def of_counts(cls, logits: Scores, counts: NDArray[Any]) -> Self:
        """`counts` has the negative and the positive rows at each of `logits`."""
        whole = counts.astype(np.int64)
        return cls(np.repeat(np.tile(logits, 2), whole.flatten()), np.repeat([False, True], whole.sum(1)))

    @classmethod
    def joined(cls, parts: Sequence["BinaryScores"]) -> Self:
        return cls(np.concatenate([each.logits for each in parts]), np.concatenate([each.positive for each in parts]))

    def of(self, rows: Flags | NDArray[np.int64]) -> "BinaryScores":
        return BinaryScores(self.logits[rows], self.positive[rows], None if self.groups is None else self.groups[rows])

    def compute(self, decision: Decision | None = None) -> Figures:
        """Over one class, the AUC and average precision are undefined: None."""
        logits, positive, is_ranked = self.logits, self.positive, has_both(self.positive)
        return {
            "rows": len(positive),
            "positives": int(positive.sum()),
            **({} if self.groups is None else {"groups": len(np.unique(self.groups))}),
            "auc": self.roc().auc if is_ranked else None,
            "auc_interval": auc_interval(logits, positive, self.groups) if is_ranked else None,
            "average_precision": self.average_precision() if is_ranked else None,
            **(decision.figures(logits, positive) if decision else {}),
        }

    def roc(self) -> Roc:
        return roc_curve(self.logits, self.positive)

    def accuracy(self, cut: float) -> float:
        """Return the share of the rows whose logit is on the right side of the cut."""
        return float(np.mean((self.logits > cut) == self.positive)) if len(self.positive) else math.nan

    def average_precision(self) -> float:
        return average_precision(self.logits, self.positive) if has_both(self.positive) else math.nan

    def recall_at(self, max_fpr: float) -> float:
        return float(self.roc().sensitivity_at(1 - max_fpr)) if has_both(self.positive) else math.nan

    def curves(self, decision: Decision | None) -> Figures:
        """Some points of the ROC curve, and the mean probability and positive share of each tenth of the rows."""
        if len(self.positive) < FEWEST_FOR_CURVES or not has_both(self.positive):
            return {}
        roc, rates = self.roc(), np.linspace(0, 1, 21) ** 2
        found = {"roc": [[round(rate, 4), float(roc.sensitivity_at(1 - rate))] for rate in rates.tolist()]}
        if decision:
            bins = calibration_bins(decision.probability(self.logits), self.positive)
            found["calibration"] = [[predicted, observed] for predicted, observed, _ in bins]
        return {"curves": found}

    def fitted(self, max_fpr: float = 0) -> Decision | None:
        return Decision.fitted(self.logits, self.positive, max_fpr) if has_both(self.positive) else None


def label_report(test: Figures, decision: Decision | None, clients: Mapping[str, Figures]) -> Figures:
    """What report.json says of one label."""
    is_fitted = decision is not None and decision != Decision(threshold=decision.threshold)
    calibration = {"threshold": decision and decision.threshold, "calibrated": is_fitted}
    return {"test": test, **calibration, "clients": dict(clients), "worst_client": _worst(clients)}


def multilabel_report(labels: Mapping[str, Figures], test_rows: int) -> Figures:
    """From each label's report."""
    reports = list(labels.values())
    names = sorted({name for report in reports for name in report["clients"]})
    clients = {name: _macro([each["clients"][name] for each in reports if name in each["clients"]]) for name in names}
    return {
        "test": {"rows": test_rows, **_macro([report["test"] for report in reports])},
        "clients": clients,
        "worst_client": _worst(clients),
        "labels": dict(labels),
    }


def _worst(clients: Mapping[str, Figures]) -> str | None:
    ranked = [name for name in clients if clients[name]["auc"] is not None]
    return min(ranked, key=lambda name: clients[name]["auc"], default=None)


def _macro(labels: list[Figures]) -> dict[str, float | None]:
    """The means over the labels for which they are defined."""
    defined = [figures for figures in labels if figures["auc"] is not None]
    return {
        name: statistics.fmean(figures[name] for figures in defined) if defined else None
        for name in ("auc", "average_precision")
    }
