"""What a site tells of a column, and the encoding that follows from what all sites tell.

Real sites and the files of a folder go through the same two functions, so a simulation has the real study's encoding.
With --scaling robust, so does a single file, as the only site.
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

from fedminimax.config import Config
from fedminimax.data.tables.columns import Column
from fedminimax.data.tables.encoding import Encoding, fit
from fedminimax.data.tables.features import only, unfit, useless
from fedminimax.data.tables.histogram import Bin, Histogram
from fedminimax.data.tables.notation import Floats
from fedminimax.data.tables.robust import fit_date, fit_number
from fedminimax.data.tables.scaling import DAY
from fedminimax.data.tables.statistics import Counts, Sums

# The mean and deviation of two values give both away.
FEWEST_SUMMED = 3
MOST_NAMED = 1000
RARE = "too rare; see --fewest-rows"
BRIEF = "dates of too short a time to show a cycle"


@dataclass(frozen=True)
class Summary:
    """Of a column's training rows."""

    present: int
    missing: int
    # Why the site would leave the column out, such as an identifier. It then tells nothing more.
    unfit: str = ""
    # With --scaling standard: the mean and the deviation, or nothing.
    moments: Sequence[float] = ()
    categories: dict[str, int] = field(default_factory=dict)
    # With --scaling robust: the histogram, and how many dates have another time of day than the commonest.
    bins: Sequence[Bin] = ()
    timed: int = 0


def summarise(column: Column, training: NDArray[np.bool_], forced: bool, config: Config) -> Summary:
    seen, fewest_rows = only(column.values, training), config.fewest_rows
    statistics = Counts.of(seen) if isinstance(seen, pl.Series) else Sums.of(seen)
    summary = Summary(statistics.count, statistics.missing)
    if statistics.count and not forced and (reason := unfit(column, seen, statistics)):
        return replace(summary, unfit=reason)
    if isinstance(statistics, Counts):
        common = ((-rows, value) for value, rows in statistics.rows.items() if rows >= fewest_rows)
        return replace(summary, categories={value: -rows for rows, value in heapq.nsmallest(MOST_NAMED, common)})
    if config.scaling == "robust":
        timed = _timed(np.asarray(seen)) if column.kind == "date" else 0
        bins = Histogram.of(np.asarray(seen), fewest_rows).bins()
        return replace(summary, bins=bins, timed=timed if timed >= fewest_rows else 0)
    if statistics.count < FEWEST_SUMMED:
        return summary
    return replace(summary, moments=(statistics.mean, statistics.deviation))


def fit_summaries(name: str, kind: str, summaries: Sequence[Summary], forced: bool, scaling: str) -> Encoding | str:
    """The column's encoding, or why it is left out."""
    present, missing = sum(each.present for each in summaries), sum(each.missing for each in summaries)
    verdicts: Counter[str] = sum((Counter({each.unfit: each.present}) for each in summaries if each.unfit), Counter())
    if 2 * verdicts.total() > present:
        return verdicts.most_common(1)[0][0]
    if scaling == "robust" and kind != "category" and present:
        return _fit_histograms(name, kind, summaries, forced)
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
    sizes: Sequence[int], config: Config, column: Column, training: NDArray[np.bool_], forced: bool
) -> Encoding | str:
    """For a column that starts with the rows of sites of these sizes."""
    summaries = [
        summarise(replace(column, values=column.values[start:end]), training[start:end], forced, config)
        for start, end in pairwise(accumulate(sizes, initial=0))
    ]
    return fit_summaries(column.name, column.kind, summaries, forced, config.scaling)


def _fit_histograms(name: str, kind: str, summaries: Sequence[Summary], forced: bool) -> Encoding | str:
    histogram = Histogram.added(told for each in summaries for told in each.bins)
    present, has_missing = sum(each.present for each in summaries), any(each.missing for each in summaries)
    if not len(histogram):
        return RARE
    if histogram.variety.sum() == 1 and not has_missing:
        return "constant" if histogram.rows.sum() == present else RARE
    if kind == "date":
        # Local midnights are two times of day in UTC, summer's and winter's, so up to half may differ.
        scaling = fit_date(name, histogram, has_times=2 * sum(each.timed for each in summaries) > present)
    else:
        scaling = fit_number(histogram)
    if not scaling.width and not has_missing:
        return BRIEF
    return {"name": name, "kind": kind, "flag_missing": has_missing, **scaling.stored(), "words_are_missing": forced}


def _timed(dates: Floats) -> int:
    counts = np.unique(dates[~np.isnan(dates)] % DAY, return_counts=True)[1]
    return int(counts.sum() - counts.max(initial=0))


def _sums(summary: Summary) -> Sums:
    mean, deviation = map(Fraction, summary.moments)
    return Sums(summary.present, 0, summary.present * mean, summary.present * (mean**2 + deviation**2))
