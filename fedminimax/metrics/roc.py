"""The ROC curve and the area under it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Roc:
    false_positive_rate: Tensor
    true_positive_rate: Tensor

    @property
    def auc(self) -> float:
        """The chance that a positive outranks a negative, a tie counting half."""
        return torch.trapezoid(self.true_positive_rate, self.false_positive_rate).item()


def roc_curve(scores: Tensor, positive: Tensor) -> Roc:
    """One point for each distinct score, so that tied samples form one straight segment."""
    scores, order = scores.cpu().sort(descending=True)
    seen = scores.unique_consecutive(return_counts=True)[1].cumsum(0)
    hits = positive.cpu()[order].cumsum(0)[seen - 1]
    false_alarms, hits = (torch.cat([counts.new_zeros(1), counts]).double() for counts in (seen - hits, hits))
    return Roc(false_alarms / false_alarms[-1], hits / hits[-1])
