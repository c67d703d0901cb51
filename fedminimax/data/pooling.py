"""Adding up the summaries of sources that lie apart: their classes, and the encoding of their columns."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fedminimax.config.catalog import SOURCES, TABULAR
from fedminimax.config.starting import inputs_of
from fedminimax.data.dataset import Indices, Moments
from fedminimax.data.labels import UNKNOWN
from fedminimax.data.schema import RARE_GROUP, Layout, Summary, combinations_with
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular import subgroups
from fedminimax.data.tabular.checks.all_checks import findings_in_summaries, first_few
from fedminimax.data.tabular.encoding import Encoding, Scaling, scalings_of
from fedminimax.data.tabular.features import how_to_keep
from fedminimax.data.tabular.labels import (
    FINDING,
    check_answers,
    check_files_agree,
    classes_of,
    has_unknown_class,
    named_classes,
    read_labels,
)
from fedminimax.data.tabular.noisy import encoding_of_init, fit_tally
from fedminimax.data.tabular.purposes import Purposes
from fedminimax.data.tabular.summaries import fit_summaries
from fedminimax.data.tabular.tallies import Tally
from fedminimax.data.tabular.targets import moments_of_summaries, moments_of_tallies, target_names
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, shown, some

# The letters that name a class of several labels.
MARKS = {"0": 0, "1": 1, "?": UNKNOWN}


@dataclass(frozen=True)
class Pooled:
    classes: Sequence[str]
    # For each source, [roles, classes].
    counts: dict[str, Indices]
    # The names of several labels.
    labels: Sequence[str]
    # The encoding of each column that is kept, and the reason for each that is not.
    columns: list[Encoding]
    dropped: dict[str, str]
    # The shape in which the images that a table lists are read.
    shape: Sequence[int]
    subgroups: Mapping[str, int]
    target_moments: Sequence[Moments]
    warnings: list[str]


def targets_in(layout: Layout, purposes: Purposes | None, spec: DataSpec) -> list[str]:
    """Return the names of the targets that every summary has. There are none unless the labels are numbers."""
    if spec.columns.needs.label != "number":
        return []
    return target_names((), purposes.label) if purposes else target_names(layout.target_shape)


def added_up(
    summaries: Mapping[str, Summary], kind: str, layout: Layout, purposes: Purposes | None, spec: DataSpec
) -> Pooled:
    """`summaries` are by the sources' names, and `purposes` are those of a table's columns."""
    targets = targets_in(layout, purposes, spec)
    moments = [_target_moments(name, list(summaries.values())) for name in targets]
    summaries = {site: _without(targets, summary) for site, summary in summaries.items()}
    told, shape = list(summaries.values()), list[int]()
    columns, dropped = list[Encoding](), dict[str, str]()
    if purposes and purposes.image:
        shape = common_shape(told, spec)
    elif purposes:
        fitted = {name: _fit_column(name, told, purposes, spec.summary.scaling) for name in purposes.candidates}
        columns, dropped = _kept(fitted, how_to_keep([each for each in fitted.values() if isinstance(each, str)]))
    elif kind in TABULAR:
        fix = "Add rows, or raise --statistics-epsilon." if spec.noise else "Add rows, or lower --fewest-rows."
        columns, dropped = _kept(SOURCES.load(kind).fit(spec, summaries), fix)

    labels = Counter(map(_several_labels, told)).most_common(1)[0][0]
    for name, summary in summaries.items():
        if mismatch := other_labels(name, summary, labels):
            raise InputError(mismatch)
    classed = {name: by_class(summary) for name, summary in summaries.items()}
    is_column = kind in TABULAR and not (labels or targets)
    label = purposes.label if purposes else "the first field"
    classes = _table_classes(label, classed, spec) if is_column else _joined_classes(classed)
    counts = {name: counts_in(summary, classes, kind) for name, summary in summaries.items()}
    groups = subgroups.added_up(each.subgroups for each in told)
    warnings = [*(_label_warnings(label, classes, counts) if is_column else ()), *_column_warnings(columns, summaries)]
    groups = groups and {RARE_GROUP: 0, **groups}
    return Pooled(classes, counts, labels, columns, dropped, shape, groups, moments, warnings)


def with_inputs_of_init(pooled: Pooled, kind: str, spec: DataSpec) -> Pooled:
    """Take the encoding of the model that --init names, if the summaries give other inputs than its weights expect."""
    start = encoding_of_init(spec, kind) or {}
    if "indices" in start:
        own = [int(column["name"]) for column in pooled.columns]
        columns = [
            {"name": str(index), "kind": "number", **scaling.stored()}
            for index, scaling in zip(start["indices"], scalings_of(start), strict=True)
        ]
    else:
        own = inputs_of({"columns": pooled.columns})
        columns = [
            column if column["kind"] == "category" else column | Scaling.of(column).stored()
            for column in start.get("columns", ())
        ]
    if not columns or own == inputs_of(start):
        return pooled
    names = {column["name"] for column in columns}
    unused = {column["name"]: "no input of --init" for column in pooled.columns}
    dropped = {name: reason for name, reason in (pooled.dropped | unused).items() if name not in names}
    return replace(pooled, columns=columns, dropped=dropped)


def _target_moments(name: str, summaries: Sequence[Summary]) -> Moments:
    if tallies := [each.tallies[name] for each in summaries if name in each.tallies]:
        return moments_of_tallies(tallies)
    return moments_of_summaries([each.columns[name] for each in summaries if name in each.columns])


def _without(names: Sequence[str], summary: Summary) -> Summary:
    columns = {name: column for name, column in summary.columns.items() if name not in names}
    tallies = {name: tally for name, tally in summary.tallies.items() if name not in names}
    return replace(summary, columns=columns, tallies=tallies)


def common_shape(summaries: Sequence[Summary], spec: DataSpec) -> list[int]:
    """In which all sources read the images that their tables list."""
    sizes, side = {tuple(each.shape[1:]) for each in summaries}, spec.images.fallback_side
    return [max(each.shape[0] for each in summaries), *(sizes.pop() if len(sizes) == 1 else (side, side))]


def counts_in(summary: Summary, classes: Sequence[str], kind: str) -> Indices:
    """[roles, classes], without the rows of any other class."""
    own, counts = by_class(summary), np.zeros((len(summary.counts), len(classes)), np.int64)
    places = classes_of(own.labels, classes, kind in TABULAR and not summary.is_multilabel)
    for place, rows in zip(places, own.counts.T, strict=True):
        if place is not None:
            counts[:, place] += rows
    return counts


def other_labels(name: str, summary: Summary, labels: Sequence[str]) -> str:
    """Empty if the source has these several labels, or a single one where there are none."""
    if _several_labels(summary) == tuple(labels):
        return ""
    own, usual = (some(map(quoted, each)) if each else "one label" for each in (_several_labels(summary), labels))
    return f"{name} has {own}, and the study has {usual}. Give every site the same labels, in the same order."


def _several_labels(summary: Summary) -> tuple[str, ...]:
    return tuple(summary.labels) if summary.is_multilabel else ()


def by_class(summary: Summary) -> Summary:
    """With combinations of several labels as its classes."""
    if not summary.is_multilabel:
        return summary
    found, letters = combinations_with(summary.counts), {mark: letter for letter, mark in MARKS.items()}
    return Summary(["".join(letters[mark] for mark in marks) for marks in found], np.stack(list(found.values()), 1))


def _fit_column(name: str, summaries: Sequence[Summary], purposes: Purposes, scaling: str) -> Encoding | str:
    if summaries[0].tallies:
        return fit_tally(name, Tally.added([each.tallies[name] for each in summaries]), purposes, scaling)
    columns = [each.columns[name] for each in summaries]
    kind = next((column.kind for column in columns if column.kind), "number")
    return fit_summaries(name, kind, columns, name in purposes.categorical | purposes.numeric, scaling)


def _kept(fitted: Mapping[str, Encoding | str], fix: str) -> tuple[list[Encoding], dict[str, str]]:
    dropped = {name: reason for name, reason in fitted.items() if isinstance(reason, str)}
    if len(dropped) == len(fitted):
        reasons = some(f"{shown(name)} ({reason})" for name, reason in dropped.items()) or "none is common"
        raise InputError(f"no column is left to learn from: {reasons}. {fix}")
    return [each for each in fitted.values() if not isinstance(each, str)], dropped


def _table_classes(column: str, summaries: Mapping[str, Summary], spec: DataSpec) -> Sequence[str]:
    counts = np.concatenate([own.counts.sum(0) for own in summaries.values()])
    rows = np.repeat(np.arange(len(counts)), counts)
    cells = pl.Series([label for own in summaries.values() for label in own.labels]).gather(rows)
    labels, classes = read_labels(cells, f"the label {quoted(column)}", "Name a column of classes with --label.")
    if classes == FINDING and has_unknown_class(spec.columns):
        raise InputError(
            f"in the column {quoted(column)}, some sites write 0 for negative, and one has −1 but no 0. If −1 means "
            "unknown there, leave those cells blank; if it means negative, write 0."
        )
    positive = named_classes(classes, spec.columns.positive)
    if spec.columns.has_sides:
        sources = np.repeat(np.arange(len(summaries)), [sum(own.sizes) for own in summaries.values()])
        try:
            check_files_agree(labels, sources, list(summaries), classes, positive)
        except InputError as error:
            raise InputError(f"in the column {quoted(column)}, {error}") from None
    if spec.strict:
        check_answers(column, classes, positive)
    return classes


def _joined_classes(summaries: Mapping[str, Summary]) -> Sequence[str]:
    names = {name for own in summaries.values() for name in own.labels}
    if len(longest := max((own.labels for own in summaries.values()), key=len)) == len(names):
        return longest
    return sorted(names, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names) else sorted(names)


def _label_warnings(column: str, classes: Sequence[str], counts: Mapping[str, Indices]) -> Iterator[str]:
    """A source that has a label of its own, and lacks one that all the others have, may just write it differently."""
    held = {name: {classes[place] for place in np.flatnonzero(counts[name].sum(0)).tolist()} for name in sorted(counts)}
    holders = Counter(label for labels in held.values() for label in labels)
    for name, labels in held.items():
        own = [quoted(label) for label in sorted(labels) if holders[label] == 1]
        lacking = [quoted(label) for label in sorted(holders.keys() - labels) if holders[label] == len(held) - 1]
        if own and lacking:
            yield (
                f"in the column {quoted(column)}, only {name} has {some(own)}, and only it lacks {some(lacking)}. "
                "They count as different classes. If they are not, write them alike and start anew."
            )


def _column_warnings(columns: Sequence[Encoding], summaries: Mapping[str, Summary]) -> list[str]:
    """Sources that seem to write a column in other units, or with a number for no value."""
    found: list[str] = []
    for column in columns:
        told = {name: own.columns.get(column["name"]) for name, own in summaries.items()}
        found += findings_in_summaries(column, {name: own.bins for name, own in told.items() if own})
    return first_few(found)
