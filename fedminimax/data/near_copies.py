"""Which rows are an earlier run's with other last digits, as after an export that rounds its numbers.

A row's sketch is a fixed random projection of its inputs, which keeps distances roughly. A copy lies far nearer to its
original than to any other row. New rows do so only by chance, and the run's own rows show how often that happens.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.row_matching import DEVIATIONS, NEARLY_ALL, NEW, Flags

if TYPE_CHECKING:
    from scipy.spatial import KDTree

Floats = NDArray[np.floating[Any]]

SKETCH_SIZE = 8
VALUES_AT_A_TIME = 1 << 22
# A copy lies within this share of the rows' spread of its original.
FARTHEST = 0.05
# A row looks like a copy if its distance to the nearest row is under some share of that to the next. Values on a grid,
# such as ages, give a few rows the first ratio by chance, so at that one a share of the smaller file must have it too.
TELLING_RATIOS_AND_SHARES = ((0.1, 0.1), (0.003, 0))
# In a file that begins with the run's rows, they have moved by under this share of the way to the row before.
IN_PLACE = 0.2
ROWS_FOR_CHANCE = 5000


class Sketched(NamedTuple):
    """The digests and the sketches of some rows' inputs, in the order of their file."""

    digests: Indices
    sketches: Floats


class Originals(NamedTuple):
    # The rows' digests, with that of the nearest of the run's rows in the place of each near copy's.
    digests: Indices
    # The lowest role of any row that it may be a copy of, where that is not one to one. Otherwise it is NEW.
    possible_roles: Indices


def sketches_of(values: Tensor) -> Floats:
    size = math.prod(values.shape[1:])
    # Sketches are stored, and only this generator's draws are the same in every release of NumPy.
    projection = torch.from_numpy(np.random.RandomState(0).standard_normal((size, SKETCH_SIZE))).float()
    blocks = values.split(max(1, VALUES_AT_A_TIME // max(1, size)))
    sketches = [block.cpu().reshape(len(block), size).float().nan_to_num(0, 0, 0) @ projection for block in blocks]
    return torch.cat(sketches).nan_to_num(0, 0, 0).numpy()


def originals_of(rows: Sketched, run: Sketched, roles: Indices) -> Originals:
    """`roles` are those of the run's rows."""
    found, count = Originals(rows.digests.copy(), np.full(len(rows.digests), NEW)), len(run.digests)
    is_strange = ~np.isin(rows.digests, run.digests)
    if not is_strange.any() or np.isin(run.digests, rows.digests).all():
        return found
    is_in_place = _in_place(run.sketches, rows.sketches[:count])
    if is_in_place.any():
        found.digests[:count] = np.where(is_in_place, run.digests, rows.digests[:count])
        return found

    from scipy.spatial import KDTree  # Only a run that starts from another should wait for it.

    distinct, firsts, counts = np.unique(run.digests, return_index=True, return_counts=True)
    _, different = np.unique(rows.digests, return_index=True)
    tree = KDTree(run.sketches[firsts])
    strangers = rows.sketches[different[is_strange[different]]]
    move = _longest_move(tree, counts == 1, strangers, FARTHEST * _spread(run.sketches))
    if move is None:
        return found
    distances, nearest = tree.query(rows.sketches, k=2, distance_upper_bound=move)
    is_copy, is_ambiguous = np.isfinite(distances).T
    found.digests[is_copy & is_strange] = distinct[nearest[is_copy & is_strange, 0]]
    # Of several different rows that lie near one original, any may be its copy.
    is_ambiguous |= is_copy & (np.bincount(nearest[different, 0], minlength=len(distinct) + 1)[nearest[:, 0]] > 1)
    # Rounding may have brought a row nearer to another than to its original. The lowest role has the last word.
    for role in np.unique(roles)[::-1]:
        distances, _ = KDTree(run.sketches[roles == role]).query(rows.sketches[is_ambiguous], distance_upper_bound=move)
        found.possible_roles[np.flatnonzero(is_ambiguous)[np.isfinite(distances)]] = role
    return found


def _in_place(old: Floats, new: Floats) -> Flags:
    """Mark the copies, if the new rows are the old in their order. That tells even where rows lie close together."""
    if len(new) < len(old):
        return np.zeros(len(old), bool)
    moves, to_neighbours = (np.linalg.norm(new - each, axis=1) for each in (old, np.roll(old, 1, axis=0)))
    is_near = moves < IN_PLACE * np.median(to_neighbours)
    return np.asarray(is_near & (is_near.mean() >= NEARLY_ALL))


def _spread(sketches: Floats) -> float:
    """Return a usual row's distance from the middle, which a few wild rows do not change."""
    return float(np.median(np.linalg.norm(sketches - np.median(sketches, axis=0), axis=1)))


def _longest_move(old: "KDTree", is_single: Flags, new: Floats, reach: float) -> float | None:
    """Return how far an export may have moved a row, or None if chance explains all that look like copies.

    The `new` rows differ from each other and from all the old. By chance they lie as the old ones that occur once do.
    """
    distances, nearest = old.query(new, distance_upper_bound=reach)
    near, own = np.flatnonzero(distances <= reach), old.data[is_single][:ROWS_FOR_CHANCE]
    # A run's own row has itself as its nearest.
    pairs, own_pairs = old.query(new[near], k=[1, 2])[0], old.query(own, k=[2, 3])[0]
    for ratio, share in TELLING_RATIOS_AND_SHARES:
        is_telling, by_chance = (
            (first <= reach) & (first < ratio * second) for first, second in (pairs.T, own_pairs.T)
        )
        expected = len(new) * (by_chance.sum() + 1) / (len(own) + 1)
        deviation = math.sqrt(expected * (1 + len(new) / (len(own) + 1)))
        originals = len(np.unique(nearest[near[is_telling]]))
        if originals > expected + DEVIATIONS * deviation + share * min(old.n, len(new)):
            # A sketch has single precision, so a copy may seem not to have moved at all.
            return float(np.clip(4 * np.quantile(pairs[is_telling, 0], 0.9), 1e-4 * reach, reach))
    return None
