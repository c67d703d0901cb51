"""The baseline: AUC training written the usual way, with one resident model that visits one client at a time.

It keeps the data in memory, updates in place with PyTorch's multi-tensor kernels, and uses the trainer's cohorts
and batches, so that the two must end at the same weights.
"""

import copy

import torch
from torch import Tensor, nn

from fedminimax.assembly import Parts
from fedminimax.federation import sampling
from fedminimax.tasks.auc import Auc

Vector = list[Tensor]


class AucModel(nn.Module):
    def __init__(self, network: nn.Module, p: float) -> None:
        super().__init__()
        self.network, self.p = copy.deepcopy(network).train(), p
        self.a, self.b, self.alpha = (nn.Parameter(torch.zeros(1)) for _ in range(3))
        self.z = [*self.network.parameters(), self.a, self.b, self.alpha]

    def field(self, inputs: Tensor, positive: Tensor) -> Vector:
        p, s = self.p, self.network(inputs).softmax(1)[:, 1]
        pos, neg = (1 - p) * positive, p * (1 - positive)
        losses = pos * (s - self.a) ** 2 + neg * (s - self.b) ** 2 + 2 * (1 + self.alpha) * s * (neg - pos)
        *primal, dual = torch.autograd.grad(losses.mean() - p * (1 - p) * self.alpha**2, self.z)
        return [*primal, -dual]


class PlainLoop:
    def __init__(self, parts: Parts) -> None:
        task = parts.task
        assert isinstance(task, Auc)
        self.config, self.partition = parts.config, parts.partition
        self.inputs = task.dataset.train.inputs(slice(None))
        self.positive = task.is_positive[task.dataset.train.labels].float()
        self.server, self.client = AucModel(task.model, task.p), AucModel(task.model, task.p)
        self.rates = [self.config.primal_lr] * (len(self.server.z) - 1) + [self.config.dual_lr]
        self.variate = self.zeros()
        self.variates: dict[int, Vector] = {}
        self.round = 0

    def play_round(self) -> None:
        {"CODASCA": self.codasca, "CDMA_ONE": self.cdma_one}[self.config.algorithm]()
        self.round += 1

    def codasca(self) -> None:
        cohort, update, variate_change = self.cohort("train 1"), self.zeros(), self.zeros()
        for client in cohort:
            own = self.variates.get(client) or self.zeros()
            moved = self.train(client, torch._foreach_sub(self.variate, own), against_start=False)
            change = torch._foreach_div(moved, [-self.config.local_steps * rate for rate in self.rates])
            torch._foreach_sub_(change, self.variate)
            self.variates[client] = torch._foreach_add(own, change)
            torch._foreach_add_(variate_change, change)
            torch._foreach_add_(update, moved)
        torch._foreach_add_(self.variate, variate_change, alpha=1 / self.config.clients)
        self.server_step(update, len(cohort))

    def cdma_one(self) -> None:
        cohort, mean_field, update = self.cohort("collect 1"), self.zeros(), self.zeros()
        for client in cohort:
            rows = torch.from_numpy(self.partition[client])
            field = self.server.field(self.inputs[rows], self.positive[rows])
            torch._foreach_add_(mean_field, field, alpha=1 / len(cohort))
        cohort = self.cohort("train 1")
        for client in cohort:
            torch._foreach_add_(update, self.train(client, mean_field, against_start=True))
        self.server_step(update, len(cohort))

    def train(self, client: int, correction: Vector, against_start: bool) -> Vector:
        config, z = self.config, self.client.z
        with torch.no_grad():
            torch._foreach_copy_(z, self.server.z)
        place = (self.round, "train 1", client)
        plan = sampling.batch_rows(self.partition[client], config.local_steps, config.batch_size, config.seed, place)
        for rows in torch.tensor(plan):
            inputs, positive = self.inputs[rows], self.positive[rows]
            direction = self.client.field(inputs, positive)
            if against_start:
                torch._foreach_sub_(direction, self.server.field(inputs, positive))
            with torch.no_grad():
                torch._foreach_add_(direction, correction)
                torch._foreach_sub_(z[:-1], direction[:-1], alpha=config.primal_lr)
                z[-1].sub_(direction[-1], alpha=config.dual_lr)
        with torch.no_grad():
            return list(torch._foreach_sub(z, self.server.z))

    @torch.no_grad()
    def server_step(self, update: Vector, clients: int) -> None:
        torch._foreach_add_(self.server.z, update, alpha=self.config.server_lr / clients)

    def cohort(self, phase: str) -> list[int]:
        return sampling.cohort(self.config, self.round, phase).tolist()

    def zeros(self) -> Vector:
        return [torch.zeros_like(parameter) for parameter in self.server.z]

    def flat(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.server.z).detach()
