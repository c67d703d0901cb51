"""What a site tells of a column, and the encoding that follows from what all sites tell.

Real sites and the files of a folder go through the same two functions, so a simulation has the real study's encoding.
So does a single file, as the only site, unless its run began with exact statistics.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import polars as pl

from fedminimax.data.specs import SummarySpec
from fedminimax.data.summaries.histogram import Bin, Histogram, resting_on
from fedminimax.data.tabular.amounts import LONGEST_CELL
from fedminimax.data.tabular.encoding import DAY, Encoding, Scaling, common_values
from fedminimax.data.tabular.features import Cells, unfit
from fedminimax.data.tabular.parsing import LARGEST, Floats
from fedminimax.data.tabular.robust import fit_clock, fit_date, fit_number

# For a run that began with exact statistics. The mean and deviation of two values give both away.
FEWEST_SUMMED = 3
MOST_NAMED = 1000
# What each kind of column holds.
KINDS = {"number": "numbers", "date": "dates", "category": "text"}
LARGEST_MOMENT = 1e150
# In seconds since 1970: well past the year 9999.
LATEST_DATE = 1e12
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
    # With --scaling robust: the histogram, and of times of day or dates that have them, `present` again.
    bins: Sequence[Bin] = ()
    timed: int = 0
    # Number, date or category, as the site has read the column. Empty if no value is present.
    kind: str = ""
    # Of a number, if its cells have one.
    unit: str = ""

    @classmethod
    def of(cls, seen: Floats | pl.Series) -> Self:
        """The moments or the categories, with nothing hidden."""
        if isinstance(seen, pl.Series):
            counts = dict(seen.drop_nulls().alias("value").value_counts().iter_rows())
            return cls(seen.count(), seen.null_count(), categories=counts)
        present = int(np.count_nonzero(~np.isnan(seen)))
        return cls(present, len(seen) - present, moments=moments_of(seen) if present else ())

    @classmethod
    def of_zeros(cls, rows: int) -> Self:
        return cls(rows, 0, moments=(0.0, 0.0), bins=[Bin(rows, 0.0, 0.0)])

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

    def can_be(self, rows: int) -> bool:
        """Whether so many training rows can have this summary."""
        counts = (sum(self.categories.values()), sum(each.rows for each in self.bins), self.timed)
        adds_up = self.present + self.missing == rows and max(counts) <= self.present
        has_moments = len(self.moments) in (0, 2) and all(abs(moment) < LARGEST_MOMENT for moment in self.moments)
        is_known = self.kind in KINDS or not (self.kind or self.present)
        is_known &= len(self.unit) <= LONGEST_CELL * (self.kind == "number")
        largest = LATEST_DATE if self.kind == "date" else LARGEST
        has_bins = all(each.rows and abs(each.mean) <= largest and 0 <= each.deviation <= largest for each in self.bins)
        return adds_up and has_moments and is_known and has_bins and len(self.categories) <= MOST_NAMED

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


def summarise(cells: Cells, spec: SummarySpec) -> ColumnSummary:
    """Nothing in it rests on fewer than --fewest-rows rows, unless --scaling is exact."""
    column, seen, fewest_rows, is_exact = cells.column, cells.seen, spec.fewest_rows, spec.scaling == "exact"
    exact = ColumnSummary.of(seen)
    summary = ColumnSummary(exact.present, exact.missing)
    if exact.present and not cells.forced and (reason := unfit(column, seen, exact.categories)):
        summary = replace(summary, unfit=reason)
    elif column.kind == "category":
        common = ((-rows, value) for value, rows in exact.categories.items() if rows >= fewest_rows)
        summary = replace(summary, categories={value: -rows for rows, value in heapq.nsmallest(MOST_NAMED, common)})
    elif spec.scaling == "robust":
        is_timed = column.is_clock or (column.kind == "date" and _is_timed(np.asarray(seen)))
        histogram = Histogram.of(np.asarray(seen), fewest_rows, spec.tells_repeats)
        summary = replace(summary, bins=histogram.bins(), timed=int(is_timed))
    elif not is_exact:
        summary = replace(summary, moments=common_moments(np.asarray(seen), fewest_rows))
    elif exact.present >= FEWEST_SUMMED:
        summary = exact
    if not is_exact:
        summary = _without_small_counts(summary, fewest_rows)
    return replace(summary, kind=column.kind, unit=column.unit) if summary.present else summary


def common_moments(column: Floats, fewest_rows: int) -> Sequence[float]:
    """The mean and deviation. If too few rows differ from the commonest value, those of that value alone, or none."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    if resting_on(counts.sum(), counts.max(initial=0)) >= fewest_rows:
        return moments_of(column)
    return (float(values[counts.argmax()]), 0.0) if counts.max(initial=0) >= fewest_rows else ()


