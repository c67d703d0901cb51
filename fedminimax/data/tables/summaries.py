"""What a site tells of a column, and the encoding that follows from what all sites tell.

Real sites and the files of a folder go through the same two functions, so a simulation has the real study's encoding.
"""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.tables.columns import Column
from fedminimax.data.tables.encoding import Encoding, fit
from fedminimax.data.tables.features import only, unfit, useless
from fedminimax.data.tables.statistics import Counts, Sums
from fedminimax.data.tables.table import Table

# The mean and deviation of two values give both away.
FEWEST_SUMMED = 3
MOST_NAMED = 1000
RARE = "too rare at every site; see --fewest-rows"


@dataclass(frozen=True)
class Summary:
    """Of a column's training rows."""

    present: int
    missing: int
    # Why the site would leave the column out, such as an identifier. It then tells nothing more.
    unfit: str = ""
    # The mean and the deviation, or nothing.
    moments: Sequence[float] = ()
    categories: dict[str, int] = field(default_factory=dict)


def summarise(column: Column, training: NDArray[np.bool_], forced: bool, fewest_rows: int) -> Summary:
    seen = only(column.values, training)
    statistics = Counts.of(seen) if isinstance(seen, pl.Series) else Sums.of(seen)
    summary = Summary(statistics.count, statistics.missing)
    if statistics.count and not forced and (reason := unfit(column, seen, statistics)):
        return replace(summary, unfit=reason)
    if isinstance(statistics, Counts):
        common = ((-rows, value) for value, rows in statistics.rows.items() if rows >= fewest_rows)
        return replace(summary, categories={value: -rows for rows, value in heapq.nsmallest(MOST_NAMED, common)})
    if statistics.count < FEWEST_SUMMED:
        return summary
    return replace(summary, moments=(statistics.mean, statistics.deviation))


def fit_summaries(name: str, kind: str, summaries: Sequence[Summary], forced: bool) -> Encoding | str:
    """The column's encoding, or why it is left out."""
    present, missing = sum(each.present for each in summaries), sum(each.missing for each in summaries)
    verdicts: Counter[str] = sum((Counter({each.unfit: each.present}) for each in summaries if each.unfit), Counter())
    if 2 * verdicts.total() > present:
        return verdicts.most_common(1)[0][0]
    told: Counts | Sums
    if kind == "category":
        told = Counts(sum((Counter(each.categories) for each in summaries), Counter()), missing)
    else:
        told = sum((_sums(each) for each in summaries if each.moments), Sums(0, missing, Fraction(), Fraction()))
    if present and not told.count:
        return RARE
    # One common category still tells its rows from those of the rare ones.
    if (kind != "category" or told.count == present) and (reason := useless(told)):
        return reason
    return fit(name, kind, told, words_are_missing=forced)


def fit_by_site(
    sites: Sequence[Table], fewest_rows: int, column: Column, training: NDArray[np.bool_], forced: bool
) -> Encoding | str:
    """For a column that starts with the rows of `sites`."""
    summaries = [
        summarise(replace(column, values=column.values[start:end]), training[start:end], forced, fewest_rows)
        for start, end in pairwise(accumulate(map(len, sites), initial=0))
    ]
    return fit_summaries(column.name, column.kind, summaries, forced)


def _sums(summary: Summary) -> Sums:
    mean, deviation = map(Fraction, summary.moments)
    return Sums(summary.present, 0, summary.present * mean, summary.present * (mean**2 + deviation**2))
