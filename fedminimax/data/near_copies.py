"""Which rows are an earlier run's with other last digits, as after an export that rounds its numbers.

A row's sketch is a fixed random projection of its inputs, which keeps distances roughly. A copy lies far nearer to its
original than to any other row. New rows do so only by chance, and the run's own rows show how often that happens.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.row_matching import DEVIATIONS, NEARLY_ALL, Flags

Floats = NDArray[np.floating[Any]]

SKETCH_SIZE = 8
VALUES_AT_A_TIME = 1 << 22
# A copy lies within this share of the rows' spread of its original.
FARTHEST = 0.05
# A row looks like a copy if its distance to the nearest row is under this share of that to the next.
TELLING_RATIO = 0.1
ROWS_FOR_CHANCE = 5000


class Sketched(NamedTuple):
    """The digests and the sketches of some rows' inputs, in the order of their file."""

    digests: Indices
    sketches: Floats


def sketches_of(values: Tensor) -> Floats:
    size = math.prod(values.shape[1:])
    # Sketches are stored, and only this generator's draws are the same in every release of NumPy.
    projection = torch.from_numpy(np.random.RandomState(0).standard_normal((size, SKETCH_SIZE))).float()
    blocks = values.split(max(1, VALUES_AT_A_TIME // max(1, size)))
    sketches = [block.cpu().reshape(len(block), size).float().nan_to_num(0, 0, 0) @ projection for block in blocks]
    return torch.cat(sketches).nan_to_num(0, 0, 0).numpy()


def original_digests(run: Sketched, rows: Sketched) -> Indices:
    """Return the rows' digests, with its original's in the place of each near copy's."""
    is_strange = ~np.isin(rows.digests, run.digests)
    if not is_strange.any() or np.isin(run.digests, rows.digests).all():
        return rows.digests
    reach = FARTHEST * _spread(run.sketches)
    digests, count = rows.digests.copy(), len(run.digests)
    if len(digests) >= count:
        # The order tells even of rows that lie closer together than their rounding.
        is_in_place = np.linalg.norm(rows.sketches[:count] - run.sketches, axis=1) <= reach
        if is_in_place.mean() >= NEARLY_ALL:
            digests[:count] = np.where(is_in_place, run.digests, digests[:count])
            return digests

    distinct, firsts = np.unique(run.digests, return_index=True)
    strangers = np.flatnonzero(is_strange)
    is_copy, nearest = _copies(run.sketches[firsts], rows.sketches[strangers], reach)
    digests[strangers[is_copy]] = distinct[nearest[is_copy]]
    return digests


def _spread(sketches: Floats) -> float:
    """Return a usual row's distance from the middle, which a few wild rows do not change."""
    return float(np.median(np.linalg.norm(sketches - np.median(sketches, axis=0), axis=1)))


def _copies(old: Floats, new: Floats, reach: float) -> tuple[Flags, Indices]:
    """Return which of the new rows are copies, and the place of the old row that is nearest to each copy."""
    from scipy.spatial import KDTree  # Only a run that starts from another should wait for it.

    tree = KDTree(old)

    def look_like_copies(points: Floats, rank: int) -> Flags:
        """A run's own row has itself as its nearest, so its search begins at the second `rank`."""
        first, second = tree.query(points, k=[rank, rank + 1], distance_upper_bound=reach / TELLING_RATIO)[0].T
        return np.asarray((first <= reach) & (first < TELLING_RATIO * second))

    distances, nearest = tree.query(new, distance_upper_bound=reach)
    is_telling = distances <= reach
    is_telling[is_telling] = look_like_copies(new[is_telling], rank=1)
    own = old[:ROWS_FOR_CHANCE]
    chance = (look_like_copies(own, rank=2).sum() + 1) / (len(own) + 1)
    deviation = math.sqrt(chance * len(new) * (1 + len(new) / len(own)))
    if is_telling.sum() <= chance * len(new) + DEVIATIONS * deviation:
        return np.zeros(len(new), bool), nearest
    # The clear copies show how far the export has moved a row, so those with close neighbours are known too.
    return distances <= min(reach, 4 * np.quantile(distances[is_telling], 0.9)), nearest
