"""Intervals for rows that come in groups, such as a patient's scans. The groups are independent, and the rows are not.

Each function takes a number for each row's group, or None where every row stands alone.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedminimax.metrics.binary import Z_95, Flags, Scores, logit_interval, roc_curve, wilson_interval

GroupNumbers = NDArray[np.int64] | None


def auc_interval(scores: Scores, positive: Flags, groups: GroupNumbers) -> tuple[float, float] | None:
    """Return the AUC's 95% interval by the variance of Obuchowski (1997). For rows alone, that is DeLong's (1988).

    There is none at an AUC of 0 or 1, or where one group has all the rows of a side.
    """
    auc = roc_curve(scores, positive).auc
    if not 0 < auc < 1:
        return None
    members = _members(groups)
    if members is None:
        members = np.arange(len(scores))
    count = int(members.max()) + 1
    variance, influences = 0.0, []
    for side, ranked in ((positive, scores), (~positive, -scores)):
        holders = np.count_nonzero(np.bincount(members[side]))
        if holders < 2:
            return None
        placed = _share_below(ranked[side], ranked[~side])
        influences.append(np.bincount(members[side], placed - auc, count) / len(placed))
        variance += holders / (holders - 1) * float(np.square(influences[-1]).sum())
    variance += 2 * count / (count - 1) * float(influences[0] @ influences[1])
    quantile = Z_95 if count == len(scores) else student_quantile(count)
    return logit_interval(auc, quantile * math.sqrt(max(0, variance)))


def rate_interval(hits: Flags, groups: GroupNumbers) -> tuple[float, float] | None:
    """Return the 95% interval of the share of the rows that are `hits`: Wilson's, at their effective number.

    There is none where several rows are all of one group.
    """
    if (members := _members(groups)) is None:
        return wilson_interval(int(hits.sum()), len(hits))
    if (count := int(members.max()) + 1) < 2:
        return None
    rows = effective_rows(hits, members)
    return wilson_interval(float(hits.mean()) * rows, rows, student_quantile(count))


def effective_rows(hits: Flags, groups: GroupNumbers) -> float:
    """Return how many independent rows would give the share of `hits` as precisely as these do."""
    if (members := _members(groups)) is None:
        return len(hits)
    share, sizes = float(hits.mean()), np.bincount(members)
    if len(sizes) < 2 or share in (0, 1):  # Nothing shows how alike a group's rows are, so they count as copies.
        return len(hits) ** 2 / float(np.square(sizes).sum())
    influences = np.bincount(members, hits - share) / len(hits)
    variance = len(sizes) / (len(sizes) - 1) * float(np.square(influences).sum())
    return min(len(hits), share * (1 - share) / variance) if variance else len(hits)


def _members(groups: GroupNumbers) -> GroupNumbers:
    """Number the groups from 0, or return None if no two rows share one."""
    if groups is None:
        return None
    names, members = np.unique(groups, return_inverse=True)
    return members if len(names) < len(groups) else None


def _share_below(scores: Scores, others: Scores) -> Scores:
    """Return for each score the share of `others` below it, a tie counting half."""
    others = np.sort(others)
    return (others.searchsorted(scores, "left") + others.searchsorted(scores, "right")) / (2 * len(others))


def student_quantile(groups: int) -> float:
    """Return the half-width of a 95% interval from so many groups, in standard errors."""
    from scipy.special import stdtrit  # A run without groups need not wait for it.

    return float(stdtrit(groups - 1, 0.975))
