"""A network that is robust to one perturbation δ, added to every sample (Deng, Mahdavi, AISTATS 2021).

min over the network, max over δ:  loss(network(input + δ), label) − λ·‖δ‖²
"""

import torch
from torch import Tensor, nn

from fedminimax.config import Config
from fedminimax.data import Dataset, Samples
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.scoring import as_rows, predict, rows_per_pass
from fedminimax.tasks.task import Batch, Evaluation, Losses, Point

ATTACK_STEPS, ATTACK_RATE = 20, 1.0


class Robust(Classify):
    settings = (*Classify.settings, "dual_lr", "perturbation_penalty")
    accuracy_metric = "robust_accuracy"

    def __init__(self, config: Config, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.penalty = config.perturbation_penalty
        self.delta = nn.Parameter(torch.zeros(dataset.train.shape))
        self.dual = {"delta": self.delta}
        self.summary += f", λ = {self.penalty:g}"

    def dual_rate(self, primal_rate: float) -> float:
        """A cheap δ has no best response, and must not outrun the network. A dear one swings at a rate above 1/λ."""
        penalty = max(self.penalty, 1e-3)
        return min(20 * penalty, 0.5 / penalty)

    def losses(self, point: Point, batch: Batch) -> Losses:
        delta = point["delta"].unsqueeze(1)
        outputs = as_rows(point.run("network", batch.inputs + delta), batch.labels)
        return Losses(
            self.loss(outputs, self.target_of[batch.labels]) - self.penalty * delta.flatten(2).square().sum(2)
        )

    def evaluate(self, samples: Samples) -> Evaluation:
        clean, delta = super().evaluate(samples), self.attack(samples)
        attacked = self.measure(predict(self.model, samples, self.communicator, shift=delta), samples)
        robust_loss = attacked["test_loss"] - self.penalty * delta.square().sum().item()
        metrics = {"robust_accuracy": attacked["accuracy"], "robust_loss": robust_loss, **clean.metrics}
        return Evaluation(metrics, collapse=clean.collapse, undefined=clean.undefined)

    @torch.enable_grad()
    def attack(self, samples: Samples) -> Tensor:
        """Gradient ascent on all the samples. It starts at zero, so that its strength is the same for every run."""
        communicator, delta = self.communicator, torch.zeros_like(self.delta, requires_grad=True)
        for _ in range(ATTACK_STEPS):
            slope = torch.zeros_like(delta)
            for rows in communicator.my_pieces(len(samples), rows_per_pass(samples)):
                outputs = as_rows(self.model(samples.inputs(rows).to(delta.dtype) + delta), samples.labels[rows])
                slope += torch.autograd.grad(self.loss(outputs, self.target_of[samples.labels[rows]]).sum(), delta)[0]
            delta.data += ATTACK_RATE * (communicator.sum(slope) / len(samples) - 2 * self.penalty * delta.data)
        return delta.detach()
