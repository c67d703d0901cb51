"""One Gauss-Newton step of the last layer towards the limits.

The step is the smallest change to the scores near the threshold that closes the gaps, as far as the smoothed rates can
tell. With rich features it shifts each score by how likely its row is to be in each group, which is the form of the
best fair classifier.
"""

from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.statistics.statistic import Floats
from fedminimax.tasks.limits.rates import Limits

# Keeps a step out of the directions in which the features hardly vary. It is relative to their mean square.
RIDGE = 1e-4
# The variance of a direction whose products are not known, relative to the mean of the known ones.
UNKNOWN_VARIANCE = 20
# The values that are tried for an overall rate, and how much of the slack a small group's rate may then take.
OVERALL_RATES = np.linspace(0, 1, 4001)[1:-1]
SHARE_OF_SLACK = 0.7


class Aim(NamedTuple):
    """A step is to bring `weights` · rates between `low` and `high`."""

    weights: Floats
    low: float
    high: float


def aims_within(limits: Limits, rows: Indices) -> list[Aim]:
    """Aim half a row inside each bound, since a step that only just reaches it would move no row across."""
    aims = []
    for weights, bound in zip(limits.differences(), limits.bounds.values(), strict=True):
        inside = bound - min(bound / 2, np.abs(weights / rows).max() / 2 + bound / 50)
        aims.append(Aim(weights, -inside, inside))
    return aims


def aims_in_whole_rows(limits: Limits, rows: Indices, rates: Floats) -> list[Aim]:
    """Where one row moves a group's rate across its whole slack, fix its calls, and an overall rate that suits them."""
    aims = dict(zip(limits.bounds, aims_within(limits, rows), strict=True))
    place, alone = limits.counted.index, np.eye(len(rows))
    coarse = [rate for rate in limits.of_groups if 2 * limits.bounds[rate] * rows[place(rate)] < 1]
    fixed = []
    for overall in dict.fromkeys(rate.overall for rate in coarse):
        own = [rate for rate in coarse if rate.overall == overall]
        sizes = rows[list(map(place, own))]
        nearest = np.round(OVERALL_RATES[:, None] * sizes) / sizes
        misses = np.abs(nearest - OVERALL_RATES[:, None]).max(1).clip(min=SHARE_OF_SLACK * limits.bounds[own[0]])
        best = np.lexsort((np.abs(OVERALL_RATES - rates[place(overall)]), misses))[0]
        for rate, value in zip([overall, *own], [OVERALL_RATES[best], *nearest[best]], strict=True):
            fixed.append(Aim(alone[place(rate)], value, value))
    return [*(aim for rate, aim in aims.items() if rate not in coarse), *fixed]


def covariance_from(products: Floats, directions: Floats) -> Floats:
    """Return the covariance of the features and the constant, from the summed products along some directions.

    The other directions are taken to vary much, so that a step goes there only where the known ones do not serve.
    """
    known, weight = np.eye(len(products) - 1), products[-1, -1]
    if weight:  # Otherwise the rows were too few to be hidden.
        means = products[-1, :-1] / weight
        known = products[:-1, :-1] / weight - np.outer(means, means)
    if len(known) < len(directions):
        elsewhere = UNKNOWN_VARIANCE * np.trace(known) / np.square(directions).sum() + 1e-30
        precision = directions @ np.linalg.solve(_with_ridge(known, RIDGE), directions.T)
        known = np.linalg.inv(precision + np.eye(len(directions)) / elsewhere)
    return np.pad(known, (0, 1))


def smallest_step(aims: list[Aim], rates: Floats, gradients: Floats, moments: Floats, longest: float) -> Floats:
    """Solve the quadratic programme through its dual, which is a problem of non-negative least squares.

    Args:
        aims: What the linearised rates are to meet.
        rates: Their values now.
        gradients: Those of the smoothed rates in the layer's weights, as [rates, features].
        moments: The features' mean products, taken about the rows near the threshold. They measure a step's length.
        longest: The length to which a step is cut.
    """
    from scipy.optimize import nnls  # A model that keeps its limits need not wait for it.

    weights = np.stack([*(aim.weights for aim in aims), *(-aim.weights for aim in aims)])
    excess = weights @ rates - np.array([*(aim.high for aim in aims), *(-aim.low for aim in aims)])
    metric = _with_ridge(moments, RIDGE)
    directions = np.linalg.solve(metric, (weights @ gradients).T)
    # The gaps depend on each other, so their Gram matrix alone is singular.
    root = np.linalg.cholesky(_with_ridge(weights @ gradients @ directions, 1e-7))
    multipliers, _ = nnls(root.T, np.linalg.solve(root, excess), maxiter=100 * len(excess))
    step = -directions @ multipliers
    return step * longest / max(longest, np.sqrt(step @ metric @ step))


def _with_ridge(matrix: Floats, share: float) -> Floats:
    return matrix + (share * np.diag(matrix).mean() + 1e-30) * np.eye(len(matrix))
