"""Each task's gradients written the usual way, for one model on one batch."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedminimax.tasks import Task
from fedminimax.tasks.auc import Auc
from fedminimax.tasks.gan import Gan

Vector = list[Tensor]


class Classifier(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network = copy.deepcopy(task.model).train()
        self.primal: Vector = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.dual: Vector = []

    @property
    def z(self) -> Vector:
        return self.primal + self.dual

    def field(self, inputs: Tensor, labels: Tensor, noise: Tensor | None) -> Vector:
        return list(torch.autograd.grad(functional.cross_entropy(self.network(inputs), labels), self.primal))


class AucModel(Classifier):
    def __init__(self, task: Auc) -> None:
        super().__init__(task)
        self.p, self.is_positive = task.p, task.is_positive.float()
        self.a, self.b, self.alpha = (nn.Parameter(torch.zeros(1, device=task.device)) for _ in range(3))
        self.primal += [self.a, self.b]
        self.dual = [self.alpha]

    def field(self, inputs: Tensor, labels: Tensor, noise: Tensor | None) -> Vector:
        p, s, positive = self.p, self.network(inputs).softmax(1)[:, 1], self.is_positive[labels]
        pos, neg = (1 - p) * positive, p * (1 - positive)
        losses = pos * (s - self.a) ** 2 + neg * (s - self.b) ** 2 + 2 * (1 + self.alpha) * s * (neg - pos)
        *primal, dual = torch.autograd.grad(losses.mean() - p * (1 - p) * self.alpha**2, self.z)
        return [*primal, -dual]


class GanModel(Classifier):
    """Takes the two players' gradients separately."""

    def __init__(self, task: Gan) -> None:
        super().__init__(task)
        self.primal, self.dual = ([*self.network[name].parameters()] for name in ("generator", "discriminator"))

    def field(self, inputs: Tensor, labels: Tensor, noise: Tensor | None) -> Vector:
        generator, discriminator = self.network["generator"], self.network["discriminator"]
        with torch.no_grad():
            fakes = generator(noise)
        judged = functional.softplus(-discriminator(inputs)).mean() + functional.softplus(discriminator(fakes)).mean()
        dual = torch.autograd.grad(judged, self.dual)
        primal = torch.autograd.grad(functional.softplus(-discriminator(generator(noise))).mean(), self.primal)
        return [*primal, *dual]


def plain_model(task: Task) -> Classifier:
    return AucModel(task) if isinstance(task, Auc) else GanModel(task) if isinstance(task, Gan) else Classifier(task)
