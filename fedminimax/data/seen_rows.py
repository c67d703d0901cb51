"""The rows that an earlier run had, so that none which it trained on is tested on later.

A row is known by a digest of its inputs under that run's encoding. So it is found again in a file that has been
sorted, exported anew, or given more rows and columns.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Dataset, Indices
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION, ranks_within

# The role of a row that the earlier run did not have. The more a run has seen of a row, the lower is its role.
NEW = TEST + 1
BYTES_AT_A_TIME = 1 << 24
# So many standard deviations above chance, rows that two datasets share are no coincidence.
DEVIATIONS = 4


@dataclass(frozen=True)
class SeenRows:
    """For each row of a run, a digest of its inputs, one of its label, and its role."""

    inputs: Indices
    labels: Indices
    roles: Indices
    # These two say how the run made its inputs.
    shape: tuple[int, ...]
    encoding: dict[str, Any] | None

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        by_role = {TRAIN: dataset.train, VALIDATION: dataset.validation, TEST: dataset.test}
        parts = {role: part for role, part in by_role.items() if part}
        inputs = np.concatenate([input_digests(part.values) for part in parts.values()])
        labels = np.concatenate([part.labels.cpu().numpy() for part in parts.values()])
        roles = np.repeat(list(parts), [len(part) for part in parts.values()])
        return cls(inputs, label_digests(labels, dataset.classes), roles, dataset.train.shape, dataset.encoding)

    def roles_of(self, inputs: Indices, labels: Indices, roles: Indices) -> Indices:
        """Return the role that each of these rows had in the run, or NEW.

        Each of the run's rows stands for one of these at most. Among rows with equal inputs, those with the same label
        are paired first, and among these the ones whose present `roles` are already right.
        """
        found = np.full(len(inputs), NEW)
        if not self._has_rows_of(inputs):
            return found
        is_unpaired = np.ones(len(self.inputs), bool)
        for by_label, by_role in ((1, 1), (1, 0), (0, 1), (0, 0)):
            old, new = np.flatnonzero(is_unpaired), np.flatnonzero(found == NEW)
            old_keys = self.inputs + by_label * self.labels + by_role * (self.roles << 32)
            new_keys = inputs + by_label * labels + by_role * (roles << 32)
            _, old_places, new_places = np.intersect1d(
                _numbered(old_keys[old]), _numbered(new_keys[new]), return_indices=True
            )
            found[new[new_places]] = self.roles[old[old_places]]
            is_unpaired[old[old_places]] = False
        return found

    def _has_rows_of(self, inputs: Indices) -> bool:
        """Whether these rows share more with the run's than other people's would, where columns have few values.

        The evidence is how many of the run's unique rows come again. By the Good-Turing estimate, an independent row
        equals one of them with a probability of twice the number of pairs, over the number of rows.
        """
        if np.array_equal(np.sort(inputs), np.sort(self.inputs)):
            return True
        values, counts = np.unique(self.inputs, return_counts=True)
        if not len(unique := values[counts == 1]):
            return False
        ratio = len(inputs) / len(self.inputs)
        # The share of rows that repeat is added, so that data with many repeats and no pair is not taken for distinct.
        pairs = (counts == 2).sum() + 1 - len(unique) / len(self.inputs)
        chance = -math.expm1(-2 * pairs * ratio / len(unique))
        expected = chance * len(unique)
        deviation = math.sqrt(expected * (1 - chance) * (1 + 2 * ratio))
        return bool(np.isin(unique, inputs).sum() > expected + DEVIATIONS * deviation)


def input_digests(values: Tensor) -> Indices:
    digests = bytearray()
    for block in values.split(max(1, BYTES_AT_A_TIME // max(1, values[:1].nbytes))):
        for row in block.cpu().reshape(len(block), -1).contiguous().numpy():
            digests += hashlib.sha256(row).digest()[:8]
    return np.frombuffer(digests, "<i8")


def label_digests(labels: Indices, classes: Sequence[str]) -> Indices:
    """By the classes' names, whose order may differ between runs. A row without a label gets 0."""
    digests = [zlib.crc32(name.strip().casefold().encode()) for name in classes]
    return np.array([*digests, 0])[labels]


def _numbered(keys: Indices) -> NDArray[np.int64]:
    """Make equal keys differ, by how often each has come before."""
    return keys + (ranks_within(keys, np.arange(len(keys))) << 35)
