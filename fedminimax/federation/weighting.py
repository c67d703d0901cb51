"""Whom a round draws and what each reply weighs. Together they decide which objective a run optimises.

A cohort that is drawn evenly and weighed by size gives small clients too much say, since a reply is weighed only
against those drawn with it. So for the pooled objective, client i is drawn with the chance πᵢ = min(1, nᵢ/τ), and
weighs nᵢ/πᵢ = max(nᵢ, τ), where τ makes the chances add up to the cohort's size. Every cohort's weights then add up to
all the rows, and its mean is unbiased (Horvitz, Thompson, 1952).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedminimax.config import Config
from fedminimax.config.aggregation import weighs_by_samples
from fedminimax.data.dataset import Indices
from fedminimax.data.partition import are_even

Floats = NDArray[np.float64]


class Weighting(NamedTuple):
    # Each client's weight in the objective, and in the mean of a cohort that it is in.
    in_objective: Indices
    in_cohort: Indices | Floats
    # Each client's chance to be drawn. None if all have the same.
    inclusion: Floats | None = None


def simplest_for(config: Config, sizes: Indices, has_variates: bool) -> str:
    """The --weighting that reaches the run's objective with even draws, if there is one."""
    if config.weighting != "pooled":
        return config.weighting
    # Stored variates remove the bias of an even draw by themselves, and must be summed by size to do so.
    return "equal" if are_even(sizes) else "samples" if has_variates else "pooled"


def weighting_for(config: Config, sizes: Indices) -> Weighting:
    if not weighs_by_samples(config):
        return Weighting(np.ones_like(sizes), np.ones_like(sizes))
    if config.weighting == "samples" or config.clients_per_round >= len(sizes):
        return Weighting(sizes, sizes)
    threshold = _threshold(sizes, config.clients_per_round)
    return Weighting(sizes, np.maximum(sizes, threshold), np.minimum(1, sizes / threshold))


def draw_by_inclusion(inclusion: Floats, rng: np.random.Generator) -> Indices:
    """Systematic sampling (Madow, 1949): lay the chances end to end, shuffled, and take a client at every unit."""
    order = rng.permutation(len(inclusion))
    ends = inclusion[order].cumsum()
    return order[ends[:-1].searchsorted(rng.random() + np.arange(round(ends[-1])), side="right")]


def _threshold(sizes: Indices, cohort: int) -> float:
    """τ. With the k largest clients always drawn, the rest share the other places by size."""
    rows_of_the_rest = sizes.sum() - np.append(0, np.sort(sizes)[::-1][: cohort - 1].cumsum())
    return float((rows_of_the_rest / (cohort - np.arange(cohort))).min())
