"""Local steps with momentum on the server: fedminimax --algorithm examples/algorithm.py:ServerMomentum

clients:  K times  z ← z − η·Gᵢ(z; ξ)
server:   v ← β·v + mean(zᵢ − z₀),  z ← z₀ + v
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedminimax import Algorithm, Clients, Reply, Server, State


@dataclass(frozen=True)
class MomentumState(State):
    velocity: Tensor  # Whatever is in the state is in the checkpoint.


@dataclass(frozen=True)
class ServerMomentum(Algorithm[MomentumState]):
    beta: float = 0.5  # --algorithm-args beta=0.9

    def start(self, z: Tensor) -> MomentumState:
        return MomentumState(z, velocity=torch.zeros_like(z))

    def round(self, state: MomentumState, server: Server) -> MomentumState:
        velocity = self.beta * state.velocity + server.ask(self.train, start=state.z)["update"]
        return MomentumState(server.step(state.z, velocity), velocity)

    def train(self, clients: Clients, start: Tensor) -> Reply:
        z = clients.copies_of(start)  # [clients, parameters]
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, clients.field(z, batch))
        return Reply(update=z - start)
