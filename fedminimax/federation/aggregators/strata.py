"""Groups of like clients, within each of which a robust rule works.

A rule goes by the majority, so it takes the few clients that hold a label for attackers. Each such label gets a stratum
of its holders. Every stratum is drawn from in each round, and weighs as much as its share of the clients.
"""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedminimax.data import Partition
from fedminimax.data.dataset import Indices
from fedminimax.errors import InputError
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.tasks import Task
from fedminimax.utils.text import counted

Mask = NDArray[np.bool_]
Shares = NDArray[np.float64]

# Of `_richness`. A rule overlooks a label in which the median client is poor. Those rich in it make up its stratum.
POOR, RICH = 1 / 3, 1 / 2
# These deal rows without a look at their labels.
BLIND_PARTITIONS = ("iid", "quantity", "shared")
OTHERS = "others"


@dataclass(frozen=True, kw_only=True)
class StrataSpec(Defence):
    strata: bool
    dp: str
    partition: str
    clients_per_round: int
    given: frozenset[str]

    def forbids(self, cohort: int) -> bool:
        """Whether the user has asked for fewer clients a round than that. A default grows to fit."""
        return "clients_per_round" in self.given and self.clients_per_round < cohort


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


def stratify(task: Task, partition: Partition, spec: StrataSpec) -> Strata:
    """The run's strata. Their quotas may add up to more than a default --clients-per-round."""
    clients = len(partition)
    single = Strata.single(clients, spec.clients_per_round)
    # Strata would give a private run's labels away.
    if not (spec.strata and spec.is_robust and spec.dp == "none" and (labels := task.told_apart())):
        return single

    train = task.dataset.train
    counts = np.stack([partition.counts_of(train, own) for own in labels.values()], axis=1)
    # A site that joined late has not told its labels, and no site hears another's.
    known = partition.counts_of(train, range(len(task.dataset.strata))) > 0
    if not known.any():
        return single
    richness = _richness(counts, partition.sizes)
    overlooked = _overlooked(richness[known], counts[known], partition.sizes[known])
    if not overlooked.any():
        return single

    names, richness = list(itertools.compress(labels, overlooked)), richness[:, overlooked]
    fewest = spec.candidates_needed()
    of_client = _grouped(richness, fewest)
    if of_client is None:
        raise _too_few_holders(spec, names, richness)
    found, of_client = np.unique(of_client, return_inverse=True)
    if len(found) == 1:
        return Strata.single(clients, _cohort(spec, clients, 1, fewest))
    quotas = _quotas(np.bincount(of_client), fewest, _cohort(spec, clients, len(found), fewest))
    return Strata([[*names, OTHERS][stratum] for stratum in found], of_client, quotas)


def _richness(counts: Indices, sizes: Indices) -> Shares:
    """[clients, labels]: a client's share of a label, over the mean share at the clients where its rows are."""
    shares = counts / sizes[:, None]
    typical = (counts * shares).sum(0) / counts.sum(0).clip(min=1)
    return np.divide(shares, typical, out=np.zeros_like(shares), where=typical > 0)


def _overlooked(richness: Shares, counts: Indices, sizes: Indices) -> Mask:
    """Which labels a rule would overlook."""
    median = np.quantile(richness, 0.5, axis=0, method="lower")
    overlooked = counts.any(0) & (median < POOR)
    if len(overlooked) == 2:  # Without one of two labels there is nothing to learn.
        return overlooked
    # Of many labels, some are merely rare: they have about as many holders as a deal at random would give them.
    by_chance = (1 - (1 - counts.sum(0) / sizes.sum()) ** sizes[:, None]).sum(0)
    return overlooked & ~((median == 0) & (np.count_nonzero(counts, axis=0) > by_chance / 2))


def _grouped(richness: Shares, fewest: int) -> Indices | None:
    """Each client's label, or one past the last for the others. None unless each label can have `fewest` holders."""
    others = richness.shape[1]
    strata = np.where(richness.max(1) > RICH, richness.argmax(1), others)
    for label in range(others):  # A small stratum takes the richest holders that can be spared.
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


def _cohort(spec: StrataSpec, clients: int, strata: int, fewest: int) -> int:
    least = strata * fewest
    if spec.forbids(least):
        raise InputError(
            f"to tolerate {spec.tolerate} hostile, the rule needs {fewest} clients a round from each stratum of like "
            f"clients, and the labels make {strata} of those. Give --clients-per-round {least} or more."
        )
    return min(max(spec.clients_per_round, least), clients)


def _quotas(sizes: Indices, fewest: int, cohort: int) -> list[int]:
    """Each has the fewest, and each further place goes to the stratum of which the smallest part is then drawn."""
    quotas = np.full(len(sizes), fewest)
    for _ in range(cohort - quotas.sum()):
        quotas[np.argmin(quotas / sizes)] += 1
    return quotas.tolist()


def _too_few_holders(spec: StrataSpec, names: list[str], richness: Shares) -> InputError:
    holders, fewest = np.count_nonzero(richness, axis=0), spec.candidates_needed()
    if holders.min() < fewest:
        problem = f"only {holders.min():,} can be found for the {names[holders.argmin()]} rows"
    else:
        problem = f"there are too few to give each of {len(names):,} such labels its own"
    mean = "--aggregator mean" + (" with no --pre-aggregator" if spec.pre_aggregator else "")
    return InputError(
        "a robust rule takes the few clients that hold a label for attackers, unless they form a stratum. That takes "
        f"{counted(fewest, 'client')} to tolerate {spec.tolerate} hostile, and {problem}. "
        f"Give {', or '.join([*_fixes(spec, richness), mean])}, which withstands no attack."
    )


def _fixes(spec: StrataSpec, richness: Shares) -> list[str]:
    """Flags with which the rule can work."""
    fixes = []
    choices = {"--drop-ratio 0": replace(spec, drop_ratio=0)} if spec.drop_ratio else {}
    for less in range(min(spec.tolerate - 1, len(richness) // 2), 0, -1):
        choices[f"--tolerate {less}"] = replace(spec, tolerate=less)
    for flags, changed in choices.items():
        fewest = changed.candidates_needed()
        if (of_client := _grouped(richness, fewest)) is not None:
            least = len(np.unique(of_client)) * fewest
            fixes.append(f"{flags} --clients-per-round {least}" if spec.forbids(least) else flags)
            break
    fewest = spec.candidates_needed()
    if spec.partition not in ("natural", *BLIND_PARTITIONS) and fewest <= len(richness):
        too_small = spec.clients_per_round < fewest
        fixes.append(f"--partition iid --clients-per-round {fewest}" if too_small else "--partition iid")
    return fixes
