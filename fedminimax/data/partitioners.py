"""The ways to deal rows to clients. None leaves a client empty, and none retries until it succeeds."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedminimax.data.dataset import Dataset, Indices
from fedminimax.data.partition import Partition
from fedminimax.errors import InputError


def iid(dataset: Dataset, clients: int, rng: Generator) -> Partition:
    count = len(dataset.train)
    return Partition.of_runs(rng.permutation(count), _equal_sizes(count, clients))


def label(dataset: Dataset, clients: int, rng: Generator, *, similarity: float) -> Partition:
    labels = dataset.train.strata
    aside, rest = np.split(rng.permutation(len(labels)), [round(similarity * len(labels))])
    scattered = rng.permutation(len(labels)) < len(aside)
    rows = np.empty(len(labels), dtype=np.int64)
    rows[scattered] = aside
    rows[~scattered] = rest[np.argsort(labels[rest], kind="stable")]
    return Partition.of_runs(rows, _equal_sizes(len(rows), clients))


def dirichlet(dataset: Dataset, clients: int, rng: Generator, *, concentration: float) -> Partition:
    by_class = _shuffled_classes(dataset, rng)
    stock = np.array([len(rows) for rows in by_class])
    taken = np.zeros((clients, len(stock)), dtype=np.int64)
    for client, size in enumerate(_equal_sizes(len(dataset.train), clients)):
        log_weights = _log_gamma(concentration, len(stock), rng)
        # Each turn either fills the client or uses a class up.
        while missing := size - taken[client].sum():
            left = np.flatnonzero(stock)
            drawn = np.minimum(rng.multinomial(missing, _softmax(log_weights[left])), stock[left])
            taken[client, left] += drawn
            stock[left] -= drawn
    owners = np.empty(len(dataset.train), dtype=np.int64)
    for rows, counts in zip(by_class, taken.T, strict=True):
        owners[rows] = np.repeat(np.arange(clients), counts)
    return Partition.of_owners(owners)


def shards(dataset: Dataset, clients: int, rng: Generator, *, classes_per_client: int) -> Partition:
    by_class = _shuffled_classes(dataset, rng)
    holders = _holders_per_class([len(rows) for rows in by_class], clients, classes_per_client)
    free_slots = np.full(clients, classes_per_client)
    owners = np.empty(len(dataset.train), dtype=np.int64)
    for rows, count in zip(by_class, holders, strict=True):
        # Serving the emptiest clients first guarantees that each ends with distinct classes.
        chosen = np.argsort(rng.random(clients) - free_slots)[:count]
        free_slots[chosen] -= 1
        owners[rows] = np.repeat(chosen, _equal_sizes(len(rows), count))
    return Partition.of_owners(owners)


def quantity(dataset: Dataset, clients: int, rng: Generator, *, concentration: float) -> Partition:
    count = len(dataset.train)
    sizes = 1 + rng.multinomial(count - clients, _softmax(_log_gamma(concentration, clients, rng)))
    return Partition.of_runs(rng.permutation(count), sizes)


def natural(dataset: Dataset, clients: int, rng: Generator) -> Partition:
    assert dataset.train.owners is not None
    names, owners = np.unique(dataset.train.owners, return_inverse=True)
    return replace(Partition.of_owners(owners), names=names)


def shared(dataset: Dataset, clients: int, rng: Generator) -> Partition:
    count = len(dataset.train)
    return Partition(np.arange(count), np.zeros(clients, dtype=np.int64), np.full(clients, count))


def _equal_sizes(total: int, parts: int) -> Indices:
    return total // parts + (np.arange(parts) < total % parts)


def _shuffled_classes(dataset: Dataset, rng: Generator) -> list[Indices]:
    labels = dataset.train.strata
    return [rng.permutation(np.flatnonzero(labels == value)) for value in np.unique(labels)]


def _log_gamma(shape: float, count: int, rng: Generator) -> NDArray[np.float64]:
    """Logarithms of Gamma draws. At a small shape the draws themselves underflow to zero."""
    return np.log(rng.gamma(shape + 1, size=count)) - rng.exponential(size=count) / shape


def _softmax(logs: NDArray[np.float64]) -> NDArray[np.float64]:
    weights = np.exp(logs - logs.max())
    return weights / weights.sum()


def _holders_per_class(class_sizes: list[int], clients: int, classes_per_client: int) -> Indices:
    """Share the clients' slots among the classes, so that shards are as equal in size as they can be."""
    slots, classes = clients * classes_per_client, len(class_sizes)
    most = np.minimum(class_sizes, clients)
    setting = f"--partition shards with {clients} clients and --classes-per-client {classes_per_client}"
    if slots < classes:
        raise InputError(f"{setting} leaves some of the {classes} classes without a client. Raise one of the two.")
    if slots > most.sum():
        raise InputError(f"{setting} needs more classes or rows than the data has ({classes} classes). Lower one.")
    # Every class has one holder. Each further slot goes to the class whose shards are then largest.
    bidders = np.repeat(np.arange(classes), most - 1)
    bids = np.concatenate([size / np.arange(2, limit + 1) for size, limit in zip(class_sizes, most, strict=True)])
    return 1 + np.bincount(bidders[np.argsort(-bids, kind="stable")[: slots - classes]], minlength=classes)
