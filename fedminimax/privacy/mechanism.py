"""The Gaussian mechanism, for what a private run releases beside its training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.config import Config
from fedminimax.config.privacy import covers_statistics, fits_columns
from fedminimax.privacy.accounting import gaussian_multiplier
from fedminimax.privacy.secret import Secret
from fedminimax.utils.digest import digest

Floats = NDArray[np.float64]

# Of δ: the chance that a value which one row alone has passes the threshold for common values.
FOR_THRESHOLDS = 0.1
# Of the statistics' precision, where there are columns too.
FOR_LABELS = 0.1


@dataclass(frozen=True)
class Mechanism:
    """Adds noise to sums in which each protected row, or client, has a part of length at most 1."""

    secret: Secret
    deviation: float
    threshold_delta: float = 0

    @classmethod
    def for_labels(cls, config: Config) -> Self:
        return cls._for_statistics(config).part(FOR_LABELS if fits_columns(vars(config)) else 1)

    @classmethod
    def for_columns(cls, config: Config) -> Self:
        return cls._for_statistics(config).part(1 - FOR_LABELS)

    @classmethod
    def for_held_out(cls, config: Config) -> Self:
        """Training has not seen those rows, so they have all of ε."""
        return cls(Secret(config.privacy_seed), gaussian_multiplier(config.epsilon, config.delta))

    @classmethod
    def _for_statistics(cls, config: Config) -> Self:
        sensitivity = 2 if config.dp == "client" else 1  # A client is replaced, and a row is left blank.
        deviation = sensitivity * statistics_multiplier(config)
        return cls(Secret(config.privacy_seed), deviation, FOR_THRESHOLDS * config.delta)

    def part(self, share: float) -> Self:
        """Releases whose shares add up to 1 cost as much as a single one."""
        return replace(self, deviation=self.deviation / math.sqrt(share), threshold_delta=self.threshold_delta * share)

    def noisy(self, purpose: str, exact: Floats) -> Floats:
        # The same noise on two different sums would cancel out of their difference.
        rng = self.secret.stream(purpose, repr(self.deviation), digest(torch.from_numpy(exact)))
        return exact + rng.normal(0, self.deviation, exact.shape)

    def common(self, purpose: str, exact: Mapping[str, float], most_values: int) -> dict[str, float]:
        """The noisy counts of the values that are too common to be one row's, or one client's, who has `most_values`.

        This is the sparse Gaussian histogram of Wilkins, Kifer, Zhang and Karrer (2022), whose δ adds to that of the
        noise.
        """
        values = sorted(exact)
        counts = self.noisy(f"{purpose} {digest(*values)}", np.array([exact[value] for value in values], float))
        threshold = 1 - self.deviation * NormalDist().inv_cdf(self.threshold_delta / most_values)
        return {value: count for value, count in zip(values, counts.tolist(), strict=True) if count > threshold}


def gaussian_delta(config: Config) -> float:
    return config.delta * (1 - FOR_THRESHOLDS if covers_statistics(config) else 1)


def statistics_multiplier(config: Config) -> float:
    if not covers_statistics(config):
        return math.inf
    return gaussian_multiplier(config.statistics_epsilon, gaussian_delta(config))
