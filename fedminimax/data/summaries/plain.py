"""Summaries without noise, in which nothing rests on fewer than --fewest-rows rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.config.data_kinds import AT_SITES
from fedminimax.data.dataset import Indices
from fedminimax.data.labels import UNKNOWN
from fedminimax.data.schema import RARE_GROUP, SIDES, Summary
from fedminimax.data.summaries import descriptions, for_generators
from fedminimax.data.summaries.bounds import bounds_told, common_bounds
from fedminimax.data.summaries.columns import RARE, ColumnSummary, fit_summaries, summarise, unfit_at_most
from fedminimax.data.summaries.descriptions import Asked, Description
from fedminimax.data.summaries.for_generators import FORMS, SPELLINGS, as_cells, capped, with_companions
from fedminimax.data.summaries.histogram import Histogram
from fedminimax.data.summaries.summariser import Fit, Listed, Members, ReadFeatures, Summariser
from fedminimax.data.summaries.targets import summary_of_target
from fedminimax.data.tabular.codes.fitting import Counts
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.features import Cells, unfit
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.subgroups import groups_by_themselves
from fedminimax.data.tabular.words import folded


class PlainSummariser(Summariser):
    advice = "Add rows, or lower --fewest-rows."

    @property
    def _fewest_rows(self) -> int:
        return self.spec.summary.fewest_rows

    def describe(self, asked: Asked) -> list[Description]:
        return descriptions.of_plain(asked)

    def of_labels(self, summary: Summary) -> Summary:
        if not summary.is_multilabel:
            return summary
        return replace(summary, counts=without_small_sides(summary.counts, self._fewest_rows))

    def with_groups(self, summary: Summary, names: NDArray[np.str_], classes: Sequence[str]) -> Summary:
        common = common_groups(names, self._fewest_rows)
        if self.spec.columns.needs.protected_columns:
            common |= groups_by_themselves(names.tolist(), common, self._fewest_rows)
        return replace(summary, subgroups=common)

    def with_targets(self, summary: Summary, targets: Mapping[str, Floats]) -> Summary:
        told = {name: summary_of_target(name, values, self._fewest_rows) for name, values in targets.items()}
        return replace(summary, columns={**summary.columns, **told})

    def with_columns(self, summary: Summary, columns: Iterable[Cells], count: int) -> Summary:
        return replace(summary, columns={cells.name: summarise(cells, self.spec.summary) for cells in columns})

    def with_columns_to_generate(self, summary: Summary, columns: Iterable[Cells], count: int) -> Summary:
        spec = replace(self.spec.summary, scaling="robust", tells_repeats=True)
        told = {each.name: summarise(each, spec) for cells in columns for each in _to_generate(cells, spec.fewest_rows)}
        return replace(summary, columns=told)

    def counts(self, name: str, summaries: Sequence[Summary], forced: str) -> Counts | str:
        told = [each.columns[name] for each in summaries]
        if reason := unfit_at_most(told):
            return reason
        words, spellings, forms = (
            sum((Counter(each.columns[own].categories) for each in summaries), Counter[str]())
            for own in with_companions([name])
        )
        kind = next((each.kind for each in told if each.kind), "category")
        bounds = common_bounds(spellings)
        if kind != "category":
            spellings.clear()
        # Under masks, sites that share a word may share no spelling of it.
        spelt = {*folded(pl.Series([*spellings], dtype=pl.String))}
        spellings.update({word: rows for word, rows in words.items() if word not in spelt})
        histogram = Histogram.added(own for each in told for own in each.bins)
        present, missing = sum(each.present for each in told), sum(each.missing for each in told)
        if not (spellings or len(histogram)) and (present or not missing):
            return RARE
        unit = next((each.unit for each in told if each.unit), "")
        counts = Counts(kind, unit, present + missing, missing, histogram, spellings, forms)
        if self.spec.secure_aggregation and self.spec.dataset in AT_SITES:
            return replace(counts, bounds=bounds)
        return replace(counts, has_ends=True)

    def with_features(self, summary: Summary, listed: Listed, read: ReadFeatures) -> Summary:
        indices, rows = np.unique(listed.indices[listed.values != 0], return_counts=True)
        common = indices[rows >= self._fewest_rows].tolist()
        return self.with_columns(summary, read(common), len(common))

    def names_in(self, summary: Summary) -> Collection[str]:
        return summary.columns

    def fit(self, name: str, summaries: Sequence[Summary], forced: str) -> Encoding | str:
        """At a site that does not name the column, it counts as 0 in every row."""
        told = [each.columns.get(name) or ColumnSummary.of_zeros(each.sizes[0]) for each in summaries]
        kind = next((column.kind for column in told if column.kind), "number")
        return fit_summaries(name, kind, told, bool(forced), self.spec.summary)

    def shareable(self, exact: Fit, fit_as_study: Callable[[Summariser], Fit], members: Members) -> Fit:
        return exact

    def can_fit_again(self, encoding: Encoding) -> bool:
        return not encoding.get("noisy")


def _to_generate(cells: Cells, fewest_rows: int) -> Iterator[Cells]:
    """Yield a column with its ends capped, and then its spellings and its forms."""
    column, seen = cells.column, cells.seen
    reason = "" if cells.forced else unfit(column, seen, ColumnSummary.of(seen).categories or {"": 1})
    numbers = dates = np.full(len(seen), np.nan)
    if isinstance(seen, pl.Series):
        is_missing = seen.is_null()
    else:
        is_missing = pl.Series(np.isnan(seen))
        numbers, dates = (numbers, seen) if column.kind == "date" else (seen, dates)
    words = for_generators.spellings(cells, ~is_missing & (column.kind == "category" and not reason))
    if isinstance(seen, pl.Series) or reason:
        yield cells
    else:  # Capped numbers repeat, so they would no longer show that they are identifiers.
        values = capped(seen, fewest_rows)
        yield Cells(replace(column, values=values), np.ones(len(seen), bool), column.kind)
        words = bounds_told(values, column.kind, fewest_rows)
    yield as_cells(cells.name + SPELLINGS, words)
    own_forms = for_generators.forms(cells, numbers, dates, is_missing)
    yield as_cells(cells.name + FORMS, own_forms.clear(len(seen)) if reason else own_forms)


def without_small_sides(counts: Indices, fewest_rows: int) -> Indices:
    """Count too few rows on one side of a label with its largest side, or they would show as a difference."""
    kept = np.where(counts >= fewest_rows, counts, 0)
    largest = np.where(kept.any(-1), kept.argmax(-1), SIDES.index(UNKNOWN))
    rest = (counts - kept).sum(-1, keepdims=True)
    return kept + rest * (np.arange(len(SIDES)) == largest[..., None])


def common_groups(values: NDArray[np.str_], fewest_rows: int) -> dict[str, int]:
    """Return the rows of each value. Rare values are counted together, or with the commonest if they are too few."""
    names, rows = np.unique(values, return_counts=True)
    common = dict(zip(names[rows >= fewest_rows].tolist(), rows[rows >= fewest_rows].tolist(), strict=True))
    if rest := len(values) - sum(common.values()):
        group = max(common, key=common.__getitem__) if common and rest < fewest_rows else RARE_GROUP
        common[group] = common.get(group, 0) + rest
    return common
