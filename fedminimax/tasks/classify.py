"""Classification: a game with no dual player."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.catalog import TABULAR
from fedminimax.config.data_kinds import kind_of
from fedminimax.data import Dataset, Samples
from fedminimax.data.labels import UNKNOWN
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.clustered import effective_rows
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.statistic import Measured, Scored, Statistics, Values
from fedminimax.tasks import shortfalls
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.scoring import as_rows, constant_outputs, default_positive
from fedminimax.tasks.task import LEARNING_SETTINGS, Evaluation, Losses, LossScale, Point
from fedminimax.tasks.two_classes import SCORES, SETTINGS_OF_SIDES, TwoClasses

# The name of the statistic from which the accuracy over several labels follows.
MARKS = "marks"


class Classify(TwoClasses):
    settings: tuple[str, ...] = (*LEARNING_SETTINGS, *SETTINGS_OF_SIDES, "loss", "quantize")
    loss_names: ClassVar[tuple[str, ...]] = ("cross_entropy", "squared_error")
    directions: Mapping[str, str] = {"accuracy": "max", "top5_accuracy": "max"}
    loss_scale: LossScale
    uncalibrated = Decision()
    # The accuracy that must beat always saying the commonest class.
    accuracy_metric: ClassVar[str] = "accuracy"

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        by_default, config = self.config.positive != config.positive, self.config
        loss = {"cross_entropy": cross_entropy, "squared_error": squared_error}[config.loss]
        self.loss, outputs = partial(self.labels.loss, loss), self.labels.outputs
        if outputs < 2:
            raise InputError(f"every label is {dataset.classes[0]}, and classification needs two classes. Check y.")
        self.model = self.classifier(outputs)
        self.primal, self.dual = {"network": self.model}, {}
        self.loss_scale = self._loss_scale()
        self.summary = f"{outputs} {self.labels.unit}, {config.loss.replace('_', ' ')}"
        if by_default:
            self.summary += f", positive label {config.positive[0]} (--positive changes it)"

    def defaults(self, config: Config, dataset: Dataset) -> dict[str, Any]:
        found = super().defaults(config, dataset)
        has_sides = kind_of(config.dataset) in TABULAR or config.imratio > 0 or self.row_needs(config).has_sides
        if has_sides and len(dataset.classes) == 2 and not (config.positive or dataset.multilabel):
            found["positive"] = default_positive(dataset)
        return found

    @property
    def is_a_descent(self) -> bool:
        """The games that build on this task only reweigh or perturb its loss."""
        return True

    def _loss_scale(self) -> LossScale:
        targets, shares, logits = self.labels.prior()
        guesses = (torch.zeros_like(logits), logits)
        losses = (shares @ self.loss(each.double().expand(len(shares), -1), targets) for each in guesses)
        # Squared error saturates, so a step that is too long leaves no gradient by which it would show.
        caution = 3 if self.config.loss == "squared_error" else 1
        return LossScale(*(float(loss) / caution for loss in losses))

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs = as_rows(point.run("network", batch.inputs), batch.labels)
        return Losses(self.loss(outputs, self.target_of[batch.labels]))

    def held_out_statistics(self) -> Statistics:
        means = {"test_loss": Mean(self.held_out_losses)}
        if self.labels.count > 1:
            means[MARKS] = Mean(_right_and_known, columns=2)
        else:
            # The scores of two classes give their accuracy too, so a private run spends nothing more on it.
            means = {"accuracy": Mean(self.is_right, bounds=None if self.labels.count else (0, 1))} | means
        if not self.labels.count and self.labels.outputs > 5:
            means["top5_accuracy"] = Mean(_is_among_the_best_five)
        return {**means, **super().held_out_statistics()}

    def metrics_from(self, values: Values) -> dict[str, float]:
        metrics = self.aucs_from(values) if self.labels.count > 1 else {}
        if MARKS in values:
            right, known = values[MARKS].totals.tolist()
            metrics["accuracy"] = right / known if known else math.nan
        elif self.labels.count == 1 and "accuracy" not in values:
            metrics = {"accuracy": values[SCORES][0].accuracy(self.cut), **self.aucs_from(values)}
        return metrics | super().metrics_from(values)

    def metrics_at_threshold(self, values: Values, validation: Measured | None) -> dict[str, float]:
        # An accuracy that is a statistic of its own has been counted at the cut, before any threshold was chosen.
        if not self.config.max_fpr or "accuracy" in values:
            return {}
        (decision,) = self.decisions_from(validation)
        return {"accuracy": values[SCORES][0].accuracy(decision.cut)} if decision else {}

    def collapse(self, rows: Scored) -> str:
        return constant_outputs(rows.outputs) or _one_class(rows.outputs, self.labels.majority_share(rows.samples))

    def is_right(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _per_class(outputs).argmax(-1) == targets

    def held_out_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets)

    def own_merit(self, evaluation: Evaluation) -> float:
        # Where positives are rare, accuracy sits at the majority's share while the model learns.
        by_loss = self.is_positive is not None and not self.dual
        return -evaluation.metrics.get("val_loss", math.nan) if by_loss else super().own_merit(evaluation)

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        if "test" in report and not self.dual and self.labels.count == 1:  # As in `own_merit`, accuracy says little.
            # A model that overfits has a higher loss than it began with, and has learnt all the same.
            no_gain = first and final["accuracy"] <= first["accuracy"]
            by_loss = shortfalls.against_start("test_loss", first, final, higher_is_better=False) if no_gain else ""
            return shortfalls.against_chance(report) or by_loss
        if "absent_sites" in report or not first:  # The commonest class may then be that of other sites' rows.
            return super().shortfall(first, final, report)
        return self.against_majority(final) or super().shortfall(first, final, report)

    def against_majority(self, final: Mapping[str, float]) -> str:
        test, metric = self.dataset.test, self.accuracy_metric
        majority_share = self.labels.majority_share(test)
        if majority_share is None or majority_share == 1:
            return ""
        return shortfalls.against_majority(metric, final[metric], majority_share, self._effective_rows(test))

    def _effective_rows(self, samples: Samples) -> float:
        if samples.is_remote or samples.groups is None:
            return len(samples)
        targets = self.target_of[samples.labels].cpu().numpy()
        return effective_rows(targets == np.bincount(targets).argmax(), samples.groups)


def _right_and_known(outputs: Tensor, marks: Tensor) -> Tensor:
    """Return how many of each row's labels the model gets right, and how many are marked at all."""
    return torch.stack([((outputs > 0) == marks).sum(1), (marks != UNKNOWN).sum(1)], dim=1)


def _is_among_the_best_five(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs.topk(5).indices == targets[:, None]).any(1)


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    return -_per_class(outputs).log_softmax(-1).gather(-1, targets.unsqueeze(-1)).squeeze(-1)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Between the softmax and the one-hot target, summed over classes; (sigmoid − target)² for a single output."""
    if outputs.shape[-1] == 1:
        return (outputs.squeeze(-1).sigmoid() - targets).square()
    one_hot = torch.zeros_like(outputs).scatter_(-1, targets.unsqueeze(-1), 1)
    return (outputs.softmax(-1) - one_hot).square().sum(-1)


def _one_class(outputs: Tensor, majority_share: float | None) -> str:
    if majority_share is None:
        return ""
    # Where the other classes are rare, a sound model too gives them small probabilities.
    certain = 1 - _per_class(outputs).softmax(-1).amin(0).max() < min(0.01, (1 - majority_share) / 10)
    return "the network is certain of one class for every test sample" if certain else ""


def _per_class(outputs: Tensor) -> Tensor:
    """A single output is the second class's logit against zero."""
    return torch.cat([torch.zeros_like(outputs), outputs], -1) if outputs.shape[-1] == 1 else outputs
