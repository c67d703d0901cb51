"""Values that lie far from the rest of their column, or from those that its scaling was fitted on."""

import math
from collections.abc import Callable, Collection

import numpy as np

from fedminimax.data.summaries.histogram import are_wild
from fedminimax.data.tabular.encoding import Scaling
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.robust import BLIND, EVENT_LIMIT, LIMIT

# The rest are in standard deviations. A median this far out is odd even for a single row.
FAR_MEDIAN = 10
# By Chebyshev's inequality, at most 1/t² of the fitted rows lie beyond t, whatever their distribution.
TAILS = (3, LIMIT)
# Values in larger units shrink to a point on the fitted scale.
NARROW = 0.05
FEWEST_DIFFERENT = 10
# A cell is far at this many times the distance of the limit. Without robust scaling, tails are longer.
FAR_CELL = {True: 10, False: 100}
# In nats: chance gives as much less than once in 100,000 times.
EVIDENCE = 12


def distance_warnings(name: str, values: Floats, scaling: Scaling, cell: Callable[[int], str]) -> list[str]:
    """For new rows. `cell` says where a row's cell is and what it holds."""
    if scaling.limit == EVENT_LIMIT:  # New events are expected to be later, and the limit holds them.
        return []
    if lies_far(values, scaling):
        return [f"{name} lies far from its values in training. Check its units and notation, and see --missing."]
    if scaling == BLIND or not len(rows := _far_cells(values, scaling)):
        return []
    return [f"{cell(int(rows[0]))} lies far from the values in training{_others(rows)}. Correct it, or see --missing."]


def wild_warnings(values: Floats, spikes: Collection[float], cell: Callable[[int], str]) -> list[str]:
    """For the rows that a robust scaling was fitted on. A value that has an input of its own does no harm."""
    present = values[~np.isnan(values)]
    different = np.unique(present)
    wild = [value for value in different[are_wild(different, len(present))] if value not in spikes]
    if not len(rows := np.flatnonzero(np.isin(values, wild))):
        return []
    return [
        f"{cell(int(rows[0]))} lies far from the other values{_others(rows)}. Its effect on the model is limited. "
        "If it is a mistake, correct it; if it stands for no value, name it in --missing."
    ]


def _others(rows: np.ndarray) -> str:
    return f" (there are {len(rows):,} such cells)" if len(rows) > 1 else ""


def lies_far(values: Floats, scaling: Scaling) -> bool:
    """Of the column as a whole."""
    scores = scaling.scores(values[scaling.ordinary(values)])
    if scaling == BLIND or not (scaling.level and len(scores)):
        return False
    middle = abs(float(np.median(scores)))
    if middle > min(FAR_MEDIAN, scaling.limit):
        return True
    for tail in TAILS:
        share, most = float((np.abs(scores) > tail).mean()), tail**-2
        if share > 2 * most and surprise(share, most, len(scores)) > EVIDENCE:
            return True
    # A wild cell widens a scale that is not robust, and all the other values then look narrow near its middle.
    may_shrink = _is_robust(scaling) or middle > 1
    return may_shrink and scores.std() < NARROW and len(np.unique(scores)) >= FEWEST_DIFFERENT


def _far_cells(values: Floats, scaling: Scaling) -> np.ndarray:
    """Their rows."""
    marks = scaling.mean + scaling.scale * np.array([-LIMIT, 0, LIMIT])
    with np.errstate(over="ignore"):
        low, middle, high = scaling.knee * np.sinh(marks) if scaling.knee else marks
    reach = FAR_CELL[_is_robust(scaling)] * max(middle - low, high - middle)
    return np.flatnonzero(scaling.level & scaling.ordinary(values) & (np.abs(values - middle) > reach))


def surprise(share: float, expected: float, rows: int) -> float:
    """By Chernoff's bound, chance gives so many rows such a share with a probability below exp(−this)."""
    sides = (share, expected), (1 - share, 1 - expected)
    return rows * sum(found * math.log(found / usual) for found, usual in sides if found)


def _is_robust(scaling: Scaling) -> bool:
    return scaling.limit <= LIMIT
