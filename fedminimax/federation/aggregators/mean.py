"""How a phase's replies become one answer."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedminimax.compute.game import HALVES, Buffers, Game
from fedminimax.config import Config
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.aggregators.streaming import Mean
from fedminimax.federation.messages import Request, Transport
from fedminimax.federation.weighting import weighting_for
from fedminimax.privacy.accounting import Releases


class Aggregate(NamedTuple):
    vectors: dict[str, Tensor]
    buffer_changes: Buffers
    reports: dict[str, Tensor]
    gradients: Tensor
    # What each of those who answered has released of its data.
    releases: Releases
    answered: Indices
    accepted: Indices


class MeanAggregator:
    """The weighted mean of the whole cohort. No rank holds more than a group's replies at a time."""

    def __init__(self, config: Config, game: Game, client_sizes: Indices, communicator: Communicator) -> None:
        self._config, self._communicator = config, communicator
        self._like = game.per_player(0, 0).new_empty(0)
        self.wire = HALVES.get(config.reply_precision, game.dtype)
        self.sizes = client_sizes
        self.strata = Strata.single(len(client_sizes), config.clients_per_round)
        self.weighting = weighting_for(config, client_sizes)
        self.weights = self.weighting.in_cohort
        # The last round's row of the study log.
        self.study: dict[str, float] = {}

    def collect(self, transport: Transport, request: Request, cohort: Indices) -> Aggregate:
        mean = Mean(cohort, self.weights[cohort], self._like, self.wire)
        for replies in transport.deliver(request, cohort):
            mean.add(replies)
        means, gradients = mean.reduce(self._communicator)
        vectors, changes, reports = means["vectors"], means["buffer_changes"], means["reports"]
        if "squared_update" in reports:  # The drift is the clients' root-mean-square distance from their mean.
            reports["update_norm"] = norm = vectors["update"].norm()
            reports["client_drift"] = (reports.pop("squared_update") - norm.square()).clamp(min=0).sqrt()
        return Aggregate(vectors, changes, reports, gradients, replies.releases, cohort, cohort)

    def collect_drawn(self, transport: Transport, request: Request, draws: Indices) -> Aggregate:
        """Each client answers once, and weighs as many times as it was drawn."""
        usual, self.weights = self.weights, np.bincount(draws, minlength=len(self.weights))
        try:
            return self.collect(transport, request, np.unique(draws))
        finally:
            self.weights = usual

    def peek(self, transport: Transport, request: Request, cohort: Indices) -> dict[str, Tensor]:
        """The reports alone, with no trace left."""
        return self.collect(transport, request, cohort).reports

    def undo(self) -> None:
        """Forget what this round's replies have taught it."""

    def end_round(self, z: Tensor) -> None: ...

    def figures(self) -> dict[str, float]:
        """Its columns of metrics.csv."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
