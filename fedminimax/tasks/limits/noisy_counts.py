"""Holding a model to its limits where the training rows are counted once, and with noise."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.metrics.binary import Flags
from fedminimax.statistics.thresholds import Spread
from fedminimax.tasks.limits.rates import ALL, ALL_CALLS, FALSE_ALERTS, RECALL, Cell, Floats, Limits, Rate, membership

# A gap of fewer deviations of its noise cannot be told from none.
SURE = 2


def rates_to_count(limits: Limits) -> list[Rate]:
    """A row is in one of these for its side, and in at most one more for each protected column.

    The rate of all rows is left out, since it follows from those of the two sides.
    """
    return [rate for rate in limits.counted if rate != ALL_CALLS]


def members_of(limits: Limits, cells: Sequence[Cell], places: Indices) -> Flags:
    """Return a matrix of [rates to count, rows]. `places` are the rows' places among the `cells`."""
    return membership(rates_to_count(limits), cells).astype(bool)[:, places]


class NoisyCounts:
    """Answers a correction's questions from the one release, so that they cost nothing more.

    Attributes:
        rows: Those of each of `Limits.counted`.
        noise: The deviation of each such rate's counts.
    """

    def __init__(self, limits: Limits, spread: Spread) -> None:
        parts = {rate: {RECALL, FALSE_ALERTS} if rate == ALL_CALLS else {rate} for rate in limits.counted}
        self._parts = np.array([[rate in own for rate in rates_to_count(limits)] for own in parts.values()], np.int64)
        self._limits, self._spread = limits, spread
        self.rows: Indices = self._parts @ spread.counts.sum(1)
        self.noise: Floats = spread.noise * np.sqrt(self._parts.sum(1))

    def __call__(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        calls = self._parts @ self._spread.above(question["cuts"].numpy())
        return {"rows": torch.from_numpy(self.rows), "calls": torch.from_numpy(calls)}

    def bounds(self) -> Floats:
        """Return the bounds that the noisy gaps must keep: the limits, less one deviation of the noise.

        Where the noise is large, that would be met by luck or by calling no row. A group's gap then moves the threshold
        only if it is sure to be one, and a budget of alerts keeps half of its size.
        """
        limits = self._limits
        deviations = np.linalg.norm(limits.differences() * self.noise / self.rows.clip(min=1), axis=1)
        bounds = np.array(list(limits.bounds.values()))
        is_budget = np.array([rate.group == ALL for rate in limits.bounds])
        return np.maximum(bounds - deviations, np.where(is_budget, bounds / 2, SURE * deviations))
