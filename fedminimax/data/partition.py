"""Who holds which rows, and how the settings choose it."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.config.catalog import PARTITIONS
from fedminimax.config.user_code import call_part, load_part
from fedminimax.data.dataset import Dataset, Indices, Samples
from fedminimax.data.specs import DealSpec
from fedminimax.errors import InputError, suggestion
from fedminimax.utils.digest import digest
from fedminimax.utils.randomness import stream

# Sizes within this ratio count as equal. Dealing rows evenly leaves them a row apart.
EVEN_RATIO = 1.05


@dataclass(frozen=True)
class Partition:
    """Client i holds `rows[starts[i] : starts[i] + sizes[i]]`. Three flat arrays, so a million clients are cheap."""

    rows: Indices
    starts: Indices
    sizes: Indices
    # What the data calls its clients, where it names them.
    names: NDArray[Any] | None = None

    @classmethod
    def of_runs(cls, rows: Indices, sizes: Indices) -> Self:
        return cls(rows, np.cumsum(sizes) - sizes, sizes)

    @classmethod
    def of_owners(cls, owners: Indices) -> Self:
        return cls.of_runs(np.argsort(owners, kind="stable"), np.bincount(owners))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, client: int) -> Indices:
        return self.rows[self.starts[client] : self.starts[client] + self.sizes[client]]

    def name(self, client: int) -> str:
        return str(client if self.names is None else self.names[client])

    def spread(self, most: int) -> Indices:
        """All the clients, or `most` of them evenly spaced."""
        return np.linspace(0, len(self) - 1, min(most, len(self))).round().astype(np.int64)

    def counts_of(self, train: Samples, strata: Sequence[int]) -> Indices:
        """Return how many rows of these strata each client holds. They are classes, unless the labels are numbers."""
        so_far = np.append(0, np.isin(train.strata, strata)[self.rows].cumsum())
        return so_far.take(self.starts + self.sizes) - so_far[self.starts]

    def digest(self) -> str:
        return digest(torch.from_numpy(self.rows), torch.from_numpy(self.sizes))

    def mean_class_shares(self, labels: Indices, classes: int) -> NDArray[np.float64] | None:
        """Each class's share of a client's rows, as the mean over the clients. None if that is its pooled share."""
        if are_even(self.sizes):
            return None
        return np.bincount(labels[self.rows], np.repeat(1 / self.sizes, self.sizes), classes) / len(self)

    def class_counts(self, clients: Indices, labels: Indices, classes: int) -> Indices:
        """A [clients, classes] table of sample counts. A row with no label is in none."""
        return np.stack([np.bincount(labels[self[client]] + 1, minlength=classes + 1)[1:] for client in clients])


def are_even(sizes: Indices) -> bool:
    return bool(sizes.max() <= EVEN_RATIO * sizes.min())


def deal(spec: DealSpec, dataset: Dataset) -> tuple[DealSpec, Partition]:
    """Partition the training rows. The returned spec has the partition, clients and cohort that the data allows."""
    train, members = dataset.train, None
    name = spec.partition if train.owners is None or "partition" in spec.given else "natural"
    if train.groups is not None and name not in ("natural", "shared"):  # Each group is dealt as its first row.
        _, firsts, members = np.unique(train.groups, return_index=True, return_inverse=True)
        dataset = replace(dataset, train=train.select(firsts))
    spec = _fit_clients(spec, name, dataset, "training rows" if members is None else "training groups")
    options = {setting: getattr(spec, setting) for setting in settings_of(name)}
    partitioner, rng = load_part(PARTITIONS, name), stream(spec.partition_seed, "partition")
    if name in PARTITIONS:
        dealt = partitioner(dataset, spec.clients, rng, **options)
    else:
        labels = dataset.train.strata.copy()
        dealt = _of_users_owners(call_part("partition", partitioner, labels, spec.clients, rng), len(labels), spec)
    if members is None:
        return spec, dealt
    owners = np.empty(len(dataset.train), dtype=np.int64)
    owners[dealt.rows] = np.repeat(np.arange(len(dealt)), dealt.sizes)
    return spec, Partition.of_owners(owners[members])


def dealing_caveats(partition: str, dataset: Dataset) -> list[str]:
    if dataset.train.owners is None or partition == "natural":
        return []
    return [f"the clients that the data names are ignored: --partition is {partition}."]


def alone(name: str, dataset: Dataset, partition: Partition) -> tuple[Dataset, Partition]:
    """The training rows of one client, as a federation of one."""
    names = [partition.name(client) for client in range(len(partition))]
    if name not in names:
        hint = suggestion(name, names[:1000])
        raise InputError(f"--only-client: there is no client {name!r}.{hint} `fedminimax partition` lists them.")
    rows = partition[names.index(name)]
    whole = Partition.of_owners(np.zeros(len(rows), dtype=np.int64))
    return replace(dataset, train=dataset.train.select(rows)), replace(whole, names=np.array([name]))


def settings_of(partition: str) -> list[str]:
    """The settings that a partitioner uses are its keyword-only parameters."""
    if partition not in PARTITIONS:
        return []
    parameters = inspect.signature(PARTITIONS.load(partition)).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def _of_users_owners(returned: Any, rows: int, spec: DealSpec) -> Partition:
    owners = np.asarray(returned, dtype=object if isinstance(returned, list) else None)
    if owners.shape != (rows,) or not set(owners.astype(str)) <= set(map(str, range(spec.clients))):
        raise InputError(f"your partition must return {rows:,} whole numbers: each row's client, below {spec.clients}.")
    if empty := np.setdiff1d(range(spec.clients), owners.astype(np.int64)).tolist():
        raise InputError(f"your partition leaves client {empty[0]} without rows. Give each some, or lower --clients.")
    return Partition.of_owners(owners.astype(np.int64))


def _fit_clients(spec: DealSpec, partition: str, dataset: Dataset, unit: str) -> DealSpec:
    clients = spec.clients
    if partition == "natural":
        if dataset.train.owners is None:
            raise InputError("--partition natural needs data that names its clients, such as an .npz with `client`.")
        clients = len(np.unique(dataset.train.owners))
        if "clients" in spec.given and spec.clients != clients:
            raise InputError(
                f"--clients {spec.clients}, but the data names {clients} clients. "
                "Leave --clients out, or deal the rows anew with --partition."
            )
    elif partition != "shared" and clients > len(dataset.train):
        clients = len(dataset.train)
        if "clients" in spec.given:
            raise InputError(f"--clients {spec.clients} is more than the {clients} {unit}. Lower it.")
    if spec.clients_per_round > clients and "clients_per_round" in spec.given:
        raise InputError(f"--clients-per-round {spec.clients_per_round} is more than the {clients} clients. Lower it.")
    cohort = min(spec.clients_per_round, clients)
    return replace(spec, partition=partition, clients=clients, clients_per_round=cohort)
