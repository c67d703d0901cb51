"""Several labels at once. Each combination of them is a class, so splits, partitions and batches need know no more."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices

# Beside 1 for a positive row and 0 for a negative one.
UNKNOWN = -1


class Labelled(NamedTuple):
    labels: Indices
    classes: tuple[str, ...]
    # See `Dataset.findings`.
    findings: dict[str, list[int]] | None = None


def combined(names: Sequence[str], marks: Indices) -> Labelled:
    """`marks` is [rows, labels]. A class is named as in `Edema+Effusion?`, where `?` is unknown."""
    combinations, labels = np.unique(marks, axis=0, return_inverse=True)
    classes = tuple(
        "+".join(name + "?" * (mark == UNKNOWN) for name, mark in zip(names, row, strict=True) if mark) or "(none)"
        for row in combinations.tolist()
    )
    return Labelled(labels.reshape(-1), classes, dict(zip(names, combinations.T.tolist(), strict=True)))
