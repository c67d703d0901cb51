"""The groups among which the task `fair` is fair: classes, clients, or the values of a table's column."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data import Dataset, Partition, Samples
from fedminimax.data.dataset import Indices
from fedminimax.errors import OneClassError
from fedminimax.statistics.groups import Standing, Standings, standings_of
from fedminimax.tasks.batch import Batch
from fedminimax.utils.memory import upload


class TooFewGroupsError(OneClassError):
    """By the sizes that the task was given, no two groups can be compared."""


class Groups(ABC):
    names: Sequence[str]
    # The training rows of each.
    sizes: Indices
    # Whether a held-out row says which group it is in. Otherwise a group's accuracy is an estimate.
    are_counted: bool = True

    @abstractmethod
    def of_batch(self, batch: Batch) -> Tensor:
        """Each sample's group, in a shape that broadcasts to [clients, samples]."""

    @abstractmethod
    def standings(self, samples: Samples, right: NDArray[np.bool_]) -> Standings:
        """For each group that these samples say anything about."""


class RowGroups(Groups):
    """Each row says which group it is in."""

    def __init__(self, names: Sequence[str], sizes: Indices) -> None:
        self.names, self.sizes = names, sizes

    @abstractmethod
    def _of(self, rows: Samples | Batch) -> Tensor: ...

    def of_batch(self, batch: Batch) -> Tensor:
        return self._of(batch)

    def standings(self, samples: Samples, right: NDArray[np.bool_]) -> Standings:
        return standings_of(self.names, self._of(samples).cpu().numpy(), right)


class Classes(RowGroups):
    """The classes that the network tells apart."""

    def __init__(self, dataset: Dataset, target_of: Tensor) -> None:
        self._target_of, targets = target_of, target_of.tolist()
        if len(set(targets)) == len(targets):
            names = [name for _, name in sorted(zip(targets, dataset.classes, strict=True))]
        else:
            names = ["negative", "positive"]
        super().__init__(names, np.bincount(targets, dataset.class_sizes()).astype(np.int64))

    def _of(self, rows: Samples | Batch) -> Tensor:
        return self._target_of[rows.labels]


class ColumnValues(RowGroups):
    def _of(self, rows: Samples | Batch) -> Tensor:
        assert rows.subgroups is not None
        return rows.subgroups


class ClientGroups(Groups):
    """A client is judged on its own rows. Without any, it is judged on all rows, in its own mix of classes."""

    def __init__(self, dataset: Dataset, partition: Partition) -> None:
        self.names, self.sizes = [partition.name(client) for client in range(len(partition))], partition.sizes
        self._partition, self._train, self._classes = partition, dataset.train, dataset.classes
        self.are_counted = dataset.test.is_remote or self.own_rows_in(dataset.test)

    def of_batch(self, batch: Batch) -> Tensor:
        return upload(np.array(batch.clients), batch.labels.device, torch.int64)[:, None]

    def own_rows_in(self, samples: Samples) -> bool:
        # A model of the pooled rows is the named clients' baseline, so it is judged as they are.
        return samples.owners is not None and (self._partition.names is not None or len(self._partition) == 1)

    def standings(self, samples: Samples, right: NDArray[np.bool_]) -> Standings:
        if samples.owners is not None and self.own_rows_in(samples):
            names, owners = np.unique(samples.owners, return_inverse=True)
            return standings_of(list(map(str, names)), owners, right)
        labels, classes = samples.labels.cpu().numpy(), len(self._classes)
        rows = np.bincount(labels, minlength=classes)
        by_class = np.bincount(labels, right, classes) / rows.clip(min=1)
        hits, judged = self._sum_by_client(by_class), self._sum_by_client(rows > 0)
        return {self.names[i]: Standing(float(hits[i] / judged[i]), None) for i in np.flatnonzero(judged).tolist()}

    def _sum_by_client(self, of_class: NDArray[np.float64] | NDArray[np.bool_]) -> NDArray[np.float64]:
        partition = self._partition
        so_far = np.append(0.0, of_class[self._train.labels.cpu().numpy()[partition.rows]].cumsum())
        return so_far[partition.starts + partition.sizes] - so_far[partition.starts]
