"""FedProx (Li, Sahu, Zaheer, Sanjabi, Talwalkar, Smith, MLSys 2020).

K times:  z ← z − η·(Gᵢ(z; ξ) + μ·(z − z₀))
"""

from dataclasses import dataclass

from torch import Tensor

from fedminimax.algorithms.local_sgda import LocalSgda
from fedminimax.federation import Clients, Reply, with_unequal_steps


@dataclass(frozen=True)
class FedProx(LocalSgda):
    prox: float

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor) -> Reply:
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, clients.field(z, batch) + self.prox * (z - start))
        return Reply(update=z - start)
