"""Values that a wide gap parts from the rest of their column. A heavy tail has no such gap: it thins out by degrees."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.tabular.notation import Floats

# A wild value lies this many times as far from the middle as any ordinary value on its side.
WILD_GAP = 10
# More different values than these, and than this share, are a second cluster.
FEW_VALUES = 4
FEW_SHARE = 0.01
# In fewer rows, wide gaps come by chance.
FEWEST_JUDGED = 10
MOST_SHOWN = 10


def beyond_gap(values: Floats, reach: Floats, weights: Floats, gap: float, for_tails: float = 0) -> NDArray[np.bool_]:
    """Marks the outliers among ascending `values`, each of which stands for `weights` different ones within ±`reach`.

    Repeats carry no weight, so a sentinel cannot become the middle however many rows have it. With `for_tails`, the
    gap must also exceed that power of the tail's length, in typical distances, since long tails have wide gaps.
    """
    outlying = np.zeros(len(values), bool)
    if len(values) < 2:
        return outlying
    middle = _median_place(weights)
    distances = np.abs(values - values[middle])
    extents = distances + reach
    order = np.argsort(extents, kind="stable")
    order = order[extents[order] > 0]
    typical = max(extents[order[_median_place(weights[order])]], reach[middle])
    if distances.max() <= gap * typical:
        return outlying
    few = max(FEW_VALUES, FEW_SHARE * weights.sum())
    for outward in (np.arange(middle, len(values)), np.arange(middle, -1, -1)):
        inner, side = np.maximum.accumulate(np.maximum(extents[outward[:-1]], typical)), outward[1:]
        is_wide = distances[side] > inner * np.maximum(gap, inner**for_tails / typical**for_tails)
        leaves_few = np.cumsum(weights[side][::-1])[::-1] <= few
        outlying[side] = np.logical_or.accumulate(is_wide & leaves_few)
    return outlying


def are_wild(different: Floats, rows: int) -> NDArray[np.bool_]:
    """Of the different values, in ascending order, that so many rows hold."""
    if rows < FEWEST_JUDGED:
        return np.zeros(len(different), bool)
    return beyond_gap(different, np.zeros(len(different)), np.ones(len(different)), WILD_GAP, for_tails=0.5)


def wild_cells(column: Floats, spikes: Collection[float]) -> NDArray[np.intp]:
    """Their rows. A value that has an input of its own does no harm."""
    present = column[~np.isnan(column)]
    different = np.unique(present)
    wild = [value for value in different[are_wild(different, len(present))] if value not in spikes]
    return np.flatnonzero(np.isin(column, wild))


def wild_warnings(found: list[tuple[str, int]]) -> list[str]:
    """From the first wild cell of each column that has any, and their number."""
    warnings = []
    for cell, count in found[:MOST_SHOWN]:
        others = f" (there are {count:,} such cells)" if count > 1 else ""
        warnings.append(
            f"{cell} lies far from the other values{others}. Its effect on the model is limited. "
            "If it is a mistake, correct it; if it stands for no value, name it in --missing."
        )
    if len(found) > MOST_SHOWN:
        warnings.append(f"{len(found):,} columns have such values, and only the first {MOST_SHOWN} are shown.")
    return warnings


def _median_place(weights: Floats) -> int:
    running = weights.cumsum()
    return int(running.searchsorted(running[-1] / 2))
