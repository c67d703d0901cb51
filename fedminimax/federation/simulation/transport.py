"""The transport for simulated clients: any number of them on any number of ranks."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.worker import Worker


class Simulation:
    """Rank `client mod world_size` owns a client's state, and lends it to the rank that computes for that client."""

    def __init__(self, worker: Worker, communicator: Communicator) -> None:
        self._worker, self._store, self._communicator = worker, worker.store, communicator

    def deliver(self, request: Request, cohort: Indices) -> Iterator[Replies]:
        owners = cohort % self._communicator.world_size
        computers = balanced(owners, self._communicator.world_size)
        self._ship(cohort, owners, computers, take=self._store.read)
        yield from self._worker.answer(request, cohort[computers == self._communicator.rank])
        self._ship(cohort, computers, owners, take=self._store.unstage)

    def reject(self, clients: Indices) -> None:
        self._store.discard(clients.tolist())

    def undo(self) -> None:
        self._store.discard_all()

    def commit(self, round: int) -> None:
        self._store.commit(round)

    def _ship(self, cohort: Indices, sources: Indices, targets: Indices, take: Callable[[int], Tensor]) -> None:
        blank, me = self._store.blank, self._communicator.rank
        if not blank.numel():
            return
        leaving = _by_rank(cohort, targets, (sources == me) & (targets != me))
        arriving = _by_rank(cohort, sources, (targets == me) & (sources != me))
        outgoing = {rank: torch.stack([take(client) for client in clients]) for rank, clients in leaving.items()}
        incoming = {rank: blank.new_empty((len(clients), *blank.shape)) for rank, clients in arriving.items()}
        self._communicator.exchange(outgoing, incoming)
        for rank, clients in arriving.items():
            for client, row in zip(clients, incoming[rank], strict=True):
                self._store.stage(client, row)


def balanced(owners: Indices, ranks: int) -> Indices:
    """The rank that computes for each client: its owner, unless that would give the owner more than an even share."""
    quota = math.ceil(len(owners) / ranks)
    surplus = np.concatenate([np.flatnonzero(owners == rank)[quota:] for rank in range(ranks)])
    loads = np.minimum(np.bincount(owners, minlength=ranks), quota)
    computers = owners.copy()
    for index in surplus:
        computers[index] = idlest = loads.argmin()
        loads[idlest] += 1
    return computers


def _by_rank(cohort: Indices, ranks: Indices, chosen: np.ndarray) -> dict[int, list[int]]:
    return {rank: cohort[chosen & (ranks == rank)].tolist() for rank in np.unique(ranks[chosen]).tolist()}
