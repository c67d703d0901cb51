"""A column that alone tells the label. It is mostly filled in after the outcome, so new rows will not have it."""

import numpy as np
import polars as pl

from fedminimax.data.dataset import Indices
from fedminimax.data.tabular.parsing import Floats

# Of the balanced accuracy.
GIVES_AWAY = 0.98
# Fewer rows of a class can be told apart by chance, and more than the most add only time.
FEWEST_ROWS, MOST_ROWS = 10, 2000
MOST_CLASSES = 100
# A column of numbers with so few different values may hold codes, whose order means nothing.
FEW_VALUES = 50
# A value in fewer rows is no evidence for its class.
FEWEST_REPEATS = 5


class Giveaway:
    """Cuts a column into buckets, and guesses for each the class that has the largest share of its rows there."""

    def __init__(self, labels: Indices) -> None:
        """Rows with a negative label take no part."""
        common = np.flatnonzero(np.bincount(labels[labels >= 0]) >= FEWEST_ROWS)[:MOST_CLASSES]
        members = [np.flatnonzero(labels == label) for label in common]
        self._members = [rows[:: len(rows) // MOST_ROWS + 1] for rows in members]

    def __call__(self, values: Floats | pl.Series) -> bool:
        if len(self._members) < 2:
            return False
        rows, ends = np.concatenate(self._members), np.cumsum([len(rows) for rows in self._members])[:-1]
        if isinstance(values, pl.Series):
            buckets = _by_value(values.gather(rows).rank("dense").fill_null(0).to_numpy())
        else:
            buckets = _by_number(values[rows], ends)
        shares = [np.bincount(own, minlength=buckets.max() + 1) / len(own) for own in np.split(buckets, ends)]
        return bool(np.max(shares, axis=0).sum() / len(shares) >= GIVES_AWAY)


def _by_value(values: Floats) -> Indices:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(counts[places] >= FEWEST_REPEATS, places + 1, 0)


def _by_number(values: Floats, ends: Indices) -> Indices:
    """The buckets part where a class starts or ends. Missing cells sort last, and so have one of their own."""
    if len(different := np.unique(values)) <= min(FEW_VALUES, len(values) / FEWEST_ROWS):
        return np.searchsorted(different, values)
    edges = [np.inf]
    for own in np.split(values, ends):
        ascending = np.sort(own[~np.isnan(own)])
        if len(ascending):
            stray = len(ascending) // 100
            edges += ascending[[0, stray, -1 - stray, -1]].tolist()
    unique = np.unique(edges)
    return np.searchsorted(unique, values, "left") + np.searchsorted(unique, values, "right")
