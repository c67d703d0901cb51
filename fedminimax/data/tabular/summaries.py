"""What a site tells of a column, and the encoding that follows from what all sites tell.

Real sites and the files of a folder go through the same two functions, so a simulation has the real study's encoding.
Unless --scaling is exact, so does a single file, as the only site.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.specs import SummarySpec
from fedminimax.data.tabular.encoding import DAY, Encoding, common_values
from fedminimax.data.tabular.features import Column, only, unfit
from fedminimax.data.tabular.histogram import Bin, Histogram, resting_on
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.robust import fit_date, fit_number

# For a run that began with exact statistics. The mean and deviation of two values give both away.
FEWEST_SUMMED = 3
MOST_NAMED = 1000
RARE = "too rare; see --fewest-rows"
BRIEF = "dates of too short a time to show a cycle"


@dataclass(frozen=True)
class ColumnSummary:
    """Of a column's training rows."""

    present: int
    missing: int
    # Why the site would leave the column out, such as an identifier. It then tells nothing more.
    unfit: str = ""
    # With --scaling standard or exact: the mean and the deviation, or nothing.
    moments: Sequence[float] = ()
    categories: dict[str, int] = field(default_factory=dict)
    # With --scaling robust: the histogram, and of dates with times of day, `present` again.
    bins: Sequence[Bin] = ()
    timed: int = 0
    # Number, date or category, as the site has read the column. Empty if no value is present.
    kind: str = ""

    @classmethod
    def of(cls, seen: Floats | pl.Series) -> Self:
        """The moments or the categories, with nothing hidden."""
        if isinstance(seen, pl.Series):
            counts = dict(seen.drop_nulls().alias("value").value_counts().iter_rows())
            return cls(seen.count(), seen.null_count(), categories=counts)
        present = int(np.count_nonzero(~np.isnan(seen)))
        return cls(present, len(seen) - present, moments=moments_of(seen) if present else ())

    @classmethod
    def added(cls, summaries: Sequence[Self]) -> Self:
        """Only the rows of which the moments or a category are told count as present."""
        missing = sum(each.missing for each in summaries)
        present, total, squares = 0, Fraction(), Fraction()
        for each in summaries:
            if each.moments:
                mean, deviation = map(Fraction, each.moments)
                present += each.present
                total += each.present * mean
                squares += each.present * (mean**2 + deviation**2)
        if present:
            return cls(present, missing, moments=_moments(present, total, squares))
        categories = sum((Counter(each.categories) for each in summaries), Counter[str]())
        return cls(categories.total(), missing, categories=categories)

    @property
    def useless(self) -> str:
        """Why nothing can be learnt from the column, if so."""
        if not self.present:
            return "empty"
        varies = self.moments[1] > 0 if self.moments else len(self.categories) > 1
        return "" if varies or self.missing else "constant"

    def encoding(self, name: str, kind: str, words_are_missing: bool) -> Encoding:
        column = {"name": name, "kind": kind, "flag_missing": self.missing > 0}
        if kind == "category":
            return column | {"values": common_values(self.categories)}
        mean, deviation = self.moments
        return column | {"mean": mean, "scale": deviation or 1.0, "words_are_missing": words_are_missing}


def moments_of(column: Floats) -> tuple[float, float]:
    """The mean and the deviation of a column that has a value."""
    values = column[~np.isnan(column)]
    offsets = values - values[0]
    return _moments(len(values), Fraction(offsets.sum()), Fraction(np.square(offsets).sum()), float(values[0]))


def _moments(rows: int, total: Fraction, squares: Fraction, origin: float = 0) -> tuple[float, float]:
    """From sums of the distances from `origin`. As floats, they would lose a small spread around a large mean."""
    return float(Fraction(origin) + total / rows), math.sqrt(max(0.0, float(squares / rows - (total / rows) ** 2)))


def summarise(column: Column, training: NDArray[np.bool_], forced: bool, spec: SummarySpec) -> ColumnSummary:
    """Nothing in it rests on fewer than --fewest-rows rows, unless --scaling is exact."""
    seen, fewest_rows, is_exact = only(column.values, training), spec.fewest_rows, spec.scaling == "exact"
    exact = ColumnSummary.of(seen)
    summary = ColumnSummary(exact.present, exact.missing)
    if exact.present and not forced and (reason := unfit(column, seen, exact.categories)):
        summary = replace(summary, unfit=reason)
    elif column.kind == "category":
        common = ((-rows, value) for value, rows in exact.categories.items() if rows >= fewest_rows)
        summary = replace(summary, categories={value: -rows for rows, value in heapq.nsmallest(MOST_NAMED, common)})
    elif spec.scaling == "robust":
        is_timed = column.kind == "date" and _is_timed(np.asarray(seen))
        summary = replace(summary, bins=Histogram.of(np.asarray(seen), fewest_rows).bins(), timed=int(is_timed))
    elif not is_exact:
        summary = replace(summary, moments=common_moments(np.asarray(seen), fewest_rows))
    elif exact.present >= FEWEST_SUMMED:
        summary = exact
    return summary if is_exact else _without_small_counts(summary, fewest_rows)


