"""Classification: a game with no dual player."""

from typing import ClassVar

import torch
from torch import Tensor

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.data import Dataset
from fedminimax.errors import InputError
from fedminimax.models.building import build_classifier
from fedminimax.tasks.scoring import as_rows, constant_outputs, positive_classes, predict
from fedminimax.tasks.task import LEARNING_SETTINGS, Batch, Evaluation, Losses, Point, Task


class Classify(Task):
    settings: ClassVar[tuple[str, ...]] = (*LEARNING_SETTINGS, "positive", "loss", "quantize")
    loss_names = ("cross_entropy", "squared_error")

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        if config.positive:
            self.target_of = positive_classes(dataset, config.positive).long()
        else:
            self.target_of = torch.arange(len(dataset.classes), device=self.device)
        classes = int(self.target_of.max()) + 1
        if classes < 2:
            raise InputError(f"every label is {dataset.classes[0]}, and classification needs two classes. Check y.")
        self.loss = {"cross_entropy": cross_entropy, "squared_error": squared_error}[config.loss]
        self.model = build_classifier(config, dataset.train.inputs(slice(0, 2)), classes)
        self.primal, self.dual = {"network": self.model}, {}
        self.summary = f"{classes} classes, {config.loss.replace('_', ' ')}"

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs = as_rows(point.run("network", batch.inputs), batch.labels)
        return Losses(self.loss(outputs, self.target_of[batch.labels]))

    def evaluate(self, communicator: Communicator) -> Evaluation:
        outputs = predict(self.model, self.dataset.test, communicator)
        return Evaluation(self.measure(outputs), collapse=constant_outputs(outputs) or _one_class(outputs))

    def measure(self, outputs: Tensor) -> dict[str, float]:
        targets = self.target_of[self.dataset.test.labels]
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
