"""The weighted mean of a phase's replies, streamed group by group into one all-reduce."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.federation.aggregators import Aggregate, Aggregator
from fedminimax.federation.channel import Channel
from fedminimax.federation.messages import Cohort, Replies, Request
from fedminimax.utils.memory import upload

# A count crosses the all-reduce as two digits of this base, each of which float32 holds exactly.
COUNT_BASE = 4096


class MeanAggregator(Aggregator):
    """No rank holds more than a group's replies at a time, and the whole cohort must answer."""

    def collect(self, channel: Channel, request: Request, cohort: Cohort) -> Aggregate:
        mean = Mean(cohort.clients, cohort.weights, channel.like, channel.summed_as)
        for replies in channel.stream(request, cohort):
            mean.add(replies)
        means, gradients = mean.reduce(channel.communicator)
        vectors, changes = means["vectors"], means["buffer_changes"]
        reports = with_drift(means["reports"], vectors)
        return Aggregate(vectors, changes, reports, gradients, replies.releases, cohort.clients, cohort.clients)


def with_drift(reports: dict[str, Tensor], vectors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The drift is the clients' root-mean-square distance from their mean."""
    if "squared_update" in (reports := dict(reports)):
        reports["update_norm"] = norm = vectors["update"].norm()
        reports["client_drift"] = (reports.pop("squared_update") - norm.square()).clamp(min=0).sqrt()
    return reports


class Mean:
    def __init__(self, cohort: Indices, weights: NDArray[Any], like: Tensor, wire: torch.dtype) -> None:
        """A rank sums like `like`, and its sums of vectors cross the all-reduce as `wire`."""
        self._cohort, self._like, self._wire = cohort, like, wire
        self._shares = weights / weights.sum()
        self._sums: dict[tuple[str, str], Tensor] = {}
        self._gradients = 0

    def add(self, replies: Replies) -> None:
        places = np.searchsorted(self._cohort, replies.clients)
        shares, only_first = self._on_device(np.stack([self._shares[places], places == 0]))
        for name, rows in replies.vectors.items():
            self._add("vectors", name, shares, rows)
        for name, rows in replies.buffer_changes.items():
            # The mean of counters is no counter: they are copied from the cohort's first client.
            self._add("buffer_changes", name, shares if rows.is_floating_point() else only_first, rows)
        for name, rows in replies.reports.items():
            self._add("reports", name, shares, rows)
        if "train_loss" in replies.reports and "update" in replies.vectors:
            self._add("reports", "squared_update", shares, replies.vectors["update"].norm(dim=1).square())
        self._gradients += replies.gradients

    def reduce(self, communicator: Communicator) -> tuple[dict[str, dict[str, Tensor]], Tensor]:
        """The means by kind and name, and the number of gradients taken, over all ranks."""
        self._sums["gradients", ""] = self._on_device(np.array(divmod(self._gradients, COUNT_BASE)))
        by_type: dict[torch.dtype, list[tuple[str, str]]] = defaultdict(list)
        for kind, name in sorted(self._sums):
            by_type[self._wire if kind == "vectors" else self._like.dtype].append((kind, name))
        means: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for dtype, keys in by_type.items():
            sums = [self._sums[key] for key in keys]
            if communicator.world_size > 1:
                flat = communicator.sum(torch.cat([total.flatten() for total in sums]).to(dtype)).to(self._like.dtype)
                sums = list(map(Tensor.view_as, flat.split([total.numel() for total in sums]), sums))
            for (kind, name), total in zip(keys, sums, strict=True):
                means[kind][name] = total
        high, low = means.pop("gradients")[""].long()
        return means, high * COUNT_BASE + low

    def _on_device(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self._like.device, self._like.dtype)

    def _add(self, kind: str, name: str, shares: Tensor, rows: Tensor) -> None:
        total = torch.tensordot(shares, rows.to(shares.dtype), dims=1)
        self._sums[kind, name] = self._sums[kind, name].add_(total) if (kind, name) in self._sums else total
