"""A classifier that holds out against perturbations of its inputs.

    --threat shared (Deng, Mahdavi, AISTATS 2021):  the dual player is one δ, which is added to every sample
        min over the network, max over δ:  loss(network(input + δ), label) − λ·‖δ‖²

    --threat pgd (Madry et al., ICLR 2018):  each sample gets its own δ anew, so there is no dual player
        min over the network:  max over δ of loss(network(input + δ), label)

No element of δ exceeds --radius. The shared δ has no such bound in its paper, nor here at a radius of 0.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedminimax.config import Config
from fedminimax.config.step_counts import usual_steps
from fedminimax.config.values import AUTO
from fedminimax.data import Dataset, Samples
from fedminimax.data.needs import RowNeeds
from fedminimax.errors import InputError
from fedminimax.statistics.statistic import LocalValues
from fedminimax.tasks.adversary import ATTACK_SEED, ATTACK_STEPS, RESTARTS, Attack, Box, ascent, gradient
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.scoring import as_rows, is_continuous
from fedminimax.tasks.task import Evaluation, Inspection, Losses, Point
from fedminimax.utils.randomness import stream

# While training, so many rows are attacked. The report attacks them all.
MOST_ATTACKED = 500
# Against the whole radius from the start, a network learns to ignore its input.
WARM_UP_STEPS = 400


class Robust(Classify):
    settings = (*Classify.settings, "dual_lr", "threat", "radius", "pgd_steps", "perturbation_penalty")
    directions: Mapping[str, str] = {"robust_accuracy": "max", "robust_loss": "min"}
    accuracy_metric = "robust_accuracy"

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if not is_continuous(dataset.train):
            raise InputError("--task robust needs one input of floats or pixels. Give x as such.")
        super().__init__(config, dataset)
        self.box, self.is_shared = Box.around(dataset.train, config.radius), config.threat == "shared"
        if self.box.is_image and config.radius > 1:
            radius = config.radius
            raise InputError(f"--radius is for pixels from 0 to 1. For {radius:g} of 255, give {radius / 255:.3g}.")
        self.penalty = config.perturbation_penalty
        if self.is_shared:
            self.delta = nn.Parameter(torch.zeros(dataset.train.shape))
            self.dual = {"delta": self.delta}
            self.summary += f", λ = {self.penalty:g}"
        elif config.radius:
            self.gradients_per_sample = 1 + config.pgd_steps
            if "dual_lr" in config.given and config.dual_lr != AUTO:
                self.warnings.append("--dual-lr is ignored, since --threat pgd has no dual player.")
        else:
            raise InputError("--threat pgd needs a bound on the perturbation. Give a --radius above 0.")
        if config.radius:
            self.summary += f", {config.threat} perturbation within {config.radius:g}"

    @classmethod
    def row_needs(cls, config: Config) -> RowNeeds:
        return replace(super().row_needs(config), perturbation=config.radius or 1)

    def dual_rate(self, primal_rate: float) -> float:
        """A step of 0.5/λ is δ's best response. Unbounded, a cheap δ has none, and must not outrun the network."""
        penalty = max(self.penalty, 1e-3)
        return 0.5 / penalty if self.box.radius else min(20 * penalty, 0.5 / penalty)

    @property
    def is_constrained(self) -> bool:
        return self.is_shared and self.box.radius > 0

    def project(self, variables: Mapping[str, Tensor]) -> None:
        variables["delta"].clamp_(-self.box.radius, self.box.radius)

    def losses(self, point: Point, batch: Batch) -> Losses:
        def losses_of(inputs: Tensor, track: bool = False) -> Tensor:
            return self._losses_at(point.run("network", inputs, track=track), batch.labels)

        if self.is_shared:
            delta = point["delta"].unsqueeze(1)
            cost = self.penalty * delta.flatten(2).square().sum(2)
            return Losses(losses_of(self.box.perturbed(batch.inputs, delta), track=True) - cost)
        steps_taken = (batch.place[0] + 1) * usual_steps(self.config)
        box = self.box._replace(radius=self.box.radius * min(1, steps_taken / WARM_UP_STEPS))
        start = box.radius * (2 * batch.uniform("perturbation", *batch.inputs.shape[2:]) - 1)
        steps = self.config.pgd_steps
        delta = ascent(lambda at: gradient(losses_of, box.perturbed(batch.inputs, at)), start, box, steps)
        return Losses(losses_of(box.perturbed(batch.inputs, delta), track=True))

    def evaluate(self, samples: Samples) -> Evaluation:
        clean, method = super().evaluate(samples), ""
        if self.box.radius:
            count = min(len(samples), MOST_ATTACKED)
            samples = samples.select(np.sort(stream(ATTACK_SEED, "attacked").permutation(len(samples))[:count]))
            method = f"an attack of {ATTACK_STEPS} steps from {RESTARTS} starts, on at most {MOST_ATTACKED:,} rows"
        metrics = self._under_attack(samples) | clean.metrics
        return Evaluation(metrics, collapse=clean.collapse, undefined=clean.undefined, method=method)

    def inspect(self) -> Inspection:
        test = self.dataset.test
        return Inspection({"attack": {"rows": len(test), **self._under_attack(test)}} if self.box.radius else {})

    def _under_attack(self, samples: Samples) -> dict[str, float]:
        attack = Attack(self.model, self.box, self._losses_at, self._are_wrong, samples, self.communicator)
        if not self.is_shared:
            tried = [(attack.on_each(), 0.0)]
        else:
            deltas = attack.shared() if self.box.radius else [attack.as_published(self.penalty)]
            tried = [(attack.outputs_at(delta), self.penalty * delta.square().sum().item()) for delta in deltas]
        measured = [(self._metrics_at(outputs, samples), cost) for outputs, cost in tried]
        worst, cost = min(measured, key=lambda each: each[0]["accuracy"])
        return {"robust_accuracy": worst["accuracy"], "robust_loss": worst["test_loss"] - cost}

    def _metrics_at(self, outputs: Tensor, samples: Samples) -> dict[str, float]:
        return self.metrics_from(LocalValues(self.held_out_statistics(), lambda: self.scored(outputs, samples)))

    def _losses_at(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(as_rows(outputs, labels), self.target_of[labels])

    def _are_wrong(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Of several labels no row is simply wrong, so their attack goes by the loss alone."""
        if self.labels.count > 1:
            return torch.zeros_like(labels, dtype=torch.bool)
        return ~self.is_right(outputs, self.target_of[labels])
