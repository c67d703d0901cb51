"""Local SGDA and Local SGDA+ (Deng, Mahdavi, AISTATS 2021).

Local SGDA is the CDMA paper's CDMA_NC. With server rates it is FSGDA (Yang, Liu, Zhang, Liu, NeurIPS 2022), and with
one step by every client AFL (Mohri, Sivek, Suresh, ICML 2019). With replies weighed by sample count it is FedAvg
(McMahan et al., 2017), and with local Adam as well it is FedGAN (Rasouli, Sun, Rajagopal, 2020).

    K times:  z ← z − η·Gᵢ(z; ξ)

Local SGDA+ takes the dual field at (x̃, y), where x̃ is a snapshot of the server's x. With server rates it is
FedSGDA+ (Wu, Sun, Hu, Zhang, Huang, NeurIPS 2023).
"""

from dataclasses import dataclass

from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, S, State
from fedminimax.federation import Clients, Reply, Server, with_unequal_steps


@dataclass(frozen=True)
class PlainSteps(Algorithm[S]):
    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor) -> Reply:
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            z = clients.step(z, clients.field(z, batch))
        return Reply(update=z - start)


@dataclass(frozen=True)
class LocalSgda(PlainSteps[State]):
    def round(self, state: State, server: Server) -> State:
        return State(server.step(state.z, server.ask(self.train, start=state.z)["update"]))


@dataclass(frozen=True)
class SnapshotState(State):
    snapshot: Tensor


@dataclass(frozen=True)
class LocalSgdaPlus(Algorithm[SnapshotState]):
    snapshot_rounds: int

    def start(self, z: Tensor) -> SnapshotState:
        return SnapshotState(z, snapshot=z)

    def round(self, state: SnapshotState, server: Server) -> SnapshotState:
        fresh = server.round % self.snapshot_rounds == 0
        # A fresh snapshot is the start's own x, which need not be sent twice.
        answer = server.ask(self.train, start=state.z, snapshot=None if fresh else server.game.x(state.snapshot))
        return SnapshotState(server.step(state.z, answer["update"]), state.z if fresh else state.snapshot)

    @with_unequal_steps
    def train(self, clients: Clients, start: Tensor, snapshot: Tensor | None) -> Reply:
        x, y, join = clients.game.x, clients.game.y, clients.game.join
        snapshot = x(start) if snapshot is None else snapshot
        z = clients.copies_of(start)
        for batch in clients.batches(self.local_steps):
            at_snapshot = clients.field(join(snapshot, y(z)), batch, track=False)
            z = clients.step(z, join(x(clients.field(z, batch)), y(at_snapshot)))
        return Reply(update=z - start)
