"""The summaries of a private run. Every count has noise, and an encoding is fitted on those counts alone."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.noisy_groups import common_subgroups, rows_by_name
from fedminimax.data.noisy_labels import apportioned, weights_as_dealt
from fedminimax.data.schema import RARE_GROUP, Summary
from fedminimax.data.summaries import descriptions, for_generators
from fedminimax.data.summaries.descriptions import Asked, Description
from fedminimax.data.summaries.for_generators import FORMS, SPELLINGS, with_companions
from fedminimax.data.summaries.group_sketch import sketch_of
from fedminimax.data.summaries.summariser import Fit, Listed, Members, ReadFeatures, Summariser
from fedminimax.data.summaries.tallies import Tally
from fedminimax.data.summaries.targets import tallies_of_targets
from fedminimax.data.tabular.codes.fitting import Counts
from fedminimax.data.tabular.encoding import Encoding, Scaling
from fedminimax.data.tabular.features import IDENTIFIER, Cells, Features, is_named_as_identifier
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.robust import BLIND
from fedminimax.data.tabular.units import can_be_pooled, dimension_of
from fedminimax.data.tabular.words import categories
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.utils.text import as_typed, quoted, some

# An input with less deviation than this hardly counts.
FAINT = 0.1
# A row of a sparse file lists at most so many features.
MOST_INDICES = 2**31
# How a generator's column shares its precision among its tally, its spellings and its forms. Few forms hold most rows.
SHARES_TO_GENERATE = (0.4, 0.5, 0.1)


@dataclass(frozen=True)
class NoisySummariser(Summariser):
    # Each training row's part in a count, where a whole client is protected in a simulation.
    weights: Floats | None = None

    noted = MappingProxyType({"noisy": True})
    advice = (
        "Add rows, or raise --statistics-epsilon. Under --dp client a whole client counts as one row, so add clients, "
        "or give --statistics-epsilon 0 if the statistics are public."
    )

    def describe(self, asked: Asked) -> list[Description]:
        return descriptions.of_noisy(asked)

    def of_labels(self, summary: Summary) -> Summary:
        """The sizes stay exact, and every role gets the noisy shares of the training rows."""
        mechanism, exact = self.spec.privacy.for_labels(), summary.counts[0].astype(float)
        if not summary.is_multilabel:
            noisy = mechanism.noisy("labels", exact)
            return replace(summary, counts=np.stack([apportioned(rows, noisy) for rows in summary.sizes]))
        known = mechanism.part(1 / len(exact)).noisy("labels", exact[:, :2])
        sides = np.column_stack([known, summary.sizes[0] - known.sum(1)])
        counts = [[apportioned(rows, each) for each in sides] for rows in summary.sizes]
        return replace(summary, counts=np.array(counts))

    def with_groups(self, summary: Summary, names: NDArray[np.str_], classes: Sequence[str]) -> Summary:
        """Half of the budget names the groups, and half counts them."""
        half, weights = self.spec.privacy.for_groups().part(1 / 2), self._weights(len(names))
        exact = rows_by_name(names, weights)
        common = common_subgroups(exact, classes, round(1 / weights.min()), half)
        common[RARE_GROUP] = len(names) - sum(common.values())
        sizes = apportioned(len(names), np.array(list(common.values()))).tolist()
        return replace(summary, subgroups=dict(zip(common, sizes, strict=True)), group_sketch=sketch_of(exact, half))

    def with_targets(self, summary: Summary, targets: Mapping[str, Floats]) -> Summary:
        tallies = tallies_of_targets(targets, self._weights(summary.sizes[0]), self.spec.privacy.for_labels())
        return replace(summary, tallies={**summary.tallies, **tallies})

    def with_columns(self, summary: Summary, columns: Iterable[Cells], count: int) -> Summary:
        return self._with_tallies(summary, columns, count, self.spec.privacy.for_encoding())

    def with_columns_to_generate(self, summary: Summary, columns: Iterable[Cells], count: int) -> Summary:
        """No cell decides what another is, so every cell counts as a spelling. Those show repeated numbers too."""
        weights, whole = self._weights(summary.sizes[0]), self.spec.privacy.for_encoding()
        of_tallies, of_spellings, of_forms = (whole.part(share / count) for share in SHARES_TO_GENERATE)
        tallies = {}
        for cells in columns:
            (numbers, dates, words), amounts, name = cells.as_every_kind(), cells.as_amounts(), cells.name
            tallies[name] = Tally.of(name, numbers, dates, words, weights, of_tallies, amounts)
            spellings = for_generators.spellings(cells, words.is_not_null())
            tallies[name + SPELLINGS] = Tally.of_words(name + SPELLINGS, spellings, weights, of_spellings)
            numbers = np.where(np.isnan(amounts[0]), numbers, amounts[0]) if amounts else numbers
            forms = for_generators.forms(cells, numbers, dates, words.is_null())
            tallies[name + FORMS] = Tally.of_words(name + FORMS, forms, weights, of_forms)
        assert len(tallies) == 3 * count, "each column has spent an equal share of ε"
        return replace(summary, tallies=tallies)

    def counts(self, name: str, summaries: Sequence[Summary], forced: str) -> Counts | str:
        tally, spellings, forms = (
            Tally.added([each.tallies[own] for each in summaries]) for own in with_companions([name])
        )
        if is_named_as_identifier(name) and not forced:
            return IDENTIFIER
        return tally.to_generate(spellings.words, forms.words, forced)

    def with_features(self, summary: Summary, listed: Listed, read: ReadFeatures) -> Summary:
        """The file does not say how many features there are, so half of the budget goes to finding the common ones."""
        half, rows = self.spec.privacy.for_encoding().part(0.5), listed.rows
        indices, places = np.unique(listed.indices, return_inverse=True)
        counts = np.bincount(places, self._weights(summary.sizes[0])[rows] / np.sqrt(np.bincount(rows)[rows]))
        common = half.common("indices", dict(zip(map(str, indices), counts.tolist(), strict=True)), MOST_INDICES)
        return self._with_tallies(summary, read(sorted(map(int, common))), len(common), half)

    def names_in(self, summary: Summary) -> Collection[str]:
        return summary.tallies

    def fit(self, name: str, summaries: Sequence[Summary], forced: str) -> Encoding | str:
        tally = Tally.added([each.tallies[name] for each in summaries if name in each.tallies])
        return tally.encoding(name, forced, self.spec.summary)

    def shareable(self, exact: Fit, fit_as_study: Callable[[Summariser], Fit], members: Members) -> Fit:
        return fit_as_study(replace(self, weights=weights_as_dealt(self.spec, *members)))

    def can_fit_again(self, encoding: Encoding) -> bool:
        return False

    def spelt(self, groups: pl.Series) -> pl.Series:
        """Names are folded, so that no single row can change one."""
        return categories(groups)

    def notations(self, proven: set[str]) -> set[str]:
        """Among whole numbers, a decimal point would show that one row has a fraction."""
        return proven - {"point"}

    def losses(self, exact: Features, shared: Features) -> Iterator[str]:
        fitted = {column["name"]: column for column in shared.encodings}
        lost = [
            column
            for column, values in zip(exact.encodings, exact.values, strict=True)
            if _is_lost(column, fitted.get(column["name"]), values)
        ]
        strange = [column["name"] for column in lost if "unit" in column and not dimension_of(column["unit"])]
        strange = [name for name in strange if name not in self.spec.columns.numeric]
        if hidden := [quoted(column["name"]) for column in lost if column["name"] not in strange]:
            yield (
                f"the privacy noise hides the values of {some(hidden)}, so the model makes little use of them. Raise "
                "--statistics-epsilon, or leave columns out, since each takes a part of it."
            )
        if strange:
            yield (
                f"{some(map(quoted, strange))} looks like numbers with a unit, but a private run may not go by that. "
                f"Give --numeric {as_typed(','.join(strange[:5]))}."
            )
        if kept := [name for name, reason in exact.dropped.items() if reason == IDENTIFIER and name in fitted]:
            yield (
                f"{some(map(quoted, kept))} looks like an identifier, but a private run may not go by that. "
                f"Give --drop-columns {as_typed(','.join(kept[:5]))}."
            )

    def _weights(self, rows: int) -> Floats:
        return np.ones(rows) if self.weights is None else self.weights

    def _with_tallies(self, summary: Summary, columns: Iterable[Cells], count: int, whole: Mechanism) -> Summary:
        weights = self._weights(summary.sizes[0])
        tallies = {
            cells.name: Tally.of(cells.name, *cells.as_every_kind(), weights, whole.part(1 / count), cells.as_amounts())
            for cells in columns
        }
        assert len(tallies) == count, "each column has spent an equal share of ε"
        return replace(summary, tallies=tallies)


def _is_lost(exact: Encoding, fitted: Encoding | None, values: Floats | pl.Series) -> bool:
    if (
        not fitted
        or fitted["kind"] != exact["kind"]
        or not can_be_pooled(exact.get("unit", ""), fitted.get("unit", ""))
    ):
        return True
    return Scaling.of(fitted) == BLIND and float(np.nanstd(BLIND.scores(np.asarray(values)))) < FAINT
