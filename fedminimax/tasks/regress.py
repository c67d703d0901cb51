"""Regression: a game with no dual player.

The network learns the targets less their mean, over their deviation, so that no rate depends on their units. The loss
is half the squared error, or Huber's with a threshold of one deviation.
Figures and predictions are in the targets' own units.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from fedminimax.config import Config
from fedminimax.data import Dataset, Samples
from fedminimax.statistics.mean import CLEAR_OF_THE_BOUND, Mean
from fedminimax.statistics.statistic import Scored, Statistics, Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.scoring import as_rows, constant_outputs
from fedminimax.tasks.task import FEWEST_OF_A_SIDE, LEARNING_SETTINGS, Losses, LossScale, Point, Task

# A private run counts an error or a target as no further out than so many deviations of the training targets.
CAP = 3
# The names of the statistics, which a private run shows with their bounds.
ERRORS, SQUARED_ERRORS = "errors in deviations of the target", "their squares"
TARGETS, SQUARED_TARGETS = "standardised targets", "the squares of those"
# Held-out targets that vary less than this, in those units, are all the same.
LEAST_VARIANCE = 1e-9
# Under noise of a larger deviation, R² is undefined.
MOST_NOISE_ON_R2 = 0.1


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

    def scored(self, outputs: Tensor, samples: Samples) -> Scored:
        estimates = outputs * self.deviation + self.mean
        return Scored(estimates.view_as(samples.targets), samples.targets, samples)

    def held_out_statistics(self) -> Statistics:
        def mean_of(function: Callable[[Tensor, Tensor], Tensor], *bounds: float) -> Mean:
            """`function` takes the scaled errors and targets, with a column for each target."""

            def numbers(estimates: Tensor, targets: Tensor) -> Tensor:
                return function(self._scaled(estimates) - self._scaled(targets), self._scaled(targets))

            return Mean(numbers, bounds=(bounds[0], bounds[1]), columns=len(self.mean))

        def losses(estimates: Tensor, targets: Tensor) -> Tensor:
            return self._loss(self._scaled(estimates), targets.reshape(len(targets), -1).double())

        return {
            ERRORS: mean_of(lambda errors, _: errors.abs(), 0, CAP),
            SQUARED_ERRORS: mean_of(lambda errors, _: errors.square(), 0, CAP**2),
            TARGETS: mean_of(lambda _, targets: targets, -CAP, CAP),
            SQUARED_TARGETS: mean_of(lambda _, targets: targets.square(), 0, CAP**2),
            "test_loss": Mean(losses),
        }

    def metrics_from(self, values: Values) -> dict[str, float]:
        deviation, squared = self.deviation.cpu().numpy(), values[SQUARED_ERRORS]
        variance = values[SQUARED_TARGETS].means - np.square(values[TARGETS].means)
        is_clear = (squared.means >= CLEAR_OF_THE_BOUND * squared.noise).all()
        has_r2 = (variance > max(LEAST_VARIANCE, squared.noise / MOST_NOISE_ON_R2)).all()
        metrics = {
            "rms_error": math.sqrt(np.mean(squared.means * deviation**2)) if is_clear else math.nan,
            "absolute_error": float(np.mean(values[ERRORS].means * deviation)),
            "r2": float(np.mean(1 - squared.means / variance)) if has_r2 else math.nan,
        }
        return metrics | ({"test_loss": values["test_loss"].mean} if "test_loss" in values else {})

    def collapse(self, rows: Scored) -> str:
        return constant_outputs(self._scaled(rows.outputs))

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return f"its R² of {final['r2']:.3f} is no better than always saying the mean" if final["r2"] <= 0 else ""

    def can_choose(self) -> bool:
        """Each row's error tells more than a right or wrong answer does."""
        return sum(map(len, self.validating_splits)) >= FEWEST_OF_A_SIDE

    def _scaled(self, targets: Tensor) -> Tensor:
        return (targets.reshape(len(targets), -1).double() - self.mean) / self.deviation

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        scaled = ((targets - self.mean) / self.deviation).to(outputs.dtype)
        if self.config.loss == "huber":
            return functional.huber_loss(outputs, scaled, reduction="none").mean(-1)
        return (outputs - scaled).square().mean(-1) / 2
