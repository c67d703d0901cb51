"""How the server combines a phase's replies into one answer: by their streaming mean, or by a rule that sees each."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.data.dataset import Indices
from fedminimax.federation.channel import Channel, ServerPart
from fedminimax.federation.messages import Cohort, Request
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


class Aggregator(ServerPart, ABC):
    def __init__(self) -> None:
        # The last round's row of the study log.
        self.study: dict[str, float] = {}

    @abstractmethod
    def collect(self, channel: Channel, request: Request, cohort: Cohort) -> Aggregate: ...

    def peek(self, channel: Channel, request: Request, cohort: Cohort) -> dict[str, Tensor]:
        """The reports alone, with no trace left."""
        return self.collect(channel, request, cohort).reports

    def figures(self) -> dict[str, float]:
        """Its columns of metrics.csv."""
        return {}
