"""What a site holds, for the census, and the part of its summary that other sites share."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from fedminimax.data.dataset import Indices, Subgroup
from fedminimax.data.schema import RARE_GROUP, Summary
from fedminimax.data.summaries import shared_columns
from fedminimax.data.summaries.columns import RARE, ColumnSummary
from fedminimax.data.summaries.for_generators import FORMS, SPELLINGS
from fedminimax.data.summaries.histogram import Histogram
from fedminimax.data.summaries.pooling import Pooling
from fedminimax.data.summaries.shared_columns import Holders
from fedminimax.data.tabular.checks.all_checks import first_few
from fedminimax.data.tabular.labels import label_keys, named_classes
from fedminimax.data.tabular.subgroups import Group, by_itself, groups_in
from fedminimax.data.tabular.words import folded
from fedminimax.errors import InputError
from fedminimax.utils.entries import Key
from fedminimax.utils.text import quoted, some

# The coordinator cannot tell whether a column is so, or only seems so once the sites have left their lone values out.
AFTER_CENSUS = {
    RARE: "too rare, or no two sites share a value",
    "empty": "empty, or filled at one site alone",
    "constant": "constant, or only one value is shared by two sites",
}

# For each label or group, its key in the census. That ends with the folded spelling.
Words = Mapping[str, Key]


@dataclass(frozen=True)
class Holdings:
    summary: Summary
    # Whether spellings such as Yes and yes are one label.
    folds_labels: bool
    # Whether every site has the same columns. Otherwise a site names only those that it has.
    has_fixed_columns: bool
    # The summary's columns that are labels.
    targets: Collection[str]
    positive: Sequence[str | int]
    fewest_rows: int

    @classmethod
    def of(cls, summary: Summary, pooling: Pooling) -> Self:
        positive, fewest_rows = pooling.spec.columns.positive, pooling.spec.summary.fewest_rows
        return cls(summary, pooling.has_columns, pooling.has_fixed_columns, pooling.targets, positive, fewest_rows)

    def held(self) -> set[Key]:
        held = set[Key]()
        for words in (self._labels(), *self._groups().values()):
            held |= {*words.values(), *((*key, spelling) for spelling, key in words.items())}
        held |= set(self._combinations().values())
        for name, column in self.summary.columns.items():
            if name not in self.targets:
                held.update(shared_columns.held_in(name, column))
        return held

    def shared(self, holders: Holders) -> tuple[Summary, list[str]]:
        """Return what may be added up, and a line for the labels and each column that lose something."""
        labels = self._shared_labels(holders)
        left_out = {"the labels": [quoted(own) for own in self.summary.labels if own not in labels]}
        columns = {}
        for name, column in self.summary.columns.items():
            if name in self.targets:
                columns[name] = _as_moments(column)
                continue
            shared, lost = shared_columns.shared_part(name, column, holders)
            if self._holds_bounds(name):  # Their counts stand for sites, so no lone word's rows are spread over them.
                shared = replace(shared, categories={word: column.categories[word] for word in shared.categories})
            if not name.endswith((SPELLINGS, FORMS)):  # The column's own line says what is lost.
                left_out[f"the column {quoted(name)}"] = lost
            if shared.present or self.has_fixed_columns:
                columns[name] = shared
        summary = replace(self._relabelled(labels), columns=columns, subgroups=self._shared_groups(labels, holders))
        return summary, [f"of {what}, {some(lost)}" for what, lost in left_out.items() if lost]

    def _holds_bounds(self, name: str) -> bool:
        owner = self.summary.columns.get(name.removesuffix(SPELLINGS))
        return name.endswith(SPELLINGS) and owner is not None and owner.kind in ("number", "date")

    def _labels(self) -> Words:
        labels = list(self.summary.labels)
        if self.summary.is_multilabel:  # Their names are those of columns, which every site has.
            return {}
        if not self.folds_labels:  # An array's classes may be numbered without gaps, whichever of them it holds.
            return {label: ("label", label) for label, rows in self._rows_by_label() if rows}
        keys = label_keys(pl.Series(labels, dtype=pl.String))
        # Single letters keep their case, since a and A may be two classes.
        return {
            label: ("label", label if len(label) == 1 and label.isalpha() else key)
            for label, key in zip(labels, keys, strict=True)
        }

    def _rows_by_label(self) -> Iterator[tuple[str, int]]:
        return zip(self.summary.labels, self.summary.counts.sum(0).tolist(), strict=True)

    def _shared_labels(self, holders: Holders) -> dict[str, str]:
        """Return the name under which each label is sent. One that only a few rows at this one site have gets none.

        A larger class is named though no other site holds it, since the model needs an output for it.
        """
        labels, keys = self.summary.labels, self._labels()
        rows = Counter[Key]()
        for label, count in self._rows_by_label() if keys else ():
            rows[keys.get(label, ())] += count
        names = {label: label for label in labels} | _spellings(keys, holders)
        chosen = {labels[place] for place in named_classes(labels, self.positive)}
        for label, key in keys.items():
            if not (holders(key) or rows[key] >= self.fewest_rows or label in chosen):
                del names[label]
        return names

    def _relabelled(self, names: Mapping[str, str]) -> Summary:
        """The rows of labels without a name count with the largest class, or they would show as a difference."""
        summary = self.summary
        if summary.is_multilabel:
            return summary
        counts: dict[str, Indices] = defaultdict(lambda: np.zeros(len(summary.counts), np.int64))
        for label, own in zip(summary.labels, summary.counts.T, strict=True):
            if label in names:
                counts[names[label]] += own
        train, _, test = kept = sum(counts.values(), np.zeros(len(summary.counts), np.int64))
        if not (train and test):
            raise InputError(
                "no training or no test row is left here without the labels that no other site has, and that fewer "
                f"than {self.fewest_rows} rows have (--fewest-rows). Write the labels as the other sites do."
            )
        counts[max(counts, key=lambda name: counts[name][0])] += summary.sizes - kept
        return replace(summary, labels=list(counts), counts=np.stack(list(counts.values()), 1))

    def _groups(self) -> Mapping[int, Words]:
        """Return the groups of each column that names some, by its place."""
        groups = sorted({group for name in self.summary.subgroups for group in _named_groups(name)})
        words = folded(pl.Series([word for _, word in groups], dtype=pl.String))
        by_place = defaultdict[int, dict[str, Key]](dict)
        for (place, spelling), word in zip(groups, words, strict=True):
            by_place[place][spelling] = ("group", place, word)
        return by_place

    def _combinations(self) -> dict[str, Key]:
        """Return a key for each subgroup. It leaves the label out, since one site may hold all the rows of a class."""
        keys = self._groups()
        return {
            name: tuple(part for place, word in groups for part in keys[place][word])
            for name in self.summary.subgroups
            if (groups := _named_groups(name))
        }

    def _shared_groups(self, labels: Mapping[str, str], holders: Holders) -> dict[str, int]:
        """Return the subgroups' rows, with those of lone combinations among the rare.

        A group is named though no other site holds it, since a group without a name would not be protected.
        """
        combinations = self._combinations()
        spellings = {place: _spellings(words, holders) for place, words in self._groups().items()}
        shared = Counter[str]()
        for name, rows in self.summary.subgroups.items():
            groups, label = Subgroup.named(name)
            if name in combinations and (len(groups) == 1 or holders(combinations[name])):
                words = tuple(word and spellings[place][word] for place, word in enumerate(groups))
                shared[Subgroup(words, label and labels.get(label, "")).name] += rows
                continue
            shared[RARE_GROUP] += rows
            for place, word in _named_groups(name):
                shared[by_itself((place, spellings[place][word]), name)] += 0
        return dict(shared)


def warnings_of(left_out: Sequence[str]) -> list[str]:
    return first_few([f"left out, since no other site reports the same: {each}." for each in left_out])


def _named_groups(name: str) -> list[Group]:
    return [(place, word) for place, word in groups_in(name) if word and name != RARE_GROUP]


def _spellings(words: Words, holders: Holders) -> dict[str, str]:
    """Return for each word a spelling that all its holders use, or else the folded one. So they all send the same."""
    agreed: dict[Key, str] = {}
    for spelling, key in sorted(words.items()):
        if holders((*key, spelling)) == holders(key):
            agreed.setdefault(key, spelling)
    return {spelling: agreed.get(key, str(key[-1])) for spelling, key in words.items()}


def _as_moments(target: ColumnSummary) -> ColumnSummary:
    """Only a target's mean and deviation are used, and those are a sum over all the sites, whatever their ranges."""
    return replace(target, bins=[], moments=Histogram.added(target.bins).moments()) if target.bins else target
