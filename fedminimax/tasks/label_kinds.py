"""The kinds of label that a classifier learns: many classes, one label with two sides, or several such labels.

A row holds the number of its class, which for several labels is their combination. A kind owns the table from that
number to the row's target, and what follows from the targets, so the tasks need not ask which kind they have.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fedminimax.data import Dataset, Samples
from fedminimax.data.labels import UNKNOWN, split_synonyms
from fedminimax.errors import InputError, OneClassError
from fedminimax.metrics.binary import Decision
from fedminimax.tasks.scoring import logit, positive_classes

Loss = Callable[..., Tensor]

# The format of the model file's `findings`.
FINDINGS_FORMAT = 1
SIDES = {"positive": 1, "negative": 0}


class Labels:
    """Each row's target is a class, and the network has an output for each. The other kinds change what differs."""

    unit = "classes"
    # How many labels are scored as positive or negative.
    count = 0
    # For each of the data's classes, whether it is positive. Only one label with two sides has this.
    is_positive: Tensor | None = None
    # The names of several labels, and the metric that has each one's AUC.
    names: Sequence[str] = ()
    metrics: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def __init__(self, dataset: Dataset, target_of: Tensor) -> None:
        self._dataset, self.target_of = dataset, target_of
        self.outputs = int(target_of.max()) + 1

    def flipped(self, labels: Tensor) -> Tensor:
        return self.outputs - 1 - labels

    def told_apart(self) -> dict[str, list[int]]:
        return {f"label {name}": [place] for place, name in enumerate(self._dataset.classes)}

    def rows_with(self, target: int, samples: Samples) -> Tensor:
        """Return how many of the samples have this target. Of several labels, each has its own count."""
        rows = samples.class_counts(len(self.target_of))
        return (rows * (self.target_of == target).movedim(0, -1)).sum(-1)

    def logits(self, outputs: Tensor) -> Tensor:
        """Return the log-odds of each label that is scored, as [..., labels]."""
        return logit(outputs)[..., None]

    def loss(self, loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss, given the `loss` of some logits and a class."""
        return loss(outputs, targets)

    def prior(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return some targets, the share of the training rows that has each, and the best logits by those alone."""
        shares = self._training_shares()
        return self.target_of, shares, self._by_target(shares).clamp(min=1e-9).log()

    def majority_share(self, samples: Samples) -> float | None:
        """Return the share of the samples that have the commonest target, if a row has only one."""
        return int(self._by_target(samples.class_counts(len(self.target_of))).max()) / len(samples)

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        """Return what a saved model says of its labels."""
        return {}

    def _training_shares(self) -> Tensor:
        counts = torch.tensor(self._dataset.label_counts(), dtype=torch.float64, device=self.target_of.device)
        return counts.flatten() / len(self._dataset.train)

    def _by_target(self, by_class: Tensor) -> Tensor:
        """Add up the classes of each target. A weighted `bincount` would too, but has no repeatable kernel on a GPU."""
        return by_class.new_zeros(self.outputs).index_add_(0, self.target_of, by_class)


class OneLabel(Labels):
    """Each row's target is 1 if its class is among the positive ones, and otherwise 0."""

    count = 1
    is_positive: Tensor

    def __init__(self, dataset: Dataset, is_positive: Tensor) -> None:
        super().__init__(dataset, is_positive.long())
        self.is_positive = is_positive
        # Tables are refused for this as they are read, unless --strict is false.
        fault = split_synonyms(dataset.classes, _places(is_positive))
        self.warnings = [fault] if fault else []

    def flipped(self, labels: Tensor) -> Tensor:
        return self.target_of.argmin().where(self.is_positive[labels], self.target_of.argmax())

    def told_apart(self) -> dict[str, list[int]]:
        return {side: _places(self.target_of == mark) for side, mark in SIDES.items()}

    def positive_share(self, class_shares: Tensor | None = None) -> float:
        """Return the positives' share of the training rows, or what it would be if the classes had these shares."""
        if class_shares is not None:
            return class_shares[self.is_positive].sum().item()
        sizes = self._dataset.class_sizes()
        return sum(itertools.compress(sizes, self.is_positive.tolist())) / sum(sizes)

    def mean_over_labels(self, loss: Loss, outputs: Tensor, targets: Tensor, *variables: Tensor) -> Tensor:
        """Return each row's `loss(logit, is positive, *variables)`. A variable has an entry for each label."""
        return loss(logit(outputs), targets.bool(), *variables)

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        decision = decisions[0]
        positive = list(itertools.compress(self._dataset.classes, self.is_positive.tolist()))
        return {"decision": {"positive": positive, **decision._asdict()}} if decision else {}


class SeveralLabels(Labels):
    """Each row's target has a mark for each label: 1, 0 or UNKNOWN. The network has a logit for each label."""

    unit = "labels"

    def __init__(self, dataset: Dataset, marks: dict[str, list[int]]) -> None:
        self._marks = torch.tensor(list(marks.values()), device=dataset.train.device).T
        # After the data's classes come their opposites, which flipped labels need and the data may lack.
        opposites = self._marks.where(self._marks == UNKNOWN, 1 - self._marks)
        super().__init__(dataset, torch.cat([self._marks, opposites]))
        self.names = list(marks)
        self.count = self.outputs = len(marks)
        if lacking := self._lacking_sides(dataset.train):
            name, side = lacking[0]
            raise OneClassError(
                f"no training row is {side} for the label {name!r}; blank and −1 count as unknown. Write 1 and 0, "
                "or leave it out of --label."
            )
        self.warnings = [
            _without_a_side(part, name, side, samples.is_remote)
            for part, samples in (("test", dataset.test), ("validation", dataset.validation))
            if samples
            for name, side in self._lacking_sides(samples)
        ]
        words = [re.sub(r"[^\w.@-]+", "_", name) for name in self.names]
        distinct = len(set(words)) == len(words)
        self.metrics = [f"auc_{word}" if distinct else f"auc_{place}_{word}" for place, word in enumerate(words, 1)]

    def flipped(self, labels: Tensor) -> Tensor:
        return labels + len(self._marks)

    def told_apart(self) -> dict[str, list[int]]:
        labels = zip(self.names, self._marks.T, strict=True)
        return {f"{name} {side}": _places(marks == mark) for name, marks in labels for side, mark in SIDES.items()}

    def positive_share(self, class_shares: Tensor | None = None) -> Tensor:
        """A label's share is that of the rows that are marked for it."""
        if class_shares is None:
            counts = torch.tensor(self._dataset.label_counts(), device=self._marks.device)
            return counts[:, 1] / counts.sum(1)
        positive, known = (self._marks == 1).double(), (self._marks != UNKNOWN).double()
        return (class_shares @ positive / (class_shares @ known)).float()

    def logits(self, outputs: Tensor) -> Tensor:
        if outputs.shape[-1] != self.count:
            raise InputError(
                f"--model gives {outputs.shape[-1]} outputs for {self.count} labels. End it with `outputs` units."
            )
        return outputs

    def mean_over_labels(self, loss: Loss, outputs: Tensor, targets: Tensor, *variables: Tensor) -> Tensor:
        """An unknown label adds nothing, and nothing is divided by a count within the batch."""
        losses = loss(self.logits(outputs), targets == 1, *(each.unsqueeze(-2) for each in variables))
        return (losses * (targets != UNKNOWN)).mean(-1)

    def loss(self, loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.mean_over_labels(lambda logits, sides: loss(logits[..., None], sides.long()), outputs, targets)

    def prior(self) -> tuple[Tensor, Tensor, Tensor]:
        """There is a target for each side of each label, with the other labels unknown."""
        places = torch.arange(2 * self.count, device=self._marks.device)[:, None]
        targets = (places % 2).where(places // 2 == torch.arange(self.count, device=places.device), UNKNOWN)
        return targets, self._training_shares(), self.positive_share().logit()

    def majority_share(self, samples: Samples) -> None:
        return None

    def facts_of(self, decisions: Sequence[Decision | None]) -> dict[str, Any]:
        fitted = (decision and decision._asdict() for decision in decisions)
        return {"findings": {"format": FINDINGS_FORMAT, "labels": dict(zip(self.names, fitted, strict=True))}}

    def _lacking_sides(self, samples: Samples) -> list[tuple[str, str]]:
        rows = {side: self.rows_with(mark, samples).tolist() for side, mark in SIDES.items()}
        return [(name, side) for place, name in enumerate(self.names) for side in SIDES if not rows[side][place]]


def labels_of(dataset: Dataset, positive: Sequence[str | int]) -> Labels:
    """Return the data's kind of label. Of two classes, the second is positive unless `positive` names the other."""
    if dataset.multilabel:
        return SeveralLabels(dataset, dataset.multilabel)
    if positive:
        return OneLabel(dataset, positive_classes(dataset, positive))
    classes = torch.arange(len(dataset.classes), device=dataset.train.device)
    return OneLabel(dataset, classes.bool()) if len(classes) == 2 else Labels(dataset, classes)


def _without_a_side(part: str, label: str, side: str, is_at_sites: bool) -> str:
    if is_at_sites:  # A site does not report a few such rows.
        return f"the sites report no {part} row that is {side} for {label!r}, so the {part} AUC may lack that label."
    return f"no {part} row is {side} for {label!r}, so the {part} AUC is the mean over the other labels."


def _places(chosen: Tensor) -> list[int]:
    return chosen.nonzero().flatten().tolist()
