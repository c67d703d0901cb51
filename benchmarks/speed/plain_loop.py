"""The baseline: federated training written the usual way, with one resident model that visits one client at a time.

It keeps the data in memory, updates in place with PyTorch's multi-tensor kernels, and uses the trainer's cohorts,
batches and noise, so that the two must end at the same weights. Clients have equal sizes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.speed.plain_models import Vector, plain_model
from fedminimax.federation import sampling
from fedminimax.tasks import Batch
from fedminimax.training.build import Components
from fedminimax.utils.randomness import seed_torch


class Planned:
    """The trainer's choice of clients and rows."""

    def __init__(self, parts: Components) -> None:
        self.config, self.partition, self.device = parts.config, parts.partition, parts.task.device
        self.inputs, self.labels = parts.task.dataset.train.inputs(slice(None)), parts.task.dataset.train.labels
        self.round = 0

    def cohort(self, phase: str) -> list[int]:
        return sampling.cohort(self.config, self.round, phase).tolist()

    def plan(self, client: int) -> Tensor:
        """[steps, batch size]"""
        config, place = self.config, (self.round, "train 1", client)
        rows = sampling.batch_rows(self.partition[client], config.local_steps, config.batch_size, config.seed, place)
        return torch.tensor(rows, device=self.device)

    def all_rows(self, client: int) -> Tensor:
        return torch.tensor(self.partition[client], device=self.device)


class PlainLoop(Planned):
    def __init__(self, parts: Components) -> None:
        super().__init__(parts)
        self.server, self.client = plain_model(parts.task), plain_model(parts.task)
        self.rates = [self.config.primal_lr] * len(self.server.primal) + [self.config.dual_lr] * len(self.server.dual)
        self.has_dropout = any(isinstance(layer, nn.Dropout) for layer in self.client.modules())
        self.variate = self.zeros()
        self.variates: dict[int, Vector] = {}

    def play_round(self) -> None:
        {"CODASCA": self.codasca, "CDMA_ONE": self.cdma_one}.get(self.config.algorithm, self.average)()
        self.round += 1

    def average(self, correction: Vector | None = None) -> None:
        cohort, update = self.cohort("train 1"), self.zeros()
        for client in cohort:
            torch._foreach_add_(update, self.train(client, correction, against_start=correction is not None))
        self.server_step(update, len(cohort))

    def cdma_one(self) -> None:
        cohort, mean_field = self.cohort("collect 1"), self.zeros()
        for client in cohort:
            rows = self.all_rows(client)
            field = self.server.field(self.inputs[rows], self.labels[rows], None)
            torch._foreach_add_(mean_field, field, alpha=1 / len(cohort))
        self.average(mean_field)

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

    def train(self, client: int, correction: Vector | None, against_start: bool) -> Vector:
        config, model, players = self.config, self.client, len(self.client.primal)
        with torch.no_grad():
            torch._foreach_copy_(model.z, self.server.z)
        for batch in self.batches(client):
            direction = model.field(*batch)
            if against_start:
                torch._foreach_sub_(direction, self.server.field(*batch))
            with torch.no_grad():
                if correction:
                    torch._foreach_add_(direction, correction)
                torch._foreach_sub_(model.primal, direction[:players], alpha=config.primal_lr)
                if model.dual:
                    torch._foreach_sub_(model.dual, direction[players:], alpha=config.dual_lr)
        with torch.no_grad():
            return list(torch._foreach_sub(model.z, self.server.z))

    def batches(self, client: int) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
        for step, rows in enumerate(self.plan(client)):
            inputs, labels, noise = self.inputs[rows], self.labels[rows], None
            if self.config.task == "gan" or self.has_dropout:
                batch = Batch(inputs[None], labels[None], [client], self.config.seed, (self.round, "train 1", step))
                seed_torch(int(batch.streams("modules")[0].integers(2**32)), self.device)
            if self.config.task == "gan":
                noise = 2 * batch.uniform("latent", self.config.latent_size)[0] - 1
            yield inputs, labels, noise

    @torch.no_grad()
    def server_step(self, update: Vector, clients: int) -> None:
        torch._foreach_add_(self.server.z, update, alpha=self.config.server_lr / clients)

    def zeros(self) -> Vector:
        return [torch.zeros_like(parameter) for parameter in self.server.z]

    def point(self) -> Tensor | None:
        return nn.utils.parameters_to_vector(self.server.z).detach()


class Floor(Planned):
    """One model on all of a step's samples at once, for each gradient pass that the algorithm makes."""

    def __init__(self, parts: Components) -> None:
        super().__init__(parts)
        self.model = plain_model(parts.task).to(memory_format=torch.channels_last)  # The faster layout.

    def play_round(self) -> None:
        passes = list(torch.cat([self.plan(client) for client in self.cohort("train 1")], dim=1))
        if self.config.algorithm == "CDMA_ONE":
            passes += [*passes, torch.cat([self.all_rows(client) for client in self.cohort("collect 1")])]
        for rows in passes:
            self.model.field(self.inputs[rows], self.labels[rows], None)
        self.round += 1

    def point(self) -> Tensor | None:
        return None
