"""What an algorithm's `round` works with. `ask` is the one door between server and clients."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.step_counts import steps_differ, usual_steps
from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError
from fedminimax.federation import sampling
from fedminimax.federation.game import Game
from fedminimax.federation.ledger import Ledger
from fedminimax.federation.local_optimiser import scheduled_rates
from fedminimax.federation.messages import Argument, Reply, Request, Transport
from fedminimax.federation.pool import Pool
from fedminimax.privacy.budget import Budget
from fedminimax.randomness import stream


@dataclass(frozen=True)
class Answer:
    """Each named vector of the accepted replies, as their mean or by the run's aggregator."""

    vectors: Mapping[str, Tensor]
    accepted: int
    # The accepted clients' weight as a share of all clients': accepted / N when they weigh equally.
    share: float
    # The mean of their local steps. It follows from the settings, so no client can lie about it.
    steps: float

    def __getitem__(self, name: str) -> Tensor:
        return self.vectors[name]


class Server:
    """Every rank holds a copy of the server and makes the same calls, so there is no server process."""

    def __init__(self, config: Config, game: Game, transport: Transport, pool: Pool, budget: Budget | None) -> None:
        self.game, self.pool, self.budget = game, pool, budget
        self.round = 0
        self.ledger = Ledger()
        self.buffers = game.read_buffers()
        self._config, self._transport = config, transport
        self._total_weight = int(pool.weights.sum())
        self._asked: Counter[str] = Counter()
        self._velocity: Tensor | float = 0

    def ask(self, method: Callable[..., Reply], chances: Tensor | None = None, /, **arguments: Argument) -> Answer:
        """Have this phase's clients run one of the algorithm's methods. Only its name and the arguments travel.

        With `chances`, one for each client, the clients are drawn by them with replacement, and each draw weighs alike.
        """
        request, cohort = self._address(method, arguments, chances)
        collect = self.pool.collect if chances is None else self.pool.collect_drawn
        pooled = collect(self._transport, request, cohort)
        if self.budget:
            self.budget.charge(pooled.answered, pooled.releases)
        if len(pooled.accepted) < len(pooled.answered):
            self._transport.reject(np.setdiff1d(pooled.answered, pooled.accepted))

        vectors, changes, answered = pooled.vectors, pooled.buffer_changes, len(pooled.answered)
        self.buffers = self.buffers | {name: _moved(name, self.buffers[name], changes[name]) for name in changes}
        sent = sum(vector.numel() for vector in vectors.values()) * self.pool.wire.itemsize
        self.ledger.bytes_up += answered * (sent + sum(self.buffers[name].nbytes for name in changes))
        self.ledger.bytes_down += answered * request.nbytes
        self.ledger.gradients += pooled.gradients
        self.ledger.note(pooled.reports)
        share = int(self.pool.weights[pooled.accepted].sum()) / self._total_weight
        return Answer(vectors, len(pooled.accepted), share, self._mean_steps(pooled.accepted))

    def peek(self, method: Callable[..., Reply], /, **arguments: Argument) -> dict[str, float]:
        """The reports that asking would bring. Nothing is counted, and the buffers stay as they are."""
        if self.budget:
            return {}  # Private clients report nothing.
        reports = self.pool.peek(self._transport, *self._address(method, arguments))
        return {name: value.item() for name, value in reports.items()}

    def step(self, z: Tensor, update: Tensor) -> Tensor:
        """z + server rate · update, through the server's momentum, projected."""
        rate = self._config.server_lr
        if momentum := self._config.server_momentum:
            update = self._velocity = (1 - self._config.dampening) * update + momentum * self._velocity
        return self.game.project(self.game.moved(z, update, rate, self._config.dual_server_lr or rate))

    @property
    def primal_rate(self) -> float:
        """The clients' primal rate in this round, before the algorithm's `rate_scale`."""
        return scheduled_rates(self._config, self.round, 1)[0]

    @property
    def dual_rate(self) -> float:
        return scheduled_rates(self._config, self.round, 1)[1]

    def random(self, purpose: str) -> np.random.Generator:
        """This round's generator for one of the algorithm's own draws."""
        return stream(self._config.seed, "algorithm", self.round, purpose)

    def end_round(self, z: Tensor) -> None:
        if self.budget:
            self.budget.end_round()
        self.pool.end_round(z)
        self._transport.commit(self.round)
        self._asked.clear()
        self.round += 1

    def figures(self) -> dict[str, float]:
        """The door's own columns of metrics.csv."""
        return ({"epsilon": self.budget.spent()} if self.budget else {}) | self.pool.figures()

    def state_dict(self) -> dict[str, Any]:
        own = {"round": self.round, "buffers": self.buffers, "ledger": vars(self.ledger), "velocity": self._velocity}
        return own | {"pool": self.pool.state_dict(), "budget": self.budget and self.budget.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.budget:
            self.budget.load_state_dict(state["budget"])
        self.pool.load_state_dict(state["pool"])
        self.round, self.buffers, self.ledger = state["round"], state["buffers"], Ledger(**state["ledger"])
        self._velocity = state["velocity"]

    def _mean_steps(self, clients: Indices) -> float:
        if not (steps_differ(self._config) and len(clients)):
            return usual_steps(self._config)
        if self.budget and self.budget.secret_cohorts:
            clients = np.arange(len(self.pool.sizes))  # The cohort's own mean would tell who was drawn.
        counts = sampling.step_counts(self._config, self.round, clients, self.pool.sizes)
        return float(np.average(counts, weights=self.pool.weights[clients]))

    def _address(
        self, method: Callable[..., Reply], arguments: dict[str, Argument], chances: Tensor | None = None
    ) -> tuple[Request, Indices]:
        if chances is not None and self.budget:
            raise InputError("the algorithm draws clients by chances of its own, which --dp cannot account for.")
        # Phases go by name, not by position, so that algorithms being compared train on the same clients and batches.
        name, budget = method.__name__, self.budget
        self._asked[name] += 1
        request = Request(name, self.round, f"{name} {self._asked[name]}", arguments, self.buffers)
        secret = budget.secret if budget and budget.secret_cohorts else None
        if len(self.pool.strata) > 1:
            if chances is not None:
                raise InputError("the algorithm draws clients by chances of its own, not strata. Give --strata false.")
            return request, sampling.stratified_cohort(self._config, self.round, request.phase, self.pool.strata)
        on_host = None if chances is None else chances.cpu().double().numpy()
        return request, sampling.cohort(self._config, self.round, request.phase, secret, on_host)


def _moved(name: str, buffer: Tensor, change: Tensor) -> Tensor:
    """Buffers take the plain mean change: a server rate could drive a variance below zero."""
    if not buffer.is_floating_point():
        return (buffer.long() + change.round().long()).to(buffer.dtype)
    moved = buffer + change.to(buffer.dtype)
    return moved.clamp_(min=0) if name.endswith("running_var") else moved  # So could rounding, just.
