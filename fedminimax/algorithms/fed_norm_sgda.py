"""Fed-Norm-SGDA (Sharma, Panda, Joshi, TMLR 2023).

A client that takes more steps pulls the plain average further its way, which changes the game. This evens that out:

    Kᵢ times:  z ← z − η·Gᵢ(z; ξ)
    server:    z ← z₀ + (mean Kᵢ)·mean (zᵢ − z₀)/Kᵢ

A reply travels multiplied by the usual step count K. So it is as long as any other update, which is what clipping,
attacks and filters expect, and with equal steps this is Local SGDA under all of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.federation import Capability, Clients, Reply, Server, with_unequal_steps


@dataclass(frozen=True)
class FedNormSgda(Algorithm[State]):
    needs: ClassVar[Mapping[Capability, str]] = {
        Capability.MEAN_STEPS: "{algorithm} evens out the replies of a round, and with --max-delay there is only one. "
        "Use --algorithm Local_SGDA."
    }

    def round(self, state: State, server: Server) -> State:
        answer = server.ask(self.train, start=state.z, usual_steps=self.local_steps)
        return State(server.step(state.z, answer["update"] * (answer.steps / self.local_steps)))

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, usual_steps: int) -> Reply:
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, clients.field(z, batch))
        return Reply(update=(z - start) * (usual_steps / clients.steps))
