"""Local steps along a running estimate d of the field. The server averages both z and d.

Momentum Local SGDA (Sharma, Panda, Joshi, Varshney, ICML 2022):

    K times:  z ← z + α·((z − η·d) − z),  d ← (1 − βα)·d + βα·Gᵢ(z; ξ)

FedSGDA-M (Wu, Sun, Hu, Zhang, Huang, NeurIPS 2023), with an α for each player:

    K times:  z' = z − η·d,  d ← Gᵢ(z'; ξ) + (1 − α)·(d − Gᵢ(z; ξ)),  z ← z'

In the first round, each client starts d at its own field on one batch. The weights α and βα are at most 1.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.federation import Batch, Clients, Reply, Server, with_unequal_steps


@dataclass(frozen=True)
class DirectionState(State):
    direction: Tensor


@dataclass(frozen=True)
class SharedDirection(Algorithm[DirectionState]):
    fields_sent = ("direction",)

    def start(self, z: Tensor) -> DirectionState:
        return DirectionState(z, direction=torch.zeros_like(z))

    def round(self, state: DirectionState, server: Server) -> DirectionState:
        answer = server.ask(self.train, start=state.z, direction=state.direction if server.round else None)
        return DirectionState(server.step(state.z, answer["update"]), answer["direction"])

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, direction: Tensor | None) -> Reply:
        z = clients.copies_of(start)
        d = clients.field(z, clients.batch_of_round(), track=False) if direction is None else direction.expand_as(z)
        for batch in clients.batches(self.local_steps):
            z, renewed = self.advance(clients, z, d, batch)
            d = clients.unless_done(renewed, d)
        return Reply(update=z - start, direction=d)

    @abstractmethod
    def advance(self, clients: Clients, z: Tensor, d: Tensor, batch: Batch) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class MomentumLocalSgda(SharedDirection):
    alpha: float
    tracking_rate: float

    def advance(self, clients: Clients, z: Tensor, d: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        alpha = min(1, self.alpha)
        z = z.lerp(clients.step(z, d), alpha)
        return z, d.lerp(clients.field(z, batch), min(1, self.tracking_rate * alpha))


@dataclass(frozen=True)
class FedSgdaM(SharedDirection):
    alpha: float
    dual_alpha: float

    def advance(self, clients: Clients, z: Tensor, d: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        memory = clients.game.per_player(max(0, 1 - self.alpha), max(0, 1 - self.dual_alpha))
        error = d - clients.field(z, batch, track=False)
        z = clients.step(z, d)
        return z, clients.field(z, batch).addcmul_(memory, error)
