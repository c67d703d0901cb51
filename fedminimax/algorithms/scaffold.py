"""SCAFFOLD (Karimireddy, Kale, Mohri, Reddi, Stich, Suresh, ICML 2020), for both players.

    K times:  z ← z − η·(Gᵢ(z; ξ) − cᵢ + c)
    then:     cᵢ ← cᵢ − c + (z₀ − z)/(K·η),  c ← c + Σ Δcᵢ / N

The new cᵢ equals the mean of the K fields along the path, and is computed so. That form stays right under momentum,
clipping and projection, and at rates so small that z₀ − z is mostly rounding.

A robust rule or privacy noise errs a little in each round, and c would sum those errors for ever. There clients send
cᵢ − c instead of Δcᵢ, so that c forgets. With every client answering and the plain mean, the two are the same.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.federation import Batch, Clients, Reply, Server, with_unequal_steps


def train_with_variates(
    clients: Clients, start: Tensor, variate: Tensor, steps: int, field: Callable[[Tensor, Batch], Tensor]
) -> Reply:
    own = clients.state["variate"]
    z, correction, fields = clients.copies_of(start), variate - own, torch.zeros_like(own)
    for batch in clients.batches(steps):
        direction = field(z, batch)
        fields += clients.unless_done(direction, 0)
        z = clients.step(z, direction.add_(correction))
    renewed = fields / (clients.steps if isinstance(clients.steps, Tensor) else steps)
    change = renewed - (own if clients.replies_add_up else variate)
    return Reply(update=z - start, variate=change).keeping(variate=renewed)


@dataclass(frozen=True)
class VariateState(State):
    variate: Tensor


@dataclass(frozen=True)
class Scaffold(Algorithm[VariateState]):
    client_state = ("variate",)

    def start(self, z: Tensor) -> VariateState:
        return VariateState(z, variate=torch.zeros_like(z))

    def round(self, state: VariateState, server: Server) -> VariateState:
        answer = server.ask(self.train, start=state.z, variate=state.variate)
        return VariateState(server.step(state.z, answer["update"]), state.variate + answer.share * answer["variate"])

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, variate: Tensor) -> Reply:
        return train_with_variates(clients, start, variate, self.local_steps, clients.field)
