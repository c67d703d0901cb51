"""CODA+ and CODASCA (Yuan, Guo, Xu, Ying, Yang, ICML 2021).

Training runs in stages of ⌊T₀/K⌋ rounds. Stage s uses the rate η/3ˢ and is anchored at the x with which it starts:

    CODA+:    K times:  z ← z − η·(Gᵢ(z; ξ) + γ·(x − x_ref))
    CODASCA:  the same field, corrected by SCAFFOLD's variates for both players
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, S, State
from fedminimax.algorithms.scaffold import train_with_variates
from fedminimax.federation import Batch, Clients, Reply, Server


@dataclass(frozen=True)
class StageState(State):
    stage_start: Tensor


@dataclass(frozen=True)
class Staged(Algorithm[S]):
    prox: float
    stage_steps: int

    @property
    def stage_rounds(self) -> int:
        return max(1, self.stage_steps // self.local_steps)

    def rate_scale(self, round: int) -> float:
        return 3.0 ** -(round // self.stage_rounds)

    def stage(self, state: StageState, server: Server) -> tuple[Tensor, Tensor | None]:
        """The point at which this round's stage started, and the anchor to send, if it has any pull."""
        stage_start = state.z if server.round % self.stage_rounds == 0 else state.stage_start
        return stage_start, server.game.x(stage_start) if self.prox else None

    def anchored_field(self, clients: Clients, anchor: Tensor | None, z: Tensor, batch: Batch) -> Tensor:
        field = clients.field(z, batch)
        if anchor is not None:
            clients.game.x(field).add_(clients.game.x(z) - anchor, alpha=self.prox)
        return field


@dataclass(frozen=True)
class CodaPlus(Staged[StageState]):
    def start(self, z: Tensor) -> StageState:
        return StageState(z, stage_start=z)

    def round(self, state: StageState, server: Server) -> StageState:
        stage_start, anchor = self.stage(state, server)
        answer = server.ask(self.train, start=state.z, anchor=anchor)
        return StageState(server.step(state.z, answer["update"]), stage_start)

    def train(self, clients: Clients, start: Tensor, anchor: Tensor | None) -> Reply:
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, self.anchored_field(clients, anchor, z, batch))
        return Reply(update=z - start)


@dataclass(frozen=True)
class CodascaState(StageState):
    variate: Tensor


@dataclass(frozen=True)
class Codasca(Staged[CodascaState]):
    client_state = ("variate",)

    def start(self, z: Tensor) -> CodascaState:
        return CodascaState(z, stage_start=z, variate=torch.zeros_like(z))

    def round(self, state: CodascaState, server: Server) -> CodascaState:
        stage_start, anchor = self.stage(state, server)
        answer = server.ask(self.train, start=state.z, anchor=anchor, variate=state.variate)
        variate = state.variate + answer.share * answer["variate"]
        return CodascaState(server.step(state.z, answer["update"]), stage_start, variate)

    def train(self, clients: Clients, start: Tensor, anchor: Tensor | None, variate: Tensor) -> Reply:
        field = partial(self.anchored_field, clients, anchor)
        return train_with_variates(clients, start, variate, self.local_steps, field)
