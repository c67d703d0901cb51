"""Asynchronous training, as a schedule: each round, one client answers a request that may be some versions old."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedminimax.compute.engine import Engine
from fedminimax.config import Config
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.federation.aggregators.filters import Arrival, filter_for
from fedminimax.federation.aggregators.gathered import STATISTICS, Gathered
from fedminimax.federation.aggregators.mean import Aggregate
from fedminimax.federation.aggregators.robust import Mask, RobustAggregator
from fedminimax.federation.messages import Request, Transport
from fedminimax.federation.sampling import step_counts
from fedminimax.federation.worker import Worker
from fedminimax.utils.randomness import stream


def versions_kept(config: Config) -> int:
    """Of how many models a late update may come. The code of Zeno++ counts delays from 0 to --max-delay."""
    return config.max_delay + 1 if (config.filter, config.filter_rule) == ("zeno++", "code") else config.max_delay


class AsynchronousAggregator(RobustAggregator):
    def __init__(
        self, config: Config, engine: Engine, worker: Worker, client_sizes: Indices, communicator: Communicator
    ) -> None:
        super().__init__(config, engine.game, client_sizes, communicator)
        self._filter, self._rates = filter_for(config, engine), worker.rates
        self._z = self._start
        # The last versions of the model, oldest first, each with the arguments that were sent with it.
        self._versions: list[dict[str, Any]] = []
        self._delay = 0

    def collect(self, transport: Transport, request: Request, cohort: Indices) -> Aggregate:
        if self._versions and torch.equal(self._versions[-1]["z"], self._z):
            self._versions.pop()  # A refused update made no new version.
        newest = {"z": self._z, "arguments": request.arguments}
        self._versions = [*self._versions, newest][-versions_kept(self._config) :]
        self._delay = int(stream(self._config.seed, "delay", request.round).integers(len(self._versions)))
        # Buffers are sent as they are now. They do not enter a gradient, and changes to old ones would overshoot.
        late = replace(request, arguments=self._versions[-1 - self._delay]["arguments"])
        return super().collect(transport, late, cohort)

    def end_round(self, z: Tensor) -> None:
        super().end_round(z)
        self._z = z

    def figures(self) -> dict[str, float]:
        tally = self._tally
        accepted = tally["honest accepted"] + tally["hostile accepted"]
        return super().figures() | {
            "accepted_share": accepted / max(1, tally["honest"] + tally["hostile"]),
            "false_positives": (tally["honest"] - tally["honest accepted"]) / max(1, tally["honest"]),
            "false_negatives": tally["hostile accepted"] / max(1, tally["hostile"]),
        }

    def state_dict(self) -> dict[str, Any]:
        versions = {str(place): version for place, version in enumerate(self._versions)}
        return super().state_dict() | {"z": self._z, "versions": versions, "filter": self._filter.memory}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._z, self._versions, self._filter.memory = state["z"], list(state["versions"].values()), state["filter"]

    def _judge(self, request: Request, replies: Gathered, finite: Mask) -> tuple[dict[str, Tensor], Mask]:
        results, accepted = super()._judge(request, replies, finite)
        if not accepted.any():
            return results, accepted
        arrival = Arrival(
            client=int(replies.clients[0]),
            round=request.round,
            rates=self._rates(request.rates, request.round),
            steps=int(step_counts(self._config, request.round, replies.clients, self.sizes)[0]),
            update=results["update"],
            start=self._versions[-1 - self._delay]["z"],
            delay=self._delay,
            z=self._z,
            buffers=request.buffers,
            statistics_of=replies.statistics_of,
            statistics_change=results.get(STATISTICS),
        )
        verdict = self._filter.judge(arrival)
        if not verdict.accepted:
            results = {name: torch.zeros_like(row) for name, row in results.items()}
        results["update"] = verdict.update
        if verdict.statistics_change is not None:
            results[STATISTICS] = verdict.statistics_change
        return results, accepted & verdict.accepted
