"""The clients' side of a round: turns a request into replies."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.engine import Engine
from fedminimax.compute.store import ClientStore
from fedminimax.config import Config
from fedminimax.config.step_counts import step_range
from fedminimax.data import Partition
from fedminimax.data.dataset import Indices
from fedminimax.federation.clients import Clients
from fedminimax.federation.local_optimiser import schedule
from fedminimax.federation.messages import Rates, Replies, Reply, Request
from fedminimax.federation.private_clients import PrivateExamples, PrivateReplies
from fedminimax.federation.sampling import step_counts
from fedminimax.privacy.budget import Budget

MOMENTUM = "worker momentum"


class ClientCode(Protocol):
    """An algorithm, as far as a worker knows it. Its client methods are found by name."""

    @property
    def client_state(self) -> tuple[str, ...]: ...

    def rate_scale(self, round: int) -> float: ...

    def taking(self, steps: int) -> Self: ...


class Worker:
    def __init__(
        self,
        config: Config,
        code: ClientCode,
        engine: Engine,
        partition: Partition,
        ranks: int = 1,
        budget: Budget | None = None,
    ) -> None:
        self._config, self._code, self._engine, self._partition = config, code, engine, partition
        self._remembered = [*code.client_state, *[MOMENTUM] * bool(config.worker_momentum)]
        blank = engine.game.per_player(0, 0).repeat(len(self._remembered), 1)
        self.store, self.budget = ClientStore(blank, (config.client_memory << 20) // ranks), budget
        self._clients: Callable[..., Clients] = Clients
        if budget:
            self._clients = partial(PrivateExamples if config.dp == "example" else PrivateReplies, budget)

    def rates(self, unscheduled: Rates, round: int) -> Rates:
        return unscheduled.times(schedule(self._config, round, self._code.rate_scale(round)))

    def answer(self, request: Request, clients: Indices) -> Iterator[Replies]:
        answers = self._answers(request, clients)
        if not (self.budget and isinstance(self._config.local_steps, str)):
            return answers
        # Every client is charged for the most steps, as an empty group is, and so as in the dry run.
        (blank,) = self._answers(request, clients[:0])
        return (replace(replies, releases=blank.releases) for replies in answers)

    def _answers(self, request: Request, clients: Indices) -> Iterator[Replies]:
        rates = self.rates(request.rates, request.round)
        for ids, steps in self._groups(request.round, clients):
            method = getattr(self._code.taking(steps), request.method)
            group = self._clients(ids, request, self._state(ids), rates, self._config, self._engine, self._partition)
            reply: Reply = method(group, **request.arguments)
            if MOMENTUM in group.state and "update" in reply.vectors:
                sent = (1 - self._config.dampening) * reply.vectors["update"]
                sent += self._config.worker_momentum * group.state[MOMENTUM]
                reply.vectors["update"] = reply.state[MOMENTUM] = sent
            if reply.state:
                state = {**group.state, **reply.state}
                for client, row in zip(ids, torch.stack(list(state.values()), dim=1), strict=True):
                    self.store.stage(client, row)
            yield group.package(reply)

    def _groups(self, round: int, clients: Indices) -> Iterator[tuple[list[int], int]]:
        """Clients that step together, and their steps. They share a batch size and a step count: nothing is padded."""
        config, sizes = self._config, self._partition.sizes
        if not len(clients):
            yield [], max(step_range(config))
            return
        batch_sizes, counts = np.minimum(sizes[clients], config.batch_size), step_counts(config, round, clients, sizes)
        for batch_size, steps in sorted({*zip(batch_sizes.tolist(), counts.tolist(), strict=True)}):
            equals = clients[(batch_sizes == batch_size) & (counts == steps)]
            for group in np.array_split(equals, math.ceil(len(equals) / self._engine.group_size(batch_size))):
                yield group.tolist(), steps

    def _state(self, ids: list[int]) -> dict[str, Tensor]:
        if not self._remembered:
            return {}
        rows = torch.stack([self.store.read(client) for client in ids]) if ids else self.store.blank[None][:0]
        return dict(zip(self._remembered, rows.unbind(1), strict=True))
