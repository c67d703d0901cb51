"""Several labels at once: the network has a logit for each, and a row counts only for those that it is marked for."""

import math
import re
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedminimax.data import Dataset, Samples
from fedminimax.data.labels import UNKNOWN
from fedminimax.errors import InputError, OneClassError
from fedminimax.metrics.accumulators import BinaryScores

Loss = Callable[[Tensor, Tensor], Tensor]


class MultiLabel:
    def __init__(self, dataset: Dataset) -> None:
        assert dataset.multilabel is not None
        self.names = list(dataset.multilabel)
        marks = torch.tensor(list(dataset.multilabel.values()), device=dataset.train.device).T
        # [classes, labels], each 1, 0 or UNKNOWN. After the data's classes come their opposites, which it may lack.
        self.marks = torch.cat([marks, marks.where(marks == UNKNOWN, 1 - marks)])
        # [labels, 2]: the negative and the positive training rows.
        self.counts = torch.tensor(dataset.label_counts(), device=marks.device)
        # Each label's positive share of the training rows that are marked for it.
        self.shares = self.counts[:, 1] / self.counts.sum(1)
        if lacking := self._one_sided(dataset.train):
            name, kind = lacking[0]
            raise OneClassError(
                f"no training row is {kind} for the label {name!r}; blank and −1 count as unknown. Write 1 and 0, "
                "or leave it out of --label."
            )
        self.warnings = [
            f"no {part} row is {kind} for {name!r}, so the {part} AUC is the mean over the other labels."
            for part, samples in (("test", dataset.test), ("validation", dataset.validation))
            for name, kind in (self._one_sided(samples) if samples else ())
        ]
        words = [re.sub(r"[^\w.@-]+", "_", name) for name in self.names]
        distinct = len(set(words)) == len(words)
        self.metrics = [f"auc_{word}" if distinct else f"auc_{place}_{word}" for place, word in enumerate(words, 1)]

    def __len__(self) -> int:
        return len(self.names)

    def shares_under(self, class_shares: Tensor) -> Tensor:
        """`shares`, were the classes as common as this."""
        marks = self.marks[: len(class_shares)]
        return (class_shares @ (marks == 1).double() / (class_shares @ (marks != UNKNOWN).double())).float()

    def flipped(self, labels: Tensor) -> Tensor:
        return labels + len(self.marks) // 2

    def logits(self, outputs: Tensor) -> Tensor:
        if outputs.shape[-1] != len(self):
            raise InputError(
                f"--model gives {outputs.shape[-1]} outputs for {len(self)} labels. End it with `outputs` units."
            )
        return outputs

    def each(self, loss: Loss) -> Loss:
        """A loss for one logit, as its mean over the labels."""
        return lambda outputs, marks: masked_mean(loss(self.logits(outputs)[..., None], marks.clamp(min=0)), marks)

    def aucs(self, scores: Sequence[BinaryScores]) -> dict[str, float]:
        """The macro AUC and then each label's, NaN where undefined."""
        aucs = {metric: each.roc().auc for metric, each in zip(self.metrics, scores, strict=True)}
        defined = [auc for auc in aucs.values() if not math.isnan(auc)]
        return {"auc": statistics.fmean(defined or [math.nan]), **aucs}

    def _one_sided(self, samples: Samples) -> list[tuple[str, str]]:
        marks = self.marks[samples.class_counts(len(self.marks)) > 0]
        lacking = {kind: (~(marks == mark).any(0)).tolist() for kind, mark in (("positive", 1), ("negative", 0))}
        return [(name, kind) for place, name in enumerate(self.names) for kind in lacking if lacking[kind][place]]


def masked_mean(losses: Tensor, marks: Tensor) -> Tensor:
    """Over the labels, an unknown one adding nothing. Nothing is divided by a count within the batch."""
    return (losses * (marks != UNKNOWN)).mean(-1)