def told_of(column: Column, training: NDArray[np.bool_], forced: bool, spec: SummarySpec) -> ColumnSummary:
    """With its kind, which other sites may read differently."""
    told = summarise(column, training, forced, spec)
    return replace(told, kind=column.kind if told.present else "")


def common_moments(column: Floats, fewest_rows: int) -> Sequence[float]:
    """The mean and deviation. If too few rows differ from the commonest value, those of that value alone, or none."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if resting_on(counts.sum(), counts.max(initial=0)) >= fewest_rows:
        return moments_of(column)
    return (float(values[counts.argmax()]), 0.0) if counts.max(initial=0) >= fewest_rows else ()


def fit_summaries(
    name: str, kind: str, summaries: Sequence[ColumnSummary], forced: bool, scaling: str
) -> Encoding | str:
    """The column's encoding, or why it is left out."""
    present = sum(each.present for each in summaries)
    verdicts: Counter[str] = sum((Counter({each.unfit: each.present}) for each in summaries if each.unfit), Counter())
    if 2 * verdicts.total() > present:
        return verdicts.most_common(1)[0][0]
    if scaling == "robust" and kind != "category" and present:
        return _fit_histograms(name, kind, summaries, forced)
    told = ColumnSummary.added(summaries)
    if present and not told.present:
        return RARE
    # One common category still tells its rows from those of the rare ones.
    if (kind != "category" or told.present == present) and told.useless:
        return told.useless
    return told.encoding(name, kind, words_are_missing=forced)


def fit_pooled(column: Column, training: NDArray[np.bool_], forced: bool) -> Encoding | str:
    """For a run that began with exact statistics, whose rows stand for no sites, so that nothing is hidden."""
    seen = only(column.values, training)
    exact = ColumnSummary.of(seen)
    if reason := exact.useless or ("" if forced else unfit(column, seen, exact.categories)):
        return reason
    if column.kind == "category" and not common_values(exact.categories):
        return "no value repeats"
    return exact.encoding(column.name, column.kind, words_are_missing=forced)


def fit_by_site(
    sizes: Sequence[int], spec: SummarySpec, column: Column, training: NDArray[np.bool_], forced: bool
) -> Encoding | str:
    """For a column that starts with the rows of sites of these sizes."""
    summaries = [
        summarise(replace(column, values=column.values[start:end]), training[start:end], forced, spec)
        for start, end in pairwise(accumulate(sizes, initial=0))
    ]
    fitted = fit_summaries(column.name, column.kind, summaries, forced, spec.scaling)
    # Summaries hide a few rows so well that their column seems empty or constant. Here the rows are at hand.
    is_hidden = fitted in ("empty", "constant") and not ColumnSummary.of(only(column.values, training)).useless
    return RARE if is_hidden else fitted


def _without_small_counts(summary: ColumnSummary, fewest_rows: int) -> ColumnSummary:
    """Too few rows are counted with a larger group. Left out, they would show as a difference between the counts."""
    rows = summary.present + summary.missing
    if summary.present < fewest_rows:
        return ColumnSummary(0, rows if rows >= fewest_rows else 0)
    missing = summary.missing if summary.missing >= fewest_rows else 0
    present, categories, bins = rows - missing, dict(summary.categories), list(summary.bins)
    if (rest := present - sum(categories.values()) - sum(each.rows for each in bins)) < fewest_rows:
        if categories:
            categories[max(categories, key=categories.__getitem__)] += rest
        if bins:
            largest = max(bins)
            bins[bins.index(largest)] = largest._replace(rows=largest.rows + rest)
    return ColumnSummary(present, missing, summary.unfit, summary.moments, categories, bins, present * summary.timed)


def _fit_histograms(name: str, kind: str, summaries: Sequence[ColumnSummary], forced: bool) -> Encoding | str:
    histogram = Histogram.added(told for each in summaries for told in each.bins)
    present, has_missing = sum(each.present for each in summaries), any(each.missing for each in summaries)
    if not len(histogram):
        return RARE
    if histogram.variety.sum() == 1 and not has_missing:
        return "constant" if histogram.rows.sum() == present else RARE
    if kind == "date":
        scaling = fit_date(name, histogram, has_times=2 * sum(each.timed for each in summaries) > present)
    else:
        scaling = fit_number(histogram)
    if not scaling.width and not has_missing:
        return BRIEF
    return {"name": name, "kind": kind, "flag_missing": has_missing, **scaling.stored(), "words_are_missing": forced}


def _is_timed(dates: Floats) -> bool:
    """Local midnights are two times of day in UTC, summer's and winter's, so up to half may differ."""
    counts = np.unique(dates[~np.isnan(dates)] % DAY, return_counts=True)[1]
    return bool(counts.sum() > 2 * counts.max(initial=0))
