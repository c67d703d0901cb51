"""From Gaussian releases to (ε, δ) and back, by Google's dp-accounting.

A noise multiplier is the noise's deviation over the sensitivity of the sum that it is added to. The accountant of
privacy loss distributions (PLD) is the tighter one. The Rényi accountant also covers samples of fixed size and any
number of steps. Each gives an upper bound, so the lower one holds.
"""

import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np

from fedminimax.errors import InputError
from fedminimax.utils.requirements import check_versions

# How many draws there were of each kind. A kind is the number of releases made from the draw, or ALL_ROWS.
Releases = Mapping[int, int]
# One release from all of a client's rows, and not from a sample.
ALL_ROWS = 0

# Fewer than the library's own, since each takes a millisecond and calibration asks often.
ORDERS = (1.1, *np.arange(1.25, 6, 0.25).tolist(), 6, 6.5, 7, 7.5, *range(8, 16), 16, 18, 20, 24, 28, 32, 40, 48, 56)
ORDERS += (64, 96, 128, 192, 256, 512, 1024)
LEAST_MULTIPLIER, MOST_MULTIPLIER = 1e-2, 1e7
# A PLD lies on a grid. With less noise or a larger ε it takes seconds, and over more draws its rounding adds up.
LEAST_FOR_PLD, MOST_EPSILON_FOR_PLD, MOST_DRAWS_FOR_PLD = 0.5, 50, 10**6
# In deviations of one draw's privacy loss. Rounding to it costs about half a percent of ε.
GRID = 0.25
# At most so many points for each deviation of an unsampled loss.
FINEST = 500


@dataclass(frozen=True)
class Exposure:
    """How a protected unit comes into a release: `drawn` of `population` are, on average or exactly."""

    drawn: int = 1
    population: int = 1
    # Poisson sampling hides whether a unit is there. A sample of fixed size hides its replacement by any other.
    poisson: bool = True
    # A release from all the rows has this many times the noise multiplier.
    all_rows_factor: float = 1
    # The noise multiplier of what was released before the training.
    statistics: float = math.inf

    def epsilon(self, releases: Releases, multiplier: float, delta: float) -> float:
        renyi = self._by_renyi(releases, multiplier, delta)
        return min(renyi, self._by_pld(releases, multiplier, delta)) if 0 < renyi < 2 * MOST_EPSILON_FOR_PLD else renyi

    def check_reachable(self, releases: Releases, epsilon: float, delta: float) -> None:
        if self.epsilon(releases, MOST_MULTIPLIER, delta) > epsilon:
            raise InputError(f"no amount of noise keeps this run within --epsilon {epsilon:g}. Raise it, or --delta.")

    def multiplier(self, releases: Releases, epsilon: float, delta: float) -> float:
        """The least noise that keeps these releases within a reachable ε, to a thousandth."""
        # The cheap accountant narrows the search for the dear one.
        enough = _least(
            lambda noise: self._by_renyi(releases, noise, delta), epsilon, LEAST_MULTIPLIER, MOST_MULTIPLIER
        )
        if epsilon >= MOST_EPSILON_FOR_PLD or enough == LEAST_MULTIPLIER:
            return enough
        least = LEAST_MULTIPLIER if enough == MOST_MULTIPLIER else 0.8 * enough
        return _least(lambda noise: min(self._by_pld(releases, noise, delta), 1e9), epsilon, least, enough)

    def _by_renyi(self, releases: Releases, multiplier: float, delta: float) -> float:
        if not any(releases.values()) and self.statistics == math.inf:
            return 0.0
        least, known = math.inf, {1.0: 0.0}
        # Fractional orders and high ones take long. A divergence grows with its order, which rules most of them out.
        for order in sorted(ORDERS, key=lambda order: (order % 1 > 0, order)):
            of_statistics, below = order / (2 * self.statistics**2), max(each for each in known if each < order)
            if _from_divergence(order, of_statistics + known[below], delta) < least:
                total = sum(count * self._divergence(order, kind, multiplier) for kind, count in releases.items())
                least = min(least, _from_divergence(order, of_statistics + total, delta))
                if order % 1 == 0:  # The bound for a fractional order can be loose.
                    known[order] = total
        return least

    def _divergence(self, order: float, kind: int, multiplier: float) -> float:
        sampling = (1, 1, True) if kind == ALL_ROWS else (self.drawn, self.population, self.poisson)
        return _divergence(order, *sampling, self._of_kind(kind, multiplier))

    def _by_pld(self, releases: Releases, multiplier: float, delta: float) -> float:
        """A sample of fixed size gets no credit here."""
        precision, sampled = self.statistics**-2, {}
        for kind, count in releases.items():
            if kind != ALL_ROWS and self.poisson and self.drawn < self.population:
                sampled[self._of_kind(kind, multiplier)] = count
            else:  # Gaussian releases add up to one.
                precision += count / self._of_kind(kind, multiplier) ** 2
        if not any(sampled.values()):
            return _gaussian_epsilon(precision**-0.5, delta)
        if min(sampled) < LEAST_FOR_PLD or sum(sampled.values()) > MOST_DRAWS_FOR_PLD:
            return math.inf
        return _composed_epsilon(tuple(sampled.items()), self.drawn / self.population, precision, delta)

    def _of_kind(self, kind: int, multiplier: float) -> float:
        # k releases from one draw tell as much as one with 1/√k of the noise.
        return multiplier * self.all_rows_factor if kind == ALL_ROWS else multiplier / math.sqrt(kind)


