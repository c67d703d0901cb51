"""Whether some rows' labels seem to be coded otherwise than those that a model has learnt, as if reversed."""

from collections.abc import Mapping
from typing import Any

from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import has_both
from fedminimax.metrics.clustered import auc_interval

HIGHEST_AUC, FEWEST_OF_A_SIDE = 0.4, 5


def reversal(label: str, scores: BinaryScores) -> str:
    """Return a warning if the model clearly ranks the negatives above the positives."""
    positive = scores.positive
    if not has_both(positive) or min(positive.sum(), (~positive).sum()) < FEWEST_OF_A_SIDE:
        return ""
    auc = scores.roc().auc
    _, highest = auc_interval(scores.logits, positive, scores.groups) or (auc, auc)
    if auc > HIGHEST_AUC or highest >= 0.5:
        return ""
    return (
        f"{label} seems reversed here: the model's AUC on this site's rows is {auc:.2f}, so rows that would be "
        "positive elsewhere are negative. Check how the site codes it. --recode COLUMN:0=1,1=0 trades two values."
    )


def at_chance(report: Mapping[str, Any]) -> list[str]:
    """A site's few test rows seldom show clearly that a model is good, so only an AUC of a half or less is named."""
    auc = report.get("test", {}).get("auc")
    if auc is None or auc > 0.5:
        return []
    return [f"the model's AUC on this site's test rows is {auc:.3f}, which is no better than chance."]
