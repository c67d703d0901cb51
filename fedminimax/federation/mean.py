"""The weighted mean of a phase's replies, streamed group by group into one all-reduce."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from fedminimax.communication import Communicator
from fedminimax.data.dataset import Indices
from fedminimax.federation.messages import Replies

# A count crosses the all-reduce as two digits of this base, each of which float32 holds exactly.
COUNT_BASE = 4096


class Mean:
    def __init__(self, cohort: Indices, weights: Indices, like: Tensor) -> None:
        self._cohort, self._like = cohort, like
        self._shares = like.new_tensor(weights / weights.sum())
        self._sums: dict[tuple[str, str], Tensor] = {}
        self._gradients = 0

    def add(self, replies: Replies) -> None:
        places = np.searchsorted(self._cohort, replies.clients)
        shares, only_first = self._shares[places], self._like.new_tensor(places == 0)
        for name, rows in replies.vectors.items():
            self._add("vectors", name, shares, rows)
        for name, rows in replies.buffer_changes.items():
            # The mean of counters is no counter: they are copied from the cohort's first client.
            self._add("buffer_changes", name, shares if rows.is_floating_point() else only_first, rows)
        for name, rows in replies.reports.items():
            self._add("reports", name, shares, rows)
        if "update" in replies.vectors:
            self._add("reports", "squared_update", shares, replies.vectors["update"].norm(dim=1).square())
        self._gradients += replies.gradients

    def reduce(self, communicator: Communicator) -> tuple[dict[str, dict[str, Tensor]], Tensor]:
        """The means by kind and name, and the number of gradients taken, over all ranks."""
        keys = sorted(self._sums)
        digits = self._like.new_tensor(divmod(self._gradients, COUNT_BASE))
        flat = communicator.sum(torch.cat([*(self._sums[key].flatten() for key in keys), digits]))
        *pieces, digits = flat.split([*(self._sums[key].numel() for key in keys), 2])
        means: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for (kind, name), piece in zip(keys, pieces, strict=True):
            means[kind][name] = piece.view_as(self._sums[kind, name])
        return means, digits[0].long() * COUNT_BASE + digits[1].long()

    def _add(self, kind: str, name: str, shares: Tensor, rows: Tensor) -> None:
        total = torch.tensordot(shares, rows.to(shares.dtype), dims=1)
        self._sums[kind, name] = self._sums[kind, name].add_(total) if (kind, name) in self._sums else total
