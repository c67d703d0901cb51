"""Domain-adversarial training (Ganin et al., 2016): python examples/domain_adversarial.py

Two clients hold labelled digits. Two others hold faded ones on a ramp of light, with no labels. The test has those.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from fedminimax import Batch, Config, Evaluation, Losses, Point, Samples, Task, train


def two_domains() -> dict[str, object]:
    pixels, digits = map(torch.from_numpy, load_digits(return_X_y=True))
    x, order = pixels.float() / 16, torch.randperm(len(digits), generator=torch.Generator().manual_seed(0))
    faded = 0.7 * x + torch.linspace(0, 1, 8).repeat(8)
    first, second, third, fourth, test = order.chunk(5)
    sources = {"source 1": (x[first], digits[first]), "source 2": (x[second], digits[second])}
    targets = {"target 1": (faded[third],), "target 2": (faded[fourth],)}
    return {"train": sources | targets, "test": (faded[test], digits[test])}


class DomainAdversarial(Task):
    def __init__(self, config: Config, dataset: object, weight: float = 0.3) -> None:
        super().__init__(config, dataset)
        features, head = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), nn.Linear(64, 10)
        self.model, self.weight = nn.Sequential(features, head), weight
        self.primal = {"features": features, "head": head}
        self.dual = {"critic": nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))}

    def losses(self, point: Point, batch: Batch) -> Losses:
        features, is_target = point.run("features", batch.inputs), (batch.labels < 0).float()
        logits: Tensor = point.run("head", features).transpose(1, 2)
        label_loss = cross_entropy(logits, batch.labels, ignore_index=-1, reduction="none")
        guesses = point.run("critic", features).squeeze(-1)
        domain_loss = binary_cross_entropy_with_logits(guesses, is_target, reduction="none")
        return Losses(label_loss - self.weight * domain_loss, domain_loss, logged={"domain_loss": domain_loss})

    def evaluate(self, samples: Samples) -> Evaluation:
        right = self.outputs(self.model, samples).argmax(1) == samples.labels
        return Evaluation({"accuracy": right.double().mean().item()})


def accuracy(weight: float, **settings: object) -> float:
    common = {"task": DomainAdversarial, "dataset": two_domains(), "algorithm": "FedMM", "rounds": 150, "quiet": True}
    return train(Config(**common | settings, task_args={"weight": weight})).metrics[-1]["accuracy"]


if __name__ == "__main__":
    print(f"On the target: {accuracy(0):.3f} from the source alone, and {accuracy(0.3):.3f} with the adversary.")
