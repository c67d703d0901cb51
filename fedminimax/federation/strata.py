"""Groups of like clients, within each of which a robust rule works.

A rule goes by the majority, so it takes the few clients that hold a label for attackers. Each such label gets a stratum
of its holders. Every stratum is drawn from in each round, and weighs as much as its share of the clients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedminimax.config import Config, threats
from fedminimax.config.settings import adapted
from fedminimax.data import Partition
from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError
from fedminimax.phrases import counted
from fedminimax.tasks import Task

Mask = NDArray[np.bool_]
Shares = NDArray[np.float64]

# A rule overlooks a label if the median client's share of it is less than this part of the mean share.
OVERLOOKED_BELOW = 0.25
# These deal rows without a look at their labels.
BLIND_PARTITIONS = ("iid", "quantity", "shared")
OTHERS = "others"


@dataclass(frozen=True)
class Strata:
    names: list[str]
    # Each client's stratum.
    of_client: Indices
    # How many of a round's candidates each stratum gives.
    quotas: list[int]

    @classmethod
    def single(cls, clients: int, cohort: int) -> Self:
        return cls(["all"], np.zeros(clients, np.int64), [min(cohort, clients)])

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def members(self) -> list[Indices]:
        return [np.flatnonzero(self.of_client == stratum) for stratum in range(len(self))]

    @cached_property
    def shares(self) -> Shares:
        return np.bincount(self.of_client) / len(self.of_client)

    def among(self, clients: Indices) -> list[Mask]:
        """For each stratum, which of these clients are in it."""
        return [self.of_client[clients] == stratum for stratum in range(len(self))]

    def weights(self, clients: Indices) -> Shares:
        """In a mean over these clients, the weights that give each stratum its share."""
        strata = self.of_client[clients]
        return self.shares[strata] / np.bincount(strata)[strata]


def stratify(task: Task, partition: Partition) -> Strata:
    """The run's strata. Their quotas may add up to more than a default --clients-per-round."""
    config = adapted(task.config, clients=len(partition))
    single = Strata.single(len(partition), config.clients_per_round)
    if not (config.strata and threats.is_robust(config) and (labels := task.told_apart())):
        return single
    if config.dp != "none":
        _check_private(config)
        return single

    classes = task.dataset.train.labels.cpu().numpy()
    counts = np.stack([partition.counts_of(np.isin(classes, own)) for own in labels.values()], axis=1)
    # A real site that joined late has not told its labels.
    known = partition.counts_of(np.ones(len(classes), dtype=bool)) > 0
    shares = counts / partition.sizes[:, None]
    overlooked = _overlooked(shares[known], partition.sizes[known])
    if not overlooked.any():
        return single

    names = [name for name, chosen in zip(labels, overlooked, strict=True) if chosen]
    richness = shares[:, overlooked] / shares[known][:, overlooked].mean(0)
    fewest = threats.candidates_needed(config)
    of_client = _grouped(richness, fewest)
    if of_client is None:
        raise _too_few_holders(config, names, richness)
    found, of_client = np.unique(of_client, return_inverse=True)
    if len(found) == 1:
        return single
    quotas = _quotas(np.bincount(of_client), fewest, _cohort(config, len(found), fewest))
    return Strata([[*names, OTHERS][stratum] for stratum in found], of_client, quotas)


def _overlooked(shares: Shares, sizes: Indices) -> Mask:
    """Which labels a rule would overlook. `shares` is [clients, labels]."""
    mean, median = shares.mean(0), np.quantile(shares, 0.5, axis=0, method="lower")
    overlooked = median < OVERLOOKED_BELOW * mean
    if shares.shape[1] == 2:  # Without one of two labels there is nothing to learn.
        return overlooked
    # Of many labels, some are merely rare: they have about as many holders as a deal at random would give them.
    by_chance = (1 - (1 - mean) ** sizes[:, None]).sum(0)
    return overlooked & ~((median == 0) & ((shares > 0).sum(0) > by_chance / 2))


def _grouped(richness: Shares, fewest: int) -> Indices | None:
    """Each client's label, or one past the last for the others. None unless each label can have `fewest` holders.

    `richness` is [clients, labels]: a client's share of the label, over the mean share.
    """
    others = richness.shape[1]
    strata = np.where(richness.max(1) > 1, richness.argmax(1), others)
    for label in range(others):
        for client in np.argsort(-richness[:, label], kind="stable")[: np.count_nonzero(richness[:, label])]:
            sizes = np.bincount(strata, minlength=others + 1)
            if sizes[label] >= fewest:
                break
            if strata[client] == others or sizes[strata[client]] > fewest:
                strata[client] = label
    sizes = np.bincount(strata, minlength=others + 1)
    if sizes[:others].min() < fewest:
        return None
    if sizes[others] < fewest:
        strata[strata == others] = richness[strata == others].argmax(1)
    return strata


def _cohort(config: Config, strata: int, fewest: int) -> int:
    least = strata * fewest
    if config.clients_per_round < least and "clients_per_round" in config.given:
        raise InputError(
            f"the clients' labels differ so much that the rule must work within {strata} strata. Each must give "
            f"{fewest} clients a round to tolerate {config.tolerate} hostile, and --clients-per-round is "
            f"{config.clients_per_round}. Give --clients-per-round {least} or more."
        )
    return min(max(config.clients_per_round, least), config.clients)


def _quotas(sizes: Indices, fewest: int, cohort: int) -> list[int]:
    """Each has the fewest, and each further place goes to the stratum of which the smallest part is then drawn."""
    quotas = np.full(len(sizes), fewest)
    for _ in range(cohort - quotas.sum()):
        quotas[np.argmin(quotas / sizes)] += 1
    return quotas.tolist()


def _check_private(config: Config) -> None:
    """By the settings alone, since even a refusal that depended on the labels would tell of them."""
    if config.partition not in BLIND_PARTITIONS:
        raise InputError(
            "a robust rule needs strata where few clients hold a label, and under --dp they would give the labels "
            "away. Give --aggregator mean with no --pre-aggregator, or --strata false if most clients hold every label."
        )


def _too_few_holders(config: Config, names: list[str], richness: Shares) -> InputError:
    def fits(**changes: float) -> bool:
        return _grouped(richness, threats.candidates_needed(adapted(config, **changes))) is not None

    holders, fewest = np.count_nonzero(richness, axis=0), threats.candidates_needed(config)
    if holders.min() < fewest:
        problem = f"the {names[holders.argmin()]} rows are at only {holders.min():,}"
    else:
        problem = f"the clients cannot give each of {len(names):,} such labels a stratum of its own"
    fixes = []
    if config.drop_ratio and fits(drop_ratio=0):
        fixes.append("--drop-ratio 0")
    if less := next((less for less in range(min(config.tolerate - 1, holders.min()), 0, -1) if fits(tolerate=less)), 0):
        fixes.append(f"--tolerate {less}")
    if config.partition != "natural" and fewest <= config.clients:
        fixes.append("--partition iid")
    fixes.append("--aggregator mean" + (" with no --pre-aggregator" if config.pre_aggregator else ""))
    return InputError(
        "a robust rule takes the few clients that hold a label for attackers, unless they form a stratum. That takes "
        f"{counted(fewest, 'client')} to tolerate {config.tolerate} hostile, and {problem}. "
        f"Give {', or '.join(fixes)}, which withstands no attack."
    )
