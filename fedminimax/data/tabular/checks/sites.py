"""Sites that write their rows differently: in other units, with a number for no value, or with the label reversed."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.labels import UNKNOWN
from fedminimax.data.tabular.checks.distance import EVIDENCE, surprise
from fedminimax.data.tabular.encoding import Scaling
from fedminimax.data.tabular.parsing import Floats
from fedminimax.utils.text import as_typed, quoted, shown, some

MOST_NAMED = 5
# A site's range is judged from this many values, of which this many differ.
FEWEST_VALUES = 10
FEWEST_DIFFERENT = 5
QUANTILES = (0.1, 0.5, 0.9)
# Between medians whose ranges do not meet. Pounds and kilograms differ by 2.2.
LEAST_FACTOR = 1.6
# Between all the quantiles of long-tailed columns, whose ranges meet even for dollars and cents.
WIDE_FACTOR = 7
# Zero, a negative whole number, or one such as 9, 99.9, 998 or 8888.
CODE = re.compile(r"-?0|-\d+|-?9[9.]*|9+[78]|([78])\1+")
# A column can have several, as 998 for refused and 999 for unknown.
MOST_CODES = 3
FEWEST_REPEATS = 5
LEAST_SHARE = 0.02
FEW_GRADES = 10

FEWEST_OF_A_SIDE = 5
# In standard errors, for a single site. More sites give chance more tries.
LEAST_Z = 3.0
# In deviations of the score, between a site's two sides. It is that of an AUC of 0.36.
LEAST_GAP = 0.5
VALUES_PER_PASS = 1 << 22


@dataclass(frozen=True)
class Sites:
    names: NDArray[Any]
    # Each row's place in `names`.
    of_rows: Indices

    @classmethod
    def of(cls, owners: NDArray[Any]) -> Self:
        return cls(*np.unique(owners, return_inverse=True))

    def __len__(self) -> int:
        return len(self.names)

    def count(self, rows: NDArray[np.bool_]) -> Indices:
        return np.bincount(self.of_rows[rows], minlength=len(self))

    def listed(self, chosen: NDArray[np.bool_]) -> str:
        return some(map(shown, self.names[chosen]), MOST_NAMED)


def differences(name: str, values: Floats, sites: Sites, scaling: Scaling) -> Iterator[str]:
    different, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    codes = [*_codes(different, counts), *_codes(different[::-1], counts[::-1])]
    measured = ~np.isnan(values) & ~np.isin(values, codes)
    odd = np.zeros(len(sites), bool)
    for chosen, own, usual in _other_units(values, measured, sites):
        odd |= chosen
        yield (
            f"{quoted(name)} is typically {_short(own)} at {sites.listed(chosen)}, and {_short(usual)} elsewhere. If "
            f"that is a matter of units, convert it, or give --drop-columns {as_typed(name)}."
        )
    for code in dict.fromkeys(codes):
        users, share = _users(values == code, sites)
        if users.any() and _stands_apart(code, values[measured & ~odd[sites.of_rows]], code in scaling.spikes):
            typed = f"{code + 0:.10g}"
            yield (
                f"{quoted(name)} is {typed} in {share:.0%} of the rows at {sites.listed(users)}, apart from its other "
                f"values, and seldom or never elsewhere. If {typed} stands for no value, give "
                f"--missing {as_typed(f'{name}={typed}')}."
            )


def _codes(outermost_first: Floats, counts: Indices) -> Iterator[float]:
    """The repeated values at one end of a column that look like stand-ins."""
    for value, count in zip(outermost_first[:MOST_CODES].tolist(), counts.tolist(), strict=False):
        if count >= FEWEST_REPEATS:
            if not CODE.fullmatch(f"{value:.15g}"):
                return
            yield value


def _other_units(
    values: Floats, measured: NDArray[np.bool_], sites: Sites
) -> Iterator[tuple[NDArray[np.bool_], float, float]]:
    """The sites of smaller values, then those of larger ones: which they are, their median and the usual one."""
    measured = measured & (values != 0)
    judged, rows, (low, middle, high) = _ranges(np.log(np.abs(values[measured])), sites.of_rows[measured], len(sites))
    if len(judged) < 2:
        return
    usual_low, usual, usual_high = (_median(each, rows) for each in (low, middle, high))
    # A median's standard error is about half the range over √rows.
    is_sure = np.abs(middle - usual) > 2.5 * np.maximum(high - low, usual_high - usual_low) / np.sqrt(rows)
    for way, gap in ((-1, usual_low - high), (1, low - usual_high)):
        shifts = way * np.array([low - usual_low, middle - usual, high - usual_high])
        is_far = (gap > 0) | (shifts.min(0) > math.log(WIDE_FACTOR))
        if (found := is_sure & is_far & (shifts[1] >= _first_jump(shifts[1]))).any():
            chosen = np.isin(np.arange(len(sites)), judged[found])
            own, others = (np.median(values[measured & side[sites.of_rows]]) for side in (chosen, ~chosen))
            yield chosen, float(own), float(others)


def _ranges(values: Floats, owners: Indices, sites: int) -> tuple[Indices, Indices, Floats]:
    """The sites that can be judged, their numbers of values, and their QUANTILES."""
    rows = np.bincount(owners, minlength=sites)
    # Site by site, which is ten times as fast as one sort by two keys.
    values = values[owners.astype(np.min_scalar_type(sites)).argsort(kind="stable")]
    for own in np.split(values, rows.cumsum()[:-1]):
        own.sort()
    owners = np.repeat(np.arange(sites), rows)
    steps = np.bincount(owners[1:][(values[1:] != values[:-1]) & (owners[1:] == owners[:-1])], minlength=sites)
    judged = np.flatnonzero((rows >= FEWEST_VALUES) & (steps + 1 >= FEWEST_DIFFERENT))
    places = (rows.cumsum() - rows)[judged] + np.outer(QUANTILES, rows[judged]).astype(int)
    return judged, rows[judged], values[places]


def _median(values: Floats, weights: Indices) -> float:
    return float(np.sort(np.repeat(values, weights))[weights.sum() // 2])


def _first_jump(shifts: Floats) -> float:
    """Units come in steps, and populations differ by degrees: the least shift that a step parts from all below it."""
    ascending = np.sort(shifts[shifts >= 0])
    return float(ascending[1:][np.diff(ascending) > math.log(LEAST_FACTOR)].min(initial=math.inf))


def _users(has_code: NDArray[np.bool_], sites: Sites) -> tuple[NDArray[np.bool_], float]:
    """The sites that have the code, and its share there. There are none unless the others lack it beyond chance."""
    rows, counts, overall = np.bincount(sites.of_rows), sites.count(has_code), float(has_code.mean())
    users, nobody = (counts >= FEWEST_REPEATS) & (counts >= LEAST_SHARE * rows), (np.zeros(len(sites), bool), 0.0)
    if not users.any() or 2 * rows[counts == 0].sum() <= rows[~users].sum():
        return nobody

    def excess(count: int, size: int) -> float:
        return surprise(count / size, overall, size)

    between = sum(excess(counts[side].sum(), rows[side].sum()) for side in (users, ~users))
    # Among many small sites, chance alone gives some the code and others none. So one must stand out by itself.
    alone = max(excess(*pair) for pair in set(zip(counts.tolist(), rows.tolist(), strict=True)))
    is_sure = between > EVIDENCE and alone > EVIDENCE / 2 + math.log(len(sites))
    return (users, counts[users].sum() / rows[users].sum()) if is_sure else nobody


def _stands_apart(code: float, measured: Floats, is_flagged: bool) -> bool:
    different = np.unique(measured)
    if len(different) < 2:
        return False
    if len(different) <= FEW_GRADES:
        return code != 0 and bool(np.abs(different - code).min() > np.ptp(different))
    lowest, lower, upper, highest = np.quantile(measured, [0.01, 0.25, 0.75, 0.99])
    # −1 lies right beside a column of counts. With an input of its own, it does no harm there.
    return bool(max(lowest - code, code - highest) > upper - lower or (code < 0 <= different[0] and not is_flagged))


def _short(value: float) -> str:
    return f"{float(f'{value:.3g}'):,.15g}"


def reversed_sites(label: str, marks: Indices, inputs: Tensor, sites: Sites) -> Iterator[str]:
    """Sites where what goes with a positive row elsewhere goes with a negative one.

    `marks` are 1, 0 or UNKNOWN. Each site's rows are scored by what the other sites' rows teach.
    """
    known, owners = marks != UNKNOWN, sites.of_rows
    rows, positives = np.maximum(sites.count(known), 1), sites.count(marks == 1)
    shares, smaller_side = positives / rows, np.minimum(positives, sites.count(marks == 0))
    if np.count_nonzero(smaller_side) < 2:
        return
    residuals = np.where(known, marks - shares[owners], 0)
    size = max(1, VALUES_PER_PASS // inputs.shape[1])
    passes = list(zip(inputs.split(size), torch.from_numpy(owners).split(size), strict=True))
    # How each input varies with the label, within each site.
    leanings = inputs.new_zeros(len(sites), inputs.shape[1])
    for (part, own), weights in zip(passes, torch.from_numpy(residuals).to(inputs).split(size), strict=True):
        leanings.index_add_(0, own, part * weights[:, None])
    # A large reversed site would otherwise cancel the others, and make them look reversed.
    leanings *= _orientations(leanings, smaller_side)[:, None]
    pooled = leanings.sum(0)
    scores = torch.cat([(part * (pooled - leanings[own])).sum(1) for part, own in passes]).double().numpy()

    scores = np.where(known, scores - (np.bincount(owners, scores * known) / rows)[owners], 0)
    deviations, variances = np.sqrt(np.bincount(owners, scores**2) / rows), shares * (1 - shares)
    with np.errstate(divide="ignore", invalid="ignore"):
        gaps = np.bincount(owners, scores * residuals) / (rows * variances * deviations)
        is_sure = gaps * np.sqrt(rows * variances) < -math.sqrt(LEAST_Z**2 + 2 * math.log(len(sites)))
    if (found := is_sure & (gaps < -LEAST_GAP) & (smaller_side >= FEWEST_OF_A_SIDE)).any():
        yield (
            f"the label {quoted(label)} seems reversed at {sites.listed(found)}: rows that would be positive elsewhere "
            "are negative there. Check how each site codes it, and write it alike."
        )


def _orientations(leanings: Tensor, evidence: Indices) -> Tensor:
    """1 for the sites that lean as most do along the principal axis, and −1 for the others."""
    balanced = leanings / torch.from_numpy(np.sqrt(np.maximum(evidence, 1))).to(leanings)[:, None]
    axis = balanced[balanced.norm(dim=1).argmax()]
    for _ in range(10):
        axis = torch.nn.functional.normalize(balanced.T @ (balanced @ axis), dim=0)
    signs = (balanced @ axis).sign()
    # A site's vote grows slowly with its rows, so that neither one large site nor a few tiny ones decide.
    return signs if signs.numpy() @ np.log1p(evidence) >= 0 else -signs
