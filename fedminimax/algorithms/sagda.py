"""SAGDA (Yang, Liu, Zhang, Liu, NeurIPS 2022), in the form whose clients keep no state.

    vᵢ = Gᵢ(z₀; ξ₀),  v = mean vᵢ,  then K times:  z ← z − η·(Gᵢ(z; ξ) − vᵢ + v)

A client computes vᵢ again in the second phase, on the same batch, since it may not have answered in the first.
"""

from dataclasses import dataclass

from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.federation import Clients, Reply, Server, with_unequal_steps


@dataclass(frozen=True)
class Sagda(Algorithm[State]):
    fields_sent = ("variate",)

    def round(self, state: State, server: Server) -> State:
        variate = server.ask(self.collect, start=state.z)["variate"]
        return State(server.step(state.z, server.ask(self.train, start=state.z, variate=variate)["update"]))

    @with_unequal_steps
    def collect(self, clients: Clients, start: Tensor) -> Reply:
        return Reply(variate=_own_variate(clients, start))

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, variate: Tensor) -> Reply:
        z, correction = clients.copies_of(start), variate - _own_variate(clients, start)
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, clients.field(z, batch).add_(correction))
        return Reply(update=z - start)


def _own_variate(clients: Clients, start: Tensor) -> Tensor:
    return clients.field(start, clients.batch_of_round(), track=False)
