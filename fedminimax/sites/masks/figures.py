"""A site's figures as an addend, and the figures that a sum of those stands for.

A sum of ratios whose denominators are known, such as Σ rows·AUC, can be solved for its terms if it is exact enough.
So a metric that follows from the statistics is not sent at all, and any other is rounded to about one row's worth.
"""

import math
from collections.abc import Collection, Sequence
from itertools import islice

import numpy as np
import torch

from fedminimax.sites.figures import Figures
from fedminimax.sites.masks.ring import Addend, rounded, unit_of
from fedminimax.statistics.sums import PARTS, Sums
from fedminimax.utils.entries import Key, fixed, floating

# A total is the same however the rows are dealt, but its rounding errors are not. So it is rounded to this.
# Every site has the same step, since the last bits of the sum would show one that had its own.
STEP = 2.0**-32
# The third value of a metric's entry counts the sites in these, and adds up the metric's places below them.
A_SITE = 1 << 32


def like(blank: Sums) -> Addend:
    return addend_of(Figures(dict.fromkeys(PARTS, 0), blank), ())


def addend_of(figures: Figures, summed_metrics: Collection[str]) -> Addend:
    """Counts are added up as words, and other sums as numbers. Of the `summed_metrics` only the names are sent."""
    counts, numbers = {}, [figures.sizes[part] for part in PARTS]
    for name, total in sorted(figures.sums.items()):
        if total.dtype.kind == "f":
            numbers += (fixed(rounded(each, STEP)) for each in total.ravel().tolist())
        else:
            counts[name] = torch.from_numpy(total).int()
    entries = dict[Key, Sequence[int]]()
    for place, (name, value) in enumerate(figures.metrics.items()):
        is_sent = not math.isnan(value) and name not in summed_metrics
        weight = figures.rows_behind(name) if is_sent else 0
        weighed = rounded(weight * value, unit_of(value)) if is_sent else 0
        entries["metric", "", name] = (weight, fixed(weighed), A_SITE + place)
    if figures.has_main_metric:
        entries["collapsed", "", ""] = (1, figures.collapsed)
    return Addend(counts, numbers, entries)


def figures_in(total: Addend, blank: Sums) -> Figures:
    """Return the pooled figures, as if one site held every row. Each metric that was sent is the mean of the sites'."""
    numbers = iter(total.numbers)
    sizes, sums = dict(zip(PARTS, numbers, strict=False)), {}
    for name, like in sorted(blank.items()):
        values = list(map(floating, islice(numbers, like.size))) if like.dtype.kind == "f" else total.tensors[name]
        sums[name] = np.asarray(values, like.dtype).reshape(like.shape)
    placed, collapsed = [], False
    for (kind, _, metric), (count, amount, places) in sorted(total.entries.items()):
        if kind == "collapsed":
            collapsed = 2 * amount > count
            continue
        sites, places = divmod(places, A_SITE)
        mean = np.nan_to_num(floating(amount), nan=math.inf) / count if count else math.nan
        placed.append((places / sites, str(metric), float(mean)))
    return Figures(sizes, sums, {name: value for _, name, value in sorted(placed)}, collapsed)
