"""A classifier against an adversary who weighs the classes: fedminimax --task examples/task.py:HardestClasses

min over the network, max over w in [1, most]^classes:  mean of w[label]·loss − ‖w − 1‖²/(2·classes)
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedminimax import Batch, Config, Evaluation, Losses, Point, Samples, Task


class HardestClasses(Task):
    def __init__(self, config: Config, dataset: Any, most: float = 3) -> None:  # --task-args most=5
        super().__init__(config, dataset)
        self.most = most
        self.model = self.classifier(outputs=len(dataset.classes))
        self.primal = {"network": self.model}
        self.dual = {"weights": nn.Parameter(torch.ones(len(dataset.classes)))}

    def losses(self, point: Point, batch: Batch) -> Losses:
        # Every tensor here has the clients along its first dimension.
        outputs, weights = point.run("network", batch.inputs), point["weights"]
        errors = cross_entropy(outputs.transpose(1, 2), batch.labels, reduction="none")
        return Losses(weights.gather(1, batch.labels) * errors - (weights - 1).square().mean(1, keepdim=True) / 2)

    def project(self, variables: Mapping[str, Tensor]) -> None:
        variables["weights"].clamp_(1, self.most)

    def evaluate(self, samples: Samples) -> Evaluation:
        right = (self.outputs(self.model, samples).argmax(1) == samples.labels).double()
        worst = min(right[samples.labels == label].mean().item() for label in samples.labels.unique())
        return Evaluation({"worst_accuracy": worst, "accuracy": right.mean().item()})
