"""CODA+ and CODASCA (Yuan, Guo, Xu, Ying, Yang, ICML 2021).

Training runs in stages of ⌊T₀/K⌋ rounds. Stage s uses the rate η/3ˢ and is anchored at the x with which it starts:

    CODA+:    K times:  z ← z − η·(Gᵢ(z; ξ) + γ·(x − x_ref))
    CODASCA:  the same field, corrected by SCAFFOLD's variates for both players

The authors anchor a stage at the mean x of the stage before, and their code clips each element of the primal gradient.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.algorithms.scaffold import train_with_variates
from fedminimax.federation import Batch, Clients, Reply, Server, with_unequal_steps


@dataclass(frozen=True)
class StageState(State):
    # The stage's anchor.
    stage_start: Tensor


@dataclass(frozen=True)
class AveragingState(StageState):
    # Of the points at which this stage's rounds have ended.
    stage_sum: Tensor


S = TypeVar("S", bound=StageState)


@dataclass(frozen=True)
class Staged(Algorithm[S]):
    prox: float
    stage_steps: int
    stage_anchor: str
    clip_value: float

    @property
    def stage_rounds(self) -> int:
        return max(1, self.stage_steps // self.local_steps)

    def rate_scale(self, round: int) -> float:
        return 3.0 ** -(round // self.stage_rounds)

    def stage(self, state: S, server: Server) -> tuple[S, Tensor | None]:
        """The state in this round's stage, and the anchor to send, if it has any pull."""
        begins = server.round % self.stage_rounds == 0
        changes = {"stage_start": state.z} if begins else {}
        if isinstance(state, AveragingState) and server.round:
            total = state.stage_sum + state.z
            changes = {"stage_start": total / self.stage_rounds} if begins else {}
            changes["stage_sum"] = torch.zeros_like(total) if begins else total
        state = replace(state, **changes)
        return state, server.game.x(state.stage_start) if self.prox else None

    def anchored_field(self, clients: Clients, anchor: Tensor | None, z: Tensor, batch: Batch) -> Tensor:
        field = clients.field(z, batch)
        if self.clip_value:
            clients.game.x(field).clamp_(-self.clip_value, self.clip_value)
        if anchor is not None:
            clients.game.x(field).add_(clients.game.x(z) - anchor, alpha=self.prox)
        return field


@dataclass(frozen=True)
class CodaPlus(Staged[StageState]):
    def start(self, z: Tensor) -> StageState:
        if self.stage_anchor == "mean":
            return AveragingState(z, stage_start=z, stage_sum=torch.zeros_like(z))
        return StageState(z, stage_start=z)

    def round(self, state: StageState, server: Server) -> StageState:
        state, anchor = self.stage(state, server)
        answer = server.ask(self.train, start=state.z, anchor=anchor)
        return replace(state, z=server.step(state.z, answer["update"]))

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, anchor: Tensor | None) -> Reply:
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, self.anchored_field(clients, anchor, z, batch))
        return Reply(update=z - start)


@dataclass(frozen=True)
class CodascaState(StageState):
    variate: Tensor


@dataclass(frozen=True)
class AveragingCodascaState(CodascaState, AveragingState):
    pass


@dataclass(frozen=True)
class Codasca(Staged[CodascaState]):
    client_state = ("variate",)

    def start(self, z: Tensor) -> CodascaState:
        variate = torch.zeros_like(z)
        if self.stage_anchor == "mean":
            return AveragingCodascaState(z, stage_start=z, variate=variate, stage_sum=torch.zeros_like(z))
        return CodascaState(z, stage_start=z, variate=variate)

    def round(self, state: CodascaState, server: Server) -> CodascaState:
        state, anchor = self.stage(state, server)
        answer = server.ask(self.train, start=state.z, anchor=anchor, variate=state.variate)
        variate = state.variate + answer.share * answer["variate"]
        return replace(state, z=server.step(state.z, answer["update"]), variate=variate)

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, anchor: Tensor | None, variate: Tensor) -> Reply:
        field = partial(self.anchored_field, clients, anchor)
        return train_with_variates(clients, start, variate, self.local_steps, field)
