"""Regression: a game with no dual player.

The network learns the targets less their mean, over their deviation, so that no rate depends on their units. The loss
is half the squared error, or Huber's with a threshold of one deviation.
Figures and predictions are in the targets' own units.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedminimax.config import Config
from fedminimax.data import Dataset, Samples
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.scoring import as_rows, constant_outputs
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, LEARNING_SETTINGS, Evaluation, Losses, LossScale, Point, Task


class Regress(Task):
    settings = (*LEARNING_SETTINGS, "loss")
    label_kind = "number"
    loss_names = ("squared_error", "huber")
    higher_is_better, learns_labels = False, False
    directions: Mapping[str, str] = {"rms_error": "min", "absolute_error": "min", "r2": "max", "test_loss": "min"}
    loss_scale = LossScale(0.5, 0.5)

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.mean, self.deviation = self.output_scaling = dataset.target_scaling()
        self.model = self.classifier(outputs=len(self.mean), are_logits=False)
        self.primal, self.dual = {"network": self.model}, {}
        self.summary = f"{len(self.mean)} target{'s' * (len(self.mean) > 1)}, {self.config.loss.replace('_', ' ')}"

    def losses(self, point: Point, batch: Batch) -> Losses:
        outputs = as_rows(point.run("network", batch.inputs), batch.labels)
        return Losses(self._loss(outputs, as_rows(batch.targets, batch.labels)))

    def predictions(self, samples: Samples) -> tuple[Tensor, Tensor]:
        outputs = self.outputs(self.model, samples) * self.deviation + self.mean
        return outputs.view_as(samples.targets), samples.targets

    def evaluate(self, samples: Samples) -> Evaluation:
        outputs, targets = self.outputs(self.model, samples), as_rows(samples.targets, samples.labels).double()
        errors, spread = outputs * self.deviation + self.mean - targets, targets.var(0, correction=0)
        explained = (1 - errors.square().mean(0) / spread).mean() if spread.all() else torch.tensor(torch.nan)
        metrics = {"rms_error": errors.square().mean().sqrt(), "absolute_error": errors.abs().mean(), "r2": explained}
        metrics["test_loss"] = self._loss(outputs, targets).mean()
        figures = {name: value.item() for name, value in metrics.items()}
        return Evaluation(figures, collapse=constant_outputs(outputs), undefined=() if spread.all() else ("r2",))

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return f"its R² of {final['r2']:.3f} is no better than always saying the mean" if final["r2"] <= 0 else ""

    def can_choose(self) -> bool:
        """Each row's error tells more than a right or wrong answer does."""
        return len(self.dataset.validation or ()) >= FEWEST_OF_A_SIDE

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scaled = ((targets - self.mean) / self.deviation).to(outputs.dtype)
        if self.config.loss == "huber":
            return functional.huber_loss(outputs, scaled, reduction="none").mean(-1)
        return (outputs - scaled).square().mean(-1) / 2
