"""CDMA (Xie, Zhang, Shen, Liu, Qian, AAAI 2023).

A round first collects u, an estimate of the mean field at its start z₀, and then takes corrected steps:

    K times:  z ← z − η·(Gᵢ(z; ξ) − Gᵢ(z₀; ξ) + u)

    CDMA_ONE:  u = mean Gᵢ(z₀)
    CDMA_ADA:  uₜ = (1−αₜ)·uₜ₋₁ + mean(Gᵢ(zₜ) − (1−αₜ)·Gᵢ(zₜ₋₁))
               αₜ = min(1, α/(t+1)^alpha_exp),  ηₜ = η/(t+1)^step_exp
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, S, State
from fedminimax.federation import Clients, Reply, Server, with_unequal_steps


@dataclass(frozen=True)
class Collecting(Algorithm[S]):
    @with_unequal_steps
    def collect(self, clients: Clients, start: Tensor) -> Reply:
        return Reply(field=clients.full_field(start))


@dataclass(frozen=True)
class Cdma(Collecting[S]):
    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, mean_field: Tensor) -> Reply:
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, clients.field_change(z, start, batch).add_(mean_field))
        return Reply(update=z - start)


@dataclass(frozen=True)
class CdmaOne(Cdma[State]):
    def round(self, state: State, server: Server) -> State:
        mean_field = server.ask(self.collect, start=state.z)["field"]
        answer = server.ask(self.train, start=state.z, mean_field=mean_field)
        return State(server.step(state.z, answer["update"]))


@dataclass(frozen=True)
class AdaState(State):
    previous: Tensor
    mean_field: Tensor


@dataclass(frozen=True)
class CdmaAda(Cdma[AdaState]):
    step_exp: float
    alpha: float
    dual_alpha: float
    alpha_exp: float

    def start(self, z: Tensor) -> AdaState:
        return AdaState(z, previous=z, mean_field=torch.zeros_like(z))

    def rate_scale(self, round: int) -> float:
        return (round + 1) ** -self.step_exp

    def memory(self, round: int) -> tuple[float, float]:
        """1 − αₜ for each player. The first round has nothing to remember."""
        decay = (round + 1) ** -self.alpha_exp
        return (max(0, 1 - self.alpha * decay), max(0, 1 - self.dual_alpha * decay)) if round else (0, 0)

    def round(self, state: AdaState, server: Server) -> AdaState:
        memory = self.memory(server.round)
        previous = state.previous if any(memory) else None
        answer = server.ask(self.collect, start=state.z, previous=previous, round=server.round)
        mean_field = server.game.per_player(*memory) * state.mean_field + answer["field"]
        answer = server.ask(self.train, start=state.z, mean_field=mean_field)
        return AdaState(server.step(state.z, answer["update"]), previous=state.z, mean_field=mean_field)

    @with_unequal_steps
    def collect(self, clients: Clients, start: Tensor, previous: Tensor | None = None, round: int = 0) -> Reply:
        field = clients.full_field(start)
        if previous is not None:
            field -= clients.game.per_player(*self.memory(round)) * clients.full_field(previous)
        return Reply(field=field)
