"""Intervals for rows that come in groups, such as a patient's scans. The groups are independent, and the rows are not.

Each function takes a number for each row's group, or None where every row stands alone.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedminimax.metrics.binary import Flags, Scores, auc_with_interval, logit_interval, placements, wilson_interval

GroupNumbers = NDArray[np.int64] | None


def auc_interval(scores: Scores, positive: Flags, groups: GroupNumbers) -> tuple[float, float] | None:
    """Return the AUC's 95% interval by the variance of Obuchowski (1997), which extends DeLong's to groups.

    There is none at an AUC of 0 or 1, or where one group has all the rows of a side.
    """
    auc, by_rows = auc_with_interval(scores, positive)
    if by_rows is None or (members := _members(groups)) is None:
        return by_rows
    count = int(members.max()) + 1
    variance, influences = 0.0, []
    for side, placed in zip((positive, ~positive), placements(scores, positive), strict=True):
        if (holders := len(np.unique(members[side]))) < 2:
            return None
        influences.append(np.bincount(members[side], placed - auc, count) / len(placed))
        variance += holders / (holders - 1) * float(np.square(influences[-1]).sum())
    variance += 2 * count / (count - 1) * float(influences[0] @ influences[1])
    return logit_interval(auc, _student(count) * math.sqrt(max(0, variance)))


def rate_interval(hits: Flags, groups: GroupNumbers) -> tuple[float, float] | None:
    """Return the 95% interval of the share of the rows that are `hits`: Wilson's, at their effective number.

    There is none where several rows are all of one group.
    """
    if (members := _members(groups)) is None:
        return wilson_interval(int(hits.sum()), len(hits))
    if (count := int(members.max()) + 1) < 2:
        return None
    rows = effective_rows(hits, members)
    return wilson_interval(float(hits.mean()) * rows, rows, _student(count))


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


def _student(groups: int) -> float:
    from scipy.special import stdtrit  # A run without groups need not wait for it.

    return float(stdtrit(groups - 1, 0.975))
