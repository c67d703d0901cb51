"""FedMM (Shen, Du, Zhao, Zhang, Ji, Gao, AAMAS 2023), for domain-adversarial training.

Each client works on an augmented Lagrangian of the demand that it agree with the server, and keeps its multiplier λᵢ:

    K times:  z ← z − η·(Gᵢ(z; ξ) + μ·(z − z₀) + λᵢ)
    then:     λᵢ ← λᵢ + μ·(z − z₀),  and it sends z + λᵢ/μₜ,  with μₜ = μ·1.02^(t/100)
"""

from dataclasses import dataclass

from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.errors import InputError
from fedminimax.federation import Clients, Reply, Server, with_unequal_steps


@dataclass(frozen=True)
class FedMm(Algorithm[State]):
    prox: float

    client_state = ("multiplier",)

    def __post_init__(self) -> None:
        if not self.prox:
            raise InputError("FedMM divides by its μ, and --prox is 0. Give one such as 1.")

    def round(self, state: State, server: Server) -> State:
        return State(server.step(state.z, server.ask(self.train, start=state.z, round=server.round)["update"]))

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, round: int) -> Reply:
        z, multiplier = clients.copies_of(start), clients.state["multiplier"]
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, clients.field(z, batch) + self.prox * (z - start) + multiplier)
        multiplier = multiplier + self.prox * (z - start)
        grown = self.prox * 1.02 ** (round / 100)
        return Reply(update=z - start + multiplier / grown).keeping(multiplier=multiplier)
