"""A network that is robust to one perturbation δ, added to every sample (Deng, Mahdavi, AISTATS 2021).

min over the network, max over δ:  loss(network(input + δ), label) − λ·‖δ‖²
"""

import torch
from torch import Tensor, nn

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.config.settings import adapted
from fedminimax.data import Dataset
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.scoring import as_rows, predict, rows_per_pass
from fedminimax.tasks.task import Batch, Evaluation, Losses, Point

ATTACK_STEPS, ATTACK_RATE = 20, 1.0


class Robust(Classify):
    settings = (*Classify.settings, "dual_lr", "perturbation_penalty")

    def __init__(self, config: Config, dataset: Dataset) -> None:
        if "dual_lr" not in config.given and config.dual_lr * config.perturbation_penalty > 0.5:
            # The penalty alone makes δ swing ever wider at a rate above 1/λ.
            config = adapted(config, dual_lr=0.5 / config.perturbation_penalty)
        super().__init__(config, dataset)
        self.penalty = config.perturbation_penalty
        self.delta = nn.Parameter(torch.zeros(dataset.train.shape))
        self.dual = {"delta": self.delta}
        self.summary += f", λ = {self.penalty:g}"

    def losses(self, point: Point, batch: Batch) -> Losses:
        delta = point["delta"].unsqueeze(1)
        outputs = as_rows(point.run("network", batch.inputs + delta), batch.labels)
        return Losses(
            self.loss(outputs, self.target_of[batch.labels]) - self.penalty * delta.flatten(2).square().sum(2)
        )

    def evaluate(self, communicator: Communicator) -> Evaluation:
        clean, delta = super().evaluate(communicator), self.attack(communicator)
        attacked = self.measure(predict(self.model, self.dataset.test, communicator, shift=delta))
        robust_loss = attacked["test_loss"] - self.penalty * delta.square().sum().item()
        metrics = {"robust_accuracy": attacked["accuracy"], "robust_loss": robust_loss, **clean.metrics}
        return Evaluation(metrics, collapse=clean.collapse)

    @torch.enable_grad()
    def attack(self, communicator: Communicator) -> Tensor:
        """Gradient ascent on the whole test set. It starts at zero, so that its strength is the same for every run."""
        test, delta = self.dataset.test, torch.zeros_like(self.delta, requires_grad=True)
        for _ in range(ATTACK_STEPS):
            slope = torch.zeros_like(delta)
            for rows in communicator.my_pieces(len(test), rows_per_pass(test)):
                outputs = as_rows(self.model(test.inputs(rows).to(delta.dtype) + delta), test.labels[rows])
                slope += torch.autograd.grad(self.loss(outputs, self.target_of[test.labels[rows]]).sum(), delta)[0]
            delta.data += ATTACK_RATE * (communicator.sum(slope) / len(test) - 2 * self.penalty * delta.data)
        return delta.detach()
