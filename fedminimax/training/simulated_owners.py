"""The own models of simulated clients. A rank works on the clients whose state it holds."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.config.model_files import PERSONAL, PERSONAL_FIGURES
from fedminimax.data import Partition, Samples
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.tasks.task import metric_name
from fedminimax.training.build import Components
from fedminimax.training.own_models import PERSONAL_FIGURE, SHARED_FIGURE, Model, OwnModels, figures_file, models_file
from fedminimax.utils.capacity import check_memory

# For each client: its held-out rows, its own model's figure on them, and the shared model's.
Table = dict[int, list[float]]


class SimulatedOwners:
    def __init__(self, components: Components, communicator: Communicator) -> None:
        self._communicator = communicator
        self._task = components.task
        self._server = components.server
        self._worker = components.worker
        self._partition = partition = components.partition
        self._models = OwnModels(components.worker, components.server)
        self._mine = range(communicator.rank, len(partition), communicator.world_size)
        data = self._task.dataset
        parts = {"test": data.test, "validation": data.validation}
        self._held_out = {name: (rows, _dealt(rows, data.train, partition)) for name, rows in parts.items() if rows}
        size = sum(weight.nbytes for weight in self._models.weights(self._server.game.read()).values()) * len(partition)
        check_memory(f"saving {len(partition):,} clients' own models", 3 * size, "Name fewer --personal layers.")

    def total_state(self) -> Tensor:
        """Return the sum of the states that hold the own layers, each weighed by its client's training rows."""
        total = torch.zeros(self._worker.personal.state_size, dtype=torch.float64, device=self._task.device)
        for client in self._mine:
            total.add_(self._state_of(client), alpha=int(self._partition.sizes[client]))
        return self._communicator.sum(total)

    def figures(self, z: Tensor, buffers: Buffers) -> dict[str, float]:
        tables = {part: Table() for part in self._held_out}
        with self._alone():
            for client in self._mine:
                own = self._models.of(self._state_of(client), z, buffers)
                for part, table in tables.items():
                    table[client] = self._judged(client, part, own)
        name = PERSONAL_FIGURE + self._metric
        return {metric_name(name, part): _mean(self._of_all(table), 1) for part, table in tables.items()}

    def finish(self, z: Tensor, buffers: Buffers) -> tuple[dict[str, float], dict[str, bytes]]:
        server, table, weights = self._server, Table(), {}
        with self._alone():
            for client in self._mine:
                own = self._models.of(self._state_of(client), z, buffers)
                own = self._models.fine_tuned(client, own, server.round, server.last_rates)
                table[client] = self._judged(client, "test", own, (z, buffers))
                weights[client] = {key: value.clone() for key, value in self._models.weights(own).items()}
        table = self._of_all(table)
        clients = list(map(self._partition.name, table))
        names = [PERSONAL_FIGURE + self._metric, SHARED_FIGURE + self._metric]
        files = {
            PERSONAL: models_file(clients, self._stacked(weights, self._models.weights((z, buffers))), server.round),
            PERSONAL_FIGURES: figures_file(names, dict(zip(clients, table.values(), strict=True))),
        }
        return {name: _mean(table, column) for column, name in enumerate(names, 1)}, files

    @cached_property
    def _metric(self) -> str:
        """The name of the task's first metric. Every rank finds it by itself, since one may have no client."""
        with self._alone(), torch.no_grad():
            return next(iter(self._task.evaluate(self._task.dataset.test).metrics))

    def _state_of(self, client: int) -> Tensor:
        return self._worker.own_layers_in(self._worker.store.read(client))

    def _judged(self, client: int, part: str, *models: Model) -> list[float]:
        samples, dealt = self._held_out[part]
        rows = dealt[client]
        if not len(rows):
            return [0, *[math.nan] * len(models)]
        own, figures = samples.select(rows), []
        for model in models:
            self._server.game.write(*model)
            self._server.game.evaluate()
            with torch.no_grad():
                figures.append(float(next(iter(self._task.evaluate(own).metrics.values()))))
        return [len(rows), *figures]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Within it, a rank evaluates without the others."""
        usual, self._task.communicator = self._task.communicator, SingleProcess(self._task.device)
        try:
            yield
        finally:
            self._task.communicator = usual

    def _of_all(self, table: Table) -> Table:
        return dict(sorted(pair for pairs in self._communicator.gather_json(list(table.items())) for pair in pairs))

    def _stacked(self, weights: dict[int, dict[str, Tensor]], like: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights of all the ranks' clients, with a row for each client in order."""
        gather = self._communicator.concatenate
        order = gather(torch.tensor(list(weights), dtype=torch.int64, device=self._task.device)).argsort()
        stacked = {}
        for key, one in like.items():
            # Not every backend gathers every type, and this one holds the values of all.
            rows = one.new_empty(len(weights), one.numel(), dtype=torch.float64)
            for row, own in zip(rows, weights.values(), strict=True):
                row.copy_(own[key].flatten())
            stacked[key] = gather(rows)[order].reshape(len(order), *one.shape).to("cpu", one.dtype)
        return stacked


def _mean(table: Table, column: int) -> float:
    """Return the mean by rows, over the clients whose figure is defined."""
    defined = [(row[0], row[column]) for row in table.values() if not math.isnan(row[column])]
    return float(np.average([x for _, x in defined], weights=[n for n, _ in defined])) if defined else math.nan


def _dealt(held_out: Samples, train: Samples, partition: Partition) -> Partition:
    """Give each client its own rows, where the data says whose they are. Else deal each class as in training."""
    if held_out.owners is not None and partition.names is not None:
        places = {name: client for client, name in enumerate(partition.names.tolist())}
        owners: Indices = np.array([places.get(name, -1) for name in held_out.owners.tolist()])
    else:
        labels, trained = held_out.strata, train.strata
        owners = np.full(len(labels), -1)
        for label in np.intersect1d(labels, trained).tolist():
            ends, rows = partition.counts_of(train, [label]).cumsum(), np.flatnonzero(labels == label)
            owners[rows] = ends.searchsorted((np.arange(len(rows)) + 0.5) * ends[-1] / len(rows))
    rows = np.flatnonzero(owners >= 0)
    return Partition.of_runs(
        rows[owners[rows].argsort(kind="stable")], np.bincount(owners[rows], minlength=len(partition))
    )
