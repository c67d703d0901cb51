"""Summaries without noise, in which nothing rests on fewer than --fewest-rows rows."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.dataset import Indices
from fedminimax.data.labels import UNKNOWN
from fedminimax.data.schema import RARE_GROUP, SIDES, Summary
from fedminimax.data.summaries import descriptions
from fedminimax.data.summaries.columns import ColumnSummary, fit_summaries, summarise
from fedminimax.data.summaries.descriptions import Asked, Description
from fedminimax.data.summaries.summariser import Fit, Listed, Members, ReadFeatures, Summariser
from fedminimax.data.summaries.targets import summary_of_target
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.features import Cells
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.subgroups import groups_by_themselves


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
