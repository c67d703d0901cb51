"""Distributionally Robust Federated Averaging (Deng, Kamani, Mahdavi, NeurIPS 2020).

y is a weight for each of the N clients, and fᵢ is client i's own loss. The server draws one of the K steps, and:

    m clients, drawn by y:     K times:  x ← x − η·∇fᵢ(x; ξ)
    server:                    x ← mean xᵢ,  x′ ← the mean of the xᵢ after the drawn step
    m clients, drawn evenly:   vᵢ = N/m·fᵢ(x′; ξ), and 0 for all others
    server:                    y ← project(y + K·η_y·v)

The task `fair` gives client i the loss N·yᵢ·fᵢ. At even weights its field is therefore (∇fᵢ, −N·fᵢ·eᵢ), which is all
that the clients need, and y never leaves the server.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedminimax.algorithms.algorithm import Algorithm, State
from fedminimax.federation import Capability, Clients, Reply, Server

# The task is DRFA's default and no other algorithm's, so the advice has to name it.
SAME_GAME = "Use --algorithm Local_SGDA --task fair --fair-groups clients for the same game"


@dataclass(frozen=True)
class Drfa(Algorithm[State]):
    needs: ClassVar[Mapping[Capability, str]] = {
        Capability.CLIENT_WEIGHTS: "{algorithm} draws clients by their weights, and only --task fair with "
        "--fair-groups clients has those. Give --task fair --fair-groups clients.",
        Capability.EQUAL_WEIGHTS: "{algorithm} weighs clients by drawing them. Give --weighting equal.",
        Capability.EXACT_DATA: "{algorithm} draws clients by their losses, so --dp cannot plan how often each is "
        f"exposed. {SAME_GAME}.",
        Capability.EXACT_MEAN: "{algorithm} has each client report its own loss, which a robust rule would discard. "
        "Give --aggregator mean and leave --pre-aggregator out.",
        Capability.UNEVEN_DRAWS: "{algorithm} may draw a single site, and has each report its own loss, so masks would "
        f"hide nothing. {SAME_GAME}, or give --secure-aggregation false.",
        Capability.COHORT: f"{{algorithm}} has several phases, and --max-delay needs one update a round. {SAME_GAME}.",
    }

    def round(self, state: State, server: Server) -> State:
        x, y, join = server.game.x(state.z), server.game.y(state.z), server.game.join
        even = torch.full_like(y, 1 / len(y))
        trained = server.ask(self.train, y, start=join(x, even), moment=server.random("step").random())
        losses = server.ask(self.report, point=join(x + trained["midway"], even))["losses"]
        update = join(server.game.x(trained["update"]), trained.steps * server.dual_rate * losses)
        return State(server.step(state.z, update))

    def train(self, clients: Clients, start: Tensor, moment: float) -> Reply:
        """`moment` says which step was drawn, as a share of the round, since clients may differ in their steps."""
        z, only_x = clients.copies_of(start), clients.game.per_player(1, 0)
        for step, batch in enumerate(clients.batches(self.local_steps)):
            z = clients.step(z, only_x * clients.field(z, batch))
            if step == int(moment * self.local_steps):
                midway = clients.game.x(z - start)
        return Reply(update=z - start, midway=midway)

    def report(self, clients: Clients, point: Tensor) -> Reply:
        return Reply(losses=-clients.game.y(clients.field(point, next(clients.batches(1)), track=False)))
