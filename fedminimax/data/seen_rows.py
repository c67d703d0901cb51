"""The rows that an earlier run had, so that none which it trained on is tested on later.

A row is known by a digest of its inputs under that run's encoding. So it is found again in a file that has been
sorted, exported anew, or given more rows and columns.
"""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from fedminimax.data.dataset import Dataset, Indices
from fedminimax.data.row_matching import Match, RowDigests, match
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION
from fedminimax.utils.text import counted

BYTES_AT_A_TIME = 1 << 24


@dataclass(frozen=True)
class SeenRows:
    """For each row of a run, in the order of its file, a digest of its inputs, one of its label, and its role."""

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
        order, labels = file_order(dataset), label_digests(labels, dataset.classes)
        return cls(inputs[order], labels[order], roles[order], dataset.train.shape, dataset.encoding)

    def find(self, rows: RowDigests) -> Match:
        return match(RowDigests(self.inputs, self.labels, self.roles), rows)


def file_order(dataset: Dataset) -> Indices:
    """What sorts the training, validation and test rows as their source had them."""
    parts = [part for part in (dataset.train, dataset.validation, dataset.test) if part]
    # A part that came by itself has no places among the others, or the same ones, and then follows them.
    known = np.empty(0, np.int64)
    for part in parts:
        places = np.arange(len(part)) if part.places is None else part.places
        is_apart = part.places is None or np.isin(places, known).any()
        known = np.append(known, places + is_apart * (known.max(initial=-1) + 1))
    return np.argsort(known)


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


def learnt_from(model: str, count: int, rows: str, is_guessed: bool) -> str:
    if is_guessed:
        return f"{model} has learnt from rows with the values of {count:,} of {rows}"
    return f"{model} has learnt from {count:,} of {rows}"


def doubt_about(model: str, count: int, noun: str) -> str:
    return (
        f"{model} has learnt from rows with the values of {counted(count, noun)} that the figures include. Chance "
        "explains as many, so it cannot be told whether any is the same row."
    )
