"""The Gaussian mechanism, for what a private run releases beside its training."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.config.catalog import TASKS
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.specs import Spec
from fedminimax.config.user_code import load_part
from fedminimax.privacy.accounting import gaussian_multiplier
from fedminimax.privacy.secret import Secret
from fedminimax.utils.digest import digest

Floats = NDArray[np.float64]

# The share of δ for the chance that a value which one row alone has passes the threshold for common values.
FOR_THRESHOLDS = 0.1
# The statistics that a run has share their precision in these proportions.
FOR_LABELS, FOR_ENCODING, FOR_GROUPS, FOR_CORRECTION = 1, 9, 4, 8


@dataclass(frozen=True)
class Mechanism:
    """Adds noise to sums in which each protected row, or client, has a part of length at most 1."""

    secret: Secret
    deviation: float
    threshold_delta: float = 0

    def part(self, share: float) -> Self:
        """Releases whose shares add up to 1 cost as much as a single one."""
        return replace(self, deviation=self.deviation / math.sqrt(share), threshold_delta=self.threshold_delta * share)

    def noisy(self, purpose: str, exact: Floats) -> Floats:
        # The same noise on two different sums would cancel out of their difference.
        rng = self.secret.stream(purpose, repr(self.deviation), digest(torch.from_numpy(exact)))
        return exact + rng.normal(0, self.deviation, exact.shape)

    def common(self, purpose: str, exact: Mapping[str, float], most_values: int) -> dict[str, float]:
        """Return the noisy counts of the values that are too common to be those of one protected unit.

        A unit has at most `most_values` of them. This is the sparse Gaussian histogram of Wilkins, Kifer, Zhang and
        Karrer (2022), whose δ adds to that of the noise.
        """
        values = sorted(exact)
        counts = self.noisy(f"{purpose} {digest(*values)}", np.array([exact[value] for value in values], float))
        threshold = 1 - self.deviation * NormalDist().inv_cdf(self.threshold_delta / most_values)
        return {value: count for value, count in zip(values, counts.tolist(), strict=True) if count > threshold}


@dataclass(frozen=True, kw_only=True)
class PrivacySpec(Spec):
    """How a run's ε and δ are shared out, and the mechanism for each share."""

    dp: str
    epsilon: float
    delta: float
    statistics_epsilon: float
    privacy_seed: str
    # Whether the encoding of the inputs is fitted to the rows.
    fits_encoding: bool
    # Whether the rows are parted into groups, and whether they are counted to correct the last model.
    has_groups: bool
    has_correction: bool

    @classmethod
    def of(cls, config: Any, **resolved: Any) -> Self:
        needs = load_part(TASKS, config.task).row_needs(config)
        return super().of(config, has_groups=needs.has_subgroups, has_correction=needs.for_correction, **resolved)

    @property
    def gaussian_delta(self) -> float:
        """The part of δ that is left for Gaussian noise."""
        return self.delta * (1 - FOR_THRESHOLDS if covers_statistics(self) else 1)

    @property
    def statistics_multiplier(self) -> float:
        if not covers_statistics(self):
            return math.inf
        return gaussian_multiplier(self.statistics_epsilon, self.gaussian_delta)

    def for_labels(self) -> Mechanism:
        return self._for_statistics(FOR_LABELS)

    def for_encoding(self) -> Mechanism:
        return self._for_statistics(FOR_ENCODING)

    def for_groups(self) -> Mechanism:
        assert self.has_groups
        return self._for_statistics(FOR_GROUPS)

    def for_correction(self) -> Mechanism:
        """It is drawn on after the training, and the accountant has counted all of it from the start."""
        assert self.has_correction
        return self._for_statistics(FOR_CORRECTION)

    def for_held_out(self) -> Mechanism:
        """Training has not seen those rows, so they have all of ε."""
        return Mechanism(Secret(self.privacy_seed), gaussian_multiplier(self.epsilon, self.delta))

    def _for_statistics(self, proportion: int) -> Mechanism:
        total = FOR_LABELS + FOR_ENCODING * self.fits_encoding
        total += FOR_GROUPS * self.has_groups + FOR_CORRECTION * self.has_correction
        sensitivity = 2 if self.dp == "client" else 1  # A client is replaced, and a row is left blank.
        deviation = sensitivity * self.statistics_multiplier
        return Mechanism(Secret(self.privacy_seed), deviation, FOR_THRESHOLDS * self.delta).part(proportion / total)