@functools.lru_cache(maxsize=64)
def gaussian_multiplier(epsilon: float, delta: float) -> float:
    """Of a single release (Balle and Wang, 2018). It is rounded up, so that every installation draws the same noise."""
    return float(
        Context(prec=4, rounding=ROUND_CEILING).create_decimal(float(_library().get_sigma_gaussian(epsilon, delta)))
    )


def _least(epsilon_of: Callable[[float], float], epsilon: float, least: float, most: float) -> float:
    from scipy.optimize import brentq

    @functools.cache
    def excess(logarithm: float) -> float:
        return math.log(max(1e-9, epsilon_of(math.exp(logarithm))) / epsilon)

    if excess(math.log(least)) <= 0:
        return least
    if excess(math.log(most)) > 0:
        return most
    return math.exp(brentq(excess, math.log(least), math.log(most), xtol=2e-4) + 4e-4)


@functools.lru_cache(maxsize=4096)
def _gaussian_epsilon(multiplier: float, delta: float) -> float:
    return float(_library().get_epsilon_gaussian(multiplier, delta))


@functools.lru_cache(maxsize=4096)  # The runs of a sweep calibrate the same noise again and again.
def _composed_epsilon(sampled: tuple[tuple[float, int], ...], rate: float, precision: float, delta: float) -> float:
    """`sampled` has the number of draws for each multiplier. `precision` is that of the releases without sampling."""
    least = min(noise for noise, _ in sampled)
    deviation = rate * math.sqrt(math.expm1(least**-2))
    grid = max(GRID * deviation, (math.sqrt(precision) + 1 / least) / FINEST)
    losses = [_losses(noise, rate, grid).self_compose(count) for noise, count in sampled if count]
    losses += [_losses(precision**-0.5, 1, grid)] if precision else []
    return float(functools.reduce(lambda first, second: first.compose(second), losses).get_epsilon_for_delta(delta))


@functools.lru_cache(maxsize=256 * len(ORDERS))
def _from_divergence(order: float, divergence: float, delta: float) -> float:
    return float(_library().rdp.compute_epsilon([order], [divergence], delta)[0])


@functools.lru_cache(maxsize=256 * len(ORDERS))
def _divergence(order: float, drawn: int, population: int, poisson: bool, multiplier: float) -> float:
    # Mironov (2017). The library is not asked, since its releases differ on the sensitivity of a replaced unit.
    unsampled = order / (2 * multiplier**2)
    if drawn >= population:
        return unsampled
    library = _library()
    gaussian, relations = library.GaussianDpEvent(multiplier), library.NeighboringRelation
    if poisson:
        relation, event = relations.ADD_OR_REMOVE_ONE, library.PoissonSampledDpEvent(drawn / population, gaussian)
    else:
        relation, event = relations.REPLACE_ONE, library.SampledWithoutReplacementDpEvent(population, drawn, gaussian)
    # Sampling never harms, but the bound for a large sample of fixed size is looser than the one without sampling.
    return float(np.fmin(unsampled, library.rdp.RdpAccountant([order], relation).compose(event).rdp[0]))


@functools.lru_cache(maxsize=64)
def _losses(multiplier: float, rate: float, grid: float) -> Any:
    return _library().pld.privacy_loss_distribution.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=grid
    )


@functools.cache
def _library() -> Any:
    check_versions("privacy")
    try:
        import dp_accounting
    except ImportError:
        raise InputError('--dp needs dp-accounting. Run: pip install "fedminimax[privacy]"') from None
    # It warns of each order that it has to leave out, which only makes ε an upper bound.
    logging.getLogger("absl").setLevel(logging.ERROR)
    return dp_accounting
