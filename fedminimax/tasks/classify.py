"""Classification: a game with no dual player."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.data_kinds import TABULAR, kind_of
from fedminimax.config.settings import adapted
from fedminimax.data import Dataset, Samples
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Decision
from fedminimax.tasks.scoring import as_rows, constant_outputs, positive_classes, rarest_class
from fedminimax.tasks.task import LEARNING_SETTINGS, Batch, Evaluation, Losses, Point
from fedminimax.tasks.two_classes import TwoClasses


class Classify(TwoClasses):
    settings: ClassVar[tuple[str, ...]] = (*LEARNING_SETTINGS, "positive", "loss", "quantize")
    loss_names = ("cross_entropy", "squared_error")
    uncalibrated = Decision()

    def __init__(self, config: Config, dataset: Dataset) -> None:
        by_default = not config.positive and len(dataset.classes) == 2 and kind_of(config.dataset) in TABULAR
        config = adapted(config, positive=rarest_class(dataset)) if by_default else config
        super().__init__(config, dataset)
        if config.positive:
            self.target_of = positive_classes(dataset, config.positive).long()
        else:
            self.target_of = torch.arange(len(dataset.classes), device=self.device)
        classes = int(self.target_of.max()) + 1
        if classes < 2:
            raise InputError(f"every label is {dataset.classes[0]}, and classification needs two classes. Check y.")
        self.loss = {"cross_entropy": cross_entropy, "squared_error": squared_error}[config.loss]
        self.model = self.classifier(classes)
        self.is_positive = self.target_of.bool() if classes == 2 else None
        self.primal, self.dual = {"network": self.model}, {}
        self.summary = f"{classes} classes, {config.loss.replace('_', ' ')}"
        if by_default:
            self.summary += f", positive label {config.positive[0]} (the rarer; --positive changes it)"

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs = as_rows(point.run("network", batch.inputs), batch.labels)
        return Losses(self.loss(outputs, self.target_of[batch.labels]))

    def evaluate(self, samples: Samples) -> Evaluation:
        outputs = self.outputs(self.model, samples)
        metrics = self.measure(outputs, samples)
        if outputs.shape[-1] > 5 and self.is_positive is None:
            among_best = outputs.topk(5).indices == self.target_of[samples.labels][:, None]
            metrics["top5_accuracy"] = among_best.any(1).double().mean().item()
        return Evaluation(metrics, collapse=constant_outputs(outputs) or _one_class(outputs))

    def merit(self, evaluation: Evaluation) -> float:
        # Where positives are rare, accuracy sits at the majority's share while the model learns.
        by_loss = self.is_positive is not None and not self.dual
        return -evaluation.metrics.get("val_loss", math.nan) if by_loss else super().merit(evaluation)

    def measure(self, outputs: Tensor, samples: Samples) -> dict[str, float]:
        targets = self.target_of[samples.labels]
        accuracy = (_per_class(outputs).argmax(-1) == targets).double().mean().item()
        return {"accuracy": accuracy, "test_loss": self.loss(outputs, targets).mean().item()}


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    return -_per_class(outputs).log_softmax(-1).gather(-1, targets.unsqueeze(-1)).squeeze(-1)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Between the softmax and the one-hot target, summed over classes; (sigmoid − target)² for a single output."""
    if outputs.shape[-1] == 1:
        return (outputs.squeeze(-1).sigmoid() - targets).square()
    one_hot = torch.zeros_like(outputs).scatter_(-1, targets.unsqueeze(-1), 1)
    return (outputs.softmax(-1) - one_hot).square().sum(-1)


def _one_class(outputs: Tensor) -> str:
    certain = _per_class(outputs).softmax(-1).amin(0).max() > 0.99
    return "the network is certain of one class for every test sample" if certain else ""


def _per_class(outputs: Tensor) -> Tensor:
    """A single output is the second class's logit against zero."""
    return torch.cat([torch.zeros_like(outputs), outputs], -1) if outputs.shape[-1] == 1 else outputs
