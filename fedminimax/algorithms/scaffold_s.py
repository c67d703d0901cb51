"""Scaffold-S and its Catalyst form (Hou, Thekumparampil, Fanti, Oh, 2021).

    u = mean Gᵢ(z₀)
    until the round ends:  z ← z − η·(Gᵢ(z; ξ) − Gᵢ(z₀; ξ) + u + θ·(z − z_ref))

The round ends after each step with probability 1/K, by one draw for all clients. Scaffold-S has θ = 0. The Catalyst
form moves z_ref to the server's z after each round that completes another T₀ steps.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from fedminimax.algorithms.algorithm import S, State
from fedminimax.algorithms.cdma import Collecting
from fedminimax.federation import Capability, Clients, Reply, Server


@dataclass(frozen=True)
class RandomRounds(Collecting[S]):
    needs: ClassVar[Mapping[Capability, str]] = {
        Capability.EQUAL_STEPS: "{algorithm} draws one step count for all clients. "
        "Give their mean as one number, as in --local-steps 12 --local-epochs 0."
    }

    def advance(self, z: Tensor, server: Server, anchor: Tensor | None = None, pull: float = 0) -> tuple[Tensor, int]:
        """The next z, and how many steps the round took."""
        steps = int(server.random("round length").geometric(1 / self.local_steps))
        mean_field = server.ask(self.collect, start=z)["field"]
        answer = server.ask(self.train, start=z, mean_field=mean_field, steps=steps, anchor=anchor, pull=pull)
        return server.step(z, answer["update"]), steps

    def train(
        self, clients: Clients, start: Tensor, mean_field: Tensor, steps: int, anchor: Tensor | None, pull: float
    ) -> Reply:
        z = clients.copies_of(start)
        for batch in clients.batches(steps):
            direction = clients.field_change(z, start, batch).add_(mean_field)
            z = clients.step(z, direction if anchor is None else direction + pull * (z - anchor))
        return Reply(update=z - start)


@dataclass(frozen=True)
class ScaffoldS(RandomRounds[State]):
    def round(self, state: State, server: Server) -> State:
        return State(self.advance(state.z, server)[0])


@dataclass(frozen=True)
class CatalystState(State):
    anchor: Tensor
    steps: int


@dataclass(frozen=True)
class CatalystScaffoldS(RandomRounds[CatalystState]):
    prox: float
    stage_steps: int

    def start(self, z: Tensor) -> CatalystState:
        return CatalystState(z, anchor=z, steps=0)

    def round(self, state: CatalystState, server: Server) -> CatalystState:
        z, steps = self.advance(state.z, server, state.anchor if self.prox else None, self.prox)
        total = state.steps + steps
        stage_ended = total // self.stage_steps > state.steps // self.stage_steps
        return CatalystState(z, z if stage_ended else state.anchor, total)
