"""Extra Step Local SGD (Beznosikov, Samokhin, Gasnikov, 2020).

K times:  z½ = z − η·Gᵢ(z; ξ₁),  z ← z − η·Gᵢ(z½; ξ₂)
"""

from dataclasses import dataclass

from torch import Tensor

from fedminimax.algorithms.local_sgda import LocalSgda
from fedminimax.federation import Clients, Reply, with_unequal_steps


@dataclass(frozen=True)
class ExtraStep(LocalSgda):
    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor) -> Reply:
        z = clients.copies_of(start)
        batches = clients.batches(2 * self.local_steps)
        for first, second in zip(batches, batches, strict=True):
            halfway = clients.look_ahead(z, clients.field(z, first, track=False))
            z = clients.step(z, clients.field(halfway, second))
        return Reply(update=z - start)