def fit_summaries(
    name: str, kind: str, summaries: Sequence[ColumnSummary], forced: bool, spec: SummarySpec
) -> Encoding | str:
    """The column's encoding, or why it is left out."""
    fitted = _fit_without_unit(name, kind, summaries, forced, spec)
    unit = next((each.unit for each in summaries if each.unit), "")
    return fitted | {"unit": unit} if unit and not isinstance(fitted, str) else fitted


def _fit_without_unit(
    name: str, kind: str, summaries: Sequence[ColumnSummary], forced: bool, spec: SummarySpec
) -> Encoding | str:
    present = sum(each.present for each in summaries)
    if reason := unfit_at_most(summaries):
        return reason
    if spec.scaling == "robust" and kind != "category" and present:
        return _fit_histograms(name, kind, summaries, forced, spec.date_levels)
    told = ColumnSummary.added(summaries)
    if present and not told.present:
        return RARE
    # One common category still tells its rows from those of the rare ones.
    if (kind != "category" or told.present == present) and told.useless:
        return told.useless
    return told.encoding(name, kind, words_are_missing=forced)


def unfit_at_most(summaries: Sequence[ColumnSummary]) -> str:
    """Return why the sites that hold most of a column's values would leave it out, if they would."""
    verdicts: Counter[str] = sum((Counter({each.unfit: each.present}) for each in summaries if each.unfit), Counter())
    return verdicts.most_common(1)[0][0] if 2 * verdicts.total() > sum(each.present for each in summaries) else ""


def as_stored(fields: Mapping[str, Any], scaling: str) -> Encoding:
    """Return a column's encoding from a record that has the fields of every kind and format."""
    column = {name: fields[name] for name in ("name", "kind", "flag_missing")}
    if fields["shares"]:
        return column | _codes_in(fields)
    if column["kind"] == "category":
        return column | {"values": list(fields["values"])}
    column |= Scaling.of(fields).stored() if scaling == "robust" else {name: fields[name] for name in ("mean", "scale")}
    unit = {"unit": fields["unit"]} if fields["unit"] else {}
    return column | {"words_are_missing": fields["words_are_missing"]} | unit


def _codes_in(fields: Mapping[str, Any]) -> Encoding:
    lists, others = ["shares", "values", "spellings"], ["blank"]
    if fields["kind"] != "category":
        lists = ["shares", "lows", "highs"]
        others += ["step", "notation", "mean", "scale", "knots", "words_are_missing", *["unit"] * bool(fields["unit"])]
    return {name: list(fields[name]) for name in lists} | {name: fields[name] for name in others}


def fit_pooled(cells: Cells) -> Encoding | str:
    """For a run that began with exact statistics, whose rows stand for no sites, so that nothing is hidden."""
    column, exact = cells.column, ColumnSummary.of(cells.seen)
    if reason := exact.useless or ("" if cells.forced else unfit(column, cells.seen, exact.categories)):
        return reason
    if column.kind == "category" and not common_values(exact.categories):
        return "no value repeats"
    unit = {"unit": column.unit} if column.unit else {}
    return exact.encoding(column.name, column.kind, words_are_missing=bool(cells.forced)) | unit


def fit_by_site(sizes: Sequence[int], spec: SummarySpec, cells: Cells) -> Encoding | str:
    """For a column that starts with the rows of sites of these sizes."""
    column, summaries = cells.column, []
    for start, end in pairwise(accumulate(sizes, initial=0)):
        own = Cells(replace(column, values=column.values[start:end]), cells.training[start:end], cells.forced)
        summaries.append(summarise(own, spec))
    fitted = fit_summaries(column.name, column.kind, summaries, bool(cells.forced), spec)
    # Summaries hide a few rows so well that their column seems empty or constant. Here the rows are at hand.
    is_hidden = fitted in ("empty", "constant") and not ColumnSummary.of(cells.seen).useless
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


def _fit_histograms(
    name: str, kind: str, summaries: Sequence[ColumnSummary], forced: bool, date_levels: bool
) -> Encoding | str:
    histogram = Histogram.added(told for each in summaries for told in each.bins)
    present, has_missing = sum(each.present for each in summaries), any(each.missing for each in summaries)
    if not len(histogram):
        return RARE
    if histogram.variety.sum() == 1 and not has_missing:
        return "constant" if histogram.rows.sum() == present else RARE
    has_times = 2 * sum(each.timed for each in summaries) > present
    if kind == "date":
        scaling = fit_date(name, histogram, has_times, date_levels)
    else:
        scaling = fit_clock(name, histogram) if has_times else fit_number(histogram)
    if not scaling.width and not has_missing:
        return BRIEF
    return {"name": name, "kind": kind, "flag_missing": has_missing, **scaling.stored(), "words_are_missing": forced}


def _is_timed(dates: Floats) -> bool:
    """Local midnights are two times of day in UTC, summer's and winter's, so up to half may differ."""
    counts = np.unique(dates[~np.isnan(dates)] % DAY, return_counts=True)[1]
    return bool(counts.sum() > 2 * counts.max(initial=0))
