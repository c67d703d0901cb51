"""Whether a model is any better than knowing nothing. Each function says how it falls short, or nothing."""

import math
from collections.abc import Mapping
from typing import Any

# Under privacy noise, an interval that reaches higher shows the noise, and not that the model has failed.
HIGHEST_POOR_AUC = 0.6


def against_chance(report: Mapping[str, Any]) -> str:
    """By the AUC of each label in the report. One that is clearly above 0.5 is enough."""
    defined = [test for test in _of_each_label(report) if test["auc"] is not None]
    if not defined or any((test["auc_interval"] or [test["auc"]])[0] > 0.5 for test in defined):
        return ""
    auc = report["test"]["auc"]
    return f"its test AUC of {auc:.3f} is {'not clearly' if auc > 0.5 else 'no'} better than chance"


def against_chance_under_noise(report: Mapping[str, Any]) -> str:
    intervals = [test["auc_interval"] for test in _of_each_label(report)] if "test" in report else []
    if not intervals or not all(each and each[0] <= 0.5 and each[1] < HIGHEST_POOR_AUC for each in intervals):
        return ""
    return f"its test AUC of {report['test']['auc']:.3f} is not clearly better than chance"


def against_majority(metric: str, accuracy: float, majority_share: float, rows: float) -> str:
    """`rows` is the number of independent rows that the test set is worth."""
    if accuracy > majority_share + math.sqrt(majority_share * (1 - majority_share) / rows):  # One standard error.
        return ""
    return f"its {metric} of {accuracy:.3f} is no better than always saying the commonest class ({majority_share:.3f})"


def against_start(metric: str, first: Mapping[str, float], final: Mapping[str, float], higher_is_better: bool) -> str:
    if metric not in first:
        return ""
    gain = (final[metric] - first[metric]) * (1 if higher_is_better else -1)
    if gain == 0:
        return f"its {metric} is still the {final[metric]:.4g} that it began with"
    return f"its {metric} of {final[metric]:.4g} is no better than in round 0" if gain < 0 else ""


def _of_each_label(report: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [each["test"] for each in report["labels"].values()] if "labels" in report else [report["test"]]
