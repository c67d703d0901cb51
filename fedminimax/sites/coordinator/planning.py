"""From the sites' summaries to the plan: classes, encoding and client order, as the simulation of a folder has them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from fedminimax.config import Config
from fedminimax.config.aggregation import weighs_rows_alike
from fedminimax.config.data_kinds import TABULAR
from fedminimax.config.privacy import covers_statistics
from fedminimax.data.partition import are_even
from fedminimax.data.schema import RARE_GROUP, combinations_with
from fedminimax.data.specs import ColumnSpec, ImageSpec
from fedminimax.data.tabular.checks.all_checks import findings_in_summaries, first_few
from fedminimax.data.tabular.description import named_classes
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.histogram import Bin
from fedminimax.data.tabular.label_columns import FINDING, has_unknown_class
from fedminimax.data.tabular.labels import check_answers, check_files_agree, classes_of, read_labels
from fedminimax.data.tabular.libsvm import check_same_base
from fedminimax.data.tabular.noisy import fit_tally
from fedminimax.data.tabular.summaries import ColumnSummary, fit_summaries
from fedminimax.data.tabular.tallies import SHAPE, Tally
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MARKS, MOST_ROWS, PARTS, as_labels, counts_of, partition_of
from fedminimax.sites.coordinator.matching import commonest, kind_mismatch, purposes_in
from fedminimax.utils.text import quoted, shown, some


def with_plan(
    draft: pb.Agreement, invited: Sequence[str], summaries: Mapping[str, pb.Summary], config: Config
) -> pb.Agreement:
    if (rows := sum(_rows(label) for summary in summaries.values() for label in summary.labels)) > MOST_ROWS:
        raise InputError(f"the sites have {rows:,} rows, and the limit is {MOST_ROWS:,}. Have them keep fewer.")
    agreement, kind = pb.Agreement(), draft.kind
    agreement.CopyFrom(draft)
    plan = agreement.plan
    if kind == "table":
        _fit_table(agreement, list(summaries.values()), config)
    elif kind == "libsvm":
        check_same_base({name: [int(each.name) for each in own.columns] for name, own in summaries.items()})
        _fit_indices(agreement, list(summaries.values()), config)
    plan.labels.extend(
        _several_labels(summaries[commonest({x: repr(_several_labels(y)) for x, y in summaries.items()})])
    )
    for name, summary in summaries.items():
        if mismatch := _other_labels(name, summary, plan):
            raise InputError(mismatch)
    told = {name: _classes_told(summary) for name, summary in summaries.items()}
    is_table = kind in TABULAR and not plan.labels
    classes = _table_classes(plan.label or "the first field", told, config) if is_table else _joined_classes(told)
    for name, labels in told.items():
        agreement.founders[name].labels.extend(_by_class(labels, classes, is_table))
    plan.classes.extend(_by_class([label for labels in told.values() for label in labels], classes, is_table))
    if groups := sum((Counter(each.subgroups) for each in summaries.values()), Counter[str]()):
        plan.subgroups.update({RARE_GROUP: 0, **groups})
    plan.sites.extend(sorted({*invited, *summaries}))
    counts = np.array([[label.train for label in own.labels] for _, own in sorted(agreement.founders.items())])
    if not (weighs_rows_alike(config) or are_even(counts.sum(1))):
        plan.mean_shares.extend((counts / counts.sum(1, keepdims=True)).mean(0))
    if config.task == "fair":  # Its loss weighs a row by the size of its client.
        plan.sizes.extend(partition_of(agreement).sizes.tolist())
    return agreement


def label_warnings(agreement: pb.Agreement) -> Iterator[str]:
    """A site that has a label of its own, and lacks one that all the others have, may just write it differently."""
    if agreement.kind not in TABULAR or agreement.plan.labels:
        return
    held = {site: {each.name for each in own.labels if _rows(each)} for site, own in sorted(agreement.founders.items())}
    holders = Counter(label for labels in held.values() for label in labels)
    for site, labels in held.items():
        own = [quoted(label) for label in sorted(labels) if holders[label] == 1]
        lacking = [quoted(label) for label in sorted(holders.keys() - labels) if holders[label] == len(held) - 1]
        if own and lacking:
            yield (
                f"in the column {quoted(agreement.plan.label)}, only {site} has {some(own)}, and only it lacks "
                f"{some(lacking)}. They count as different classes. If they are not, write them alike and start anew."
            )


def column_warnings(agreement: pb.Agreement, summaries: Mapping[str, pb.Summary]) -> list[str]:
    """Sites that seem to write a column in other units, or with a number for no value."""
    told = {site: {each.name: _summary(each).bins for each in own.columns} for site, own in summaries.items()}
    found: list[str] = []
    for feature in agreement.plan.features:
        column = {"name": feature.name, "kind": feature.kind, "spikes": feature.spikes}
        found += findings_in_summaries(column, {site: bins.get(feature.name, ()) for site, bins in told.items()})
    return first_few(found)


def plan_mismatch(name: str, summary: pb.Summary, agreement: pb.Agreement) -> str:
    """For a site that comes late, or comes back. Empty if there is none."""
    plan, told = agreement.plan, _classes_told(summary)
    if mismatch := _other_labels(name, summary, plan):
        return mismatch
    classes, labels = [label.name for label in plan.classes], [label.name for label in told]
    is_table = agreement.kind in TABULAR and not plan.labels
    for label, index in zip(labels, classes_of(labels, classes, is_table), strict=True):
        if index is None and not plan.labels:
            known = some(map(quoted, classes))
            return f"{name} has the label {quoted(label)}, and the study began with {known}. Write its labels as these."
    if name in agreement.founders and list(agreement.founders[name].labels) != _by_class(told, classes, is_table):
        return f"{name} has other rows than when the study began. Give it the same file as then."
    columns = {column.name: column for column in summary.columns}
    features = (each for each in plan.features if each.name in columns)
    return next(filter(None, (kind_mismatch(name, columns[x.name], "the other sites", x.kind) for x in features)), "")


def _several_labels(summary: pb.Summary) -> list[str]:
    return [label.name for label in summary.positives]


def _other_labels(name: str, summary: pb.Summary, plan: pb.Plan) -> str:
    if _several_labels(summary) == list(plan.labels):
        return ""
    own, usual = (some(map(quoted, each)) if each else "one label" for each in (_several_labels(summary), plan.labels))
    return f"{name} has {own}, and the study has {usual}. Give every site the same labels, in the same order."


def _classes_told(summary: pb.Summary) -> Sequence[pb.Label]:
    if not summary.positives:
        return summary.labels
    negatives, positives = counts_of(summary.negatives), counts_of(summary.positives)
    found = combinations_with(np.stack([negatives, positives, counts_of(summary.labels) - negatives - positives], -1))
    letters = {mark: letter for letter, mark in MARKS.items()}
    return as_labels(("".join(letters[mark] for mark in marks) for marks in found), np.stack(list(found.values()), 1))


def _fit_table(agreement: pb.Agreement, summaries: Sequence[pb.Summary], config: Config) -> None:
    plan, purposes = agreement.plan, purposes_in(agreement.survey, config)
    plan.label, plan.image = purposes.label, purposes.image
    if purposes.image:  # The shape that all the images together would be read in.
        sizes, side = {tuple(each.shape[1:]) for each in summaries}, ImageSpec.of(config).fallback_side
        plan.shape.extend(
            [max(each.shape[0] for each in summaries), *(sizes.pop() if len(sizes) == 1 else (side, side))]
        )
        return
    fitted = {}
    for name, *columns in zip(purposes.candidates, *(summary.columns for summary in summaries), strict=True):
        kind = next((column.kind for column in columns if column.kind), "number")
        forced = name in purposes.categorical | purposes.numeric
        if covers_statistics(config):
            tally = Tally.added([_tally(each.tally) for each in columns])
            fitted[name] = fit_tally(name, tally, purposes, config.scaling)
        else:
            fitted[name] = fit_summaries(name, kind, list(map(_summary, columns)), forced, config.scaling)
    dropped = _add_features(plan, fitted, "Keep some with --categorical or --numeric.")
    agreement.dropped.update(purposes.withheld | dropped)


def _fit_indices(agreement: pb.Agreement, summaries: Sequence[pb.Summary], config: Config) -> None:
    """At a site that does not name an index, its value counts as 0 in every row."""
    told = [{column.name: _summary(column) for column in summary.columns} for summary in summaries]
    sizes = [sum(label.train for label in summary.labels) for summary in summaries]
    zeros = [ColumnSummary(rows, 0, moments=(0.0, 0.0), bins=[Bin(rows, 0.0, 0.0)]) for rows in sizes]
    fitted = {}
    for name in sorted({name for own in told for name in own}, key=int):
        columns = [own.get(name, zero) for own, zero in zip(told, zeros, strict=True)]
        fitted[name] = fit_summaries(name, "number", columns, True, config.scaling)
    _add_features(agreement.plan, fitted, "Add rows, or lower --fewest-rows.")


def _add_features(plan: pb.Plan, fitted: Mapping[str, Encoding | str], fix: str) -> dict[str, str]:
    """Returns the reason for each column that is left out."""
    dropped = {name: reason for name, reason in fitted.items() if isinstance(reason, str)}
    plan.features.extend(pb.Feature(**each) for each in fitted.values() if not isinstance(each, str))
    if not plan.features:
        reasons = some(f"{shown(name)} ({reason})" for name, reason in dropped.items()) or "none is common"
        raise InputError(f"no column is left to learn from: {reasons}. {fix}")
    return dropped


def _summary(told: pb.Column) -> ColumnSummary:
    moments, bins = list(told.moments), [Bin(each.rows, each.mean, each.deviation) for each in told.bins]
    return ColumnSummary(
        told.present, told.missing, shown(told.unfit), moments, dict(told.categories), bins, told.timed
    )


def _tally(told: pb.Tally) -> Tally:
    return Tally(np.reshape(told.sums, SHAPE), dict(sorted(told.words.items())), told.deviation)


def _table_classes(column: str, summaries: Mapping[str, Sequence[pb.Label]], config: Config) -> Sequence[str]:
    told = [(site, label) for site, own in enumerate(summaries.values()) for label in own]
    rows = np.repeat(np.arange(len(told)), [_rows(label) for _, label in told])
    cells = pl.Series([label.name for _, label in told]).gather(rows)
    labels, classes = read_labels(cells, f"the label {quoted(column)}", "Name a column of classes with --label.")
    if classes == FINDING and has_unknown_class(ColumnSpec.of(config)):
        raise InputError(
            f"in the column {quoted(column)}, some sites write 0 for negative, and one has −1 but no 0. If −1 means "
            "unknown there, leave those cells blank; if it means negative, write 0."
        )
    if config.task == "auc" or config.positive:
        sites = np.array([site for site, _ in told])[rows]
        try:
            check_files_agree(labels, sites, list(summaries), classes, named_classes(classes, config.positive))
        except InputError as error:
            raise InputError(f"in the column {quoted(column)}, {error}") from None
    if config.strict:
        check_answers(column, classes, named_classes(classes, config.positive))
    return classes


def _joined_classes(told: Mapping[str, Sequence[pb.Label]]) -> Sequence[str]:
    lists = [[label.name for label in own] for own in told.values()]
    names = {name for each in lists for name in each}
    if len(longest := max(lists, key=len)) == len(names):
        return longest
    return sorted(names, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names) else sorted(names)


def _by_class(labels: Sequence[pb.Label], classes: Sequence[str], is_table: bool) -> list[pb.Label]:
    counts = np.zeros((len(classes), len(PARTS)), np.int64)
    for label, index in zip(labels, classes_of([label.name for label in labels], classes, is_table), strict=True):
        if index is not None:
            counts[index] += [getattr(label, part) for part in PARTS]
    return as_labels(classes, counts.T)


def _rows(label: pb.Label) -> int:
    return label.train + label.validation + label.test
