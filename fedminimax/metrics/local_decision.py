"""A site's own calibration and threshold, drawn towards the study's as far as its rows are few."""

import numpy as np

from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision

# The prior's deviations: of the shift in the log-odds, and of the factor on their spread. Sites differ far more in how
# common the outcome is than in how well the model ranks.
SHIFT_DEVIATION, FACTOR_DEVIATION = 1.0, 0.2
LEAST_FACTOR = 0.05
# A site's own cut counts as much as the study's if it rests on so many false alerts, or on so many of the rarer side.
FALSE_ALERTS_FOR_HALF, ROWS_FOR_HALF = 0.5, 20


def calibrated_here(pooled: Decision, scores: BinaryScores) -> Decision:
    """Return the likeliest calibration under a prior about the study's. Its threshold is still to be set."""
    from scipy.optimize import minimize

    log_odds = pooled.slope * scores.logits + pooled.intercept
    centre = float(log_odds.mean())
    design = np.stack([log_odds - centre, np.ones(len(log_odds))], 1)
    precisions = np.array([FACTOR_DEVIATION, SHIFT_DEVIATION]) ** -2

    def loss(change: np.ndarray) -> tuple[float, np.ndarray]:
        moved = log_odds + design @ change
        value = (np.logaddexp(0, moved) - scores.positive * moved).sum() + precisions @ change**2 / 2
        return float(value), design.T @ (Decision().probability(moved) - scores.positive) + precisions * change

    stretch, shift = minimize(loss, np.zeros(2), jac=True, bounds=[(LEAST_FACTOR - 1, None), (None, None)]).x.tolist()
    return Decision((1 + stretch) * pooled.slope, (1 + stretch) * pooled.intercept - stretch * centre + shift)


def cut_for_false_alerts(pooled: Decision, scores: BinaryScores, max_fpr: float) -> float:
    """It rests on the negatives alone. Weibull's quantile is the one that new negatives exceed at the given rate."""
    negatives = scores.logits[~scores.positive]
    if not len(negatives):
        return pooled.cut
    own, alerts = float(np.quantile(negatives, 1 - max_fpr, method="weibull")), max_fpr * len(negatives)
    return _between(pooled.cut, own, alerts / (alerts + FALSE_ALERTS_FOR_HALF))


def cut_towards(pooled: Decision, own: Decision | None, scores: BinaryScores) -> float:
    """`own` is what the site's rows alone would choose."""
    rarer = int(min(scores.positive.sum(), (~scores.positive).sum()))
    return _between(pooled.cut, own.cut, rarer / (rarer + ROWS_FOR_HALF)) if own else pooled.cut


def _between(pooled: float, own: float, weight: float) -> float:
    if not np.isfinite(pooled - own):  # A cut that calls all the rows, or none, has no distance from another.
        return own if weight > 0.5 else pooled
    return pooled + weight * (own - pooled)
