"""The ROC curve and the area under it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def auc_of_counts(negatives: NDArray[Any], positives: NDArray[Any]) -> NDArray[np.float64]:
    """The chance that a positive outranks a negative, a tie counting half. It is NaN where a side has no rows.

    The last dimension holds each side's rows, or their weights, at each score from the lowest up.
    """
    outranked = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
    with np.errstate(invalid="ignore"):
        return outranked / (negatives.sum(-1) * positives.sum(-1))


@dataclass(frozen=True)
class Roc:
    """Each side's rows at each distinct score, from the lowest up. Tied rows form one straight segment."""

    negatives: NDArray[np.int64]
    positives: NDArray[np.int64]

    @property
    def auc(self) -> float:
        return float(auc_of_counts(self.negatives, self.positives))

    @property
    def false_positive_rate(self) -> NDArray[np.float64]:
        return _share_from_the_top(self.negatives)

    @property
    def true_positive_rate(self) -> NDArray[np.float64]:
        return _share_from_the_top(self.positives)


def roc_curve(scores: ArrayLike, positive: ArrayLike) -> Roc:
    distinct, places = np.unique(np.asarray(scores), return_inverse=True, equal_nan=False)
    is_positive = np.asarray(positive)
    return Roc(*(np.bincount(places[side], minlength=len(distinct)) for side in (~is_positive, is_positive)))


def _share_from_the_top(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.append(0, counts[::-1].cumsum()) / counts.sum()
