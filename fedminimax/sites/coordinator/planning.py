"""From the sites' summaries to the plan: classes, encoding and client order, as the simulation of a folder has them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl

from fedminimax.config import Config
from fedminimax.config.aggregation import weighs_rows_alike
from fedminimax.config.privacy import covers_statistics
from fedminimax.data.partition import are_even
from fedminimax.data.tabular.checks.all_checks import findings_in_summaries, first_few
from fedminimax.data.tabular.description import named_classes
from fedminimax.data.tabular.histogram import Bin
from fedminimax.data.tabular.labels import check_answers, check_files_agree, read_labels
from fedminimax.data.tabular.noisy import fit_tally
from fedminimax.data.tabular.summaries import Summary, fit_summaries
from fedminimax.data.tabular.tallies import SHAPE, Tally
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS, PARTS
from fedminimax.sites.common import classes_of
from fedminimax.sites.coordinator.matching import kind_mismatch, purposes_in
from fedminimax.utils.text import quoted, shown, some


def with_plan(
    draft: pb.Agreement, invited: Sequence[str], summaries: Mapping[str, pb.Summary], config: Config
) -> pb.Agreement:
    if (rows := sum(_rows(label) for summary in summaries.values() for label in summary.labels)) > MOST_ROWS:
        raise InputError(f"the sites have {rows:,} rows, and the limit is {MOST_ROWS:,}. Have them keep fewer.")
    agreement, is_table = pb.Agreement(), draft.kind == "table"
    agreement.CopyFrom(draft)
    plan = agreement.plan
    if is_table:
        _fit_columns(agreement, list(summaries.values()), config)
    classes = _table_classes(plan.label, summaries, config) if is_table else _joined_classes(summaries)
    for name, summary in summaries.items():
        agreement.founders[name].labels.extend(_by_class(summary.labels, classes, is_table))
    plan.classes.extend(_by_class([label for each in summaries.values() for label in each.labels], classes, is_table))
    plan.sites.extend(sorted({*invited, *summaries}))
    counts = np.array([[label.train for label in own.labels] for _, own in sorted(agreement.founders.items())])
    if not (weighs_rows_alike(config) or are_even(counts.sum(1))):
        plan.mean_shares.extend((counts / counts.sum(1, keepdims=True)).mean(0))
    return agreement


def label_warnings(agreement: pb.Agreement) -> Iterator[str]:
    """A site that has a label of its own, and lacks one that all the others have, may just write it differently."""
    if agreement.kind != "table":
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
        found += findings_in_summaries(column, {site: bins[feature.name] for site, bins in told.items()})
    return first_few(found)


def plan_mismatch(name: str, summary: pb.Summary, agreement: pb.Agreement) -> str:
    """For a site that comes late, or comes back. Empty if there is none."""
    plan, is_table = agreement.plan, agreement.kind == "table"
    classes, labels = [label.name for label in plan.classes], [label.name for label in summary.labels]
    for label, index in zip(labels, classes_of(labels, classes, is_table), strict=True):
        if index is None:
            known = some(map(quoted, classes))
            return f"{name} has the label {quoted(label)}, and the study began with {known}. Write its labels as these."
    if name in agreement.founders and list(agreement.founders[name].labels) != _by_class(
        summary.labels, classes, is_table
    ):
        return f"{name} has other rows than when the study began. Give it the same file as then."
    columns = {column.name: column for column in summary.columns}
    mismatches = (kind_mismatch(name, columns[each.name], "the other sites", each.kind) for each in plan.features)
    return next(filter(None, mismatches), "")


def _fit_columns(agreement: pb.Agreement, summaries: Sequence[pb.Summary], config: Config) -> None:
    purposes = purposes_in(agreement.survey, config)
    agreement.plan.label = purposes.label
    dropped = {}
    for name, *columns in zip(purposes.candidates, *(summary.columns for summary in summaries), strict=True):
        kind = next((column.kind for column in columns if column.kind), "number")
        forced = name in purposes.categorical | purposes.numeric
        if covers_statistics(config):
            fitted = fit_tally(name, Tally.added([_tally(each.tally) for each in columns]), purposes, config.scaling)
        else:
            fitted = fit_summaries(name, kind, list(map(_summary, columns)), forced, config.scaling)
        if isinstance(fitted, str):
            dropped[name] = fitted
        else:
            agreement.plan.features.add(**fitted)
    if not agreement.plan.features:
        reasons = some(f"{shown(name)} ({reason})" for name, reason in dropped.items())
        raise InputError(f"no column is left to learn from: {reasons}. Keep some with --categorical or --numeric.")
    agreement.dropped.update(purposes.withheld | dropped)


def _summary(told: pb.Column) -> Summary:
    moments, bins = list(told.moments), [Bin(each.rows, each.mean, each.deviation) for each in told.bins]
    return Summary(told.present, told.missing, shown(told.unfit), moments, dict(told.categories), bins, told.timed)


def _tally(told: pb.Tally) -> Tally:
    return Tally(np.reshape(told.sums, SHAPE), dict(sorted(told.words.items())), told.deviation)


def _table_classes(column: str, summaries: Mapping[str, pb.Summary], config: Config) -> Sequence[str]:
    told = [(site, label) for site, summary in enumerate(summaries.values()) for label in summary.labels]
    rows = np.repeat(np.arange(len(told)), [_rows(label) for _, label in told])
    cells = pl.Series([label.name for _, label in told]).gather(rows)
    labels, classes = read_labels(cells, f"the label {quoted(column)}", "Name a column of classes with --label.")
    if config.task == "auc" or config.positive:
        sites = np.array([site for site, _ in told])[rows]
        try:
            check_files_agree(labels, sites, list(summaries), classes, named_classes(classes, config.positive))
        except InputError as error:
            raise InputError(f"in the column {quoted(column)}, {error}") from None
    if config.strict:
        check_answers(column, classes, named_classes(classes, config.positive))
    return classes


def _joined_classes(summaries: Mapping[str, pb.Summary]) -> Sequence[str]:
    lists = [[label.name for label in summary.labels] for summary in summaries.values()]
    names = {name for each in lists for name in each}
    if len(longest := max(lists, key=len)) == len(names):
        return longest
    return sorted(names, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names) else sorted(names)


def _by_class(labels: Sequence[pb.Label], classes: Sequence[str], is_table: bool) -> list[pb.Label]:
    counts = np.zeros((len(classes), len(PARTS)), np.int64)
    for label, index in zip(labels, classes_of([label.name for label in labels], classes, is_table), strict=True):
        if index is not None:
            counts[index] += [getattr(label, part) for part in PARTS]
    return [
        pb.Label(name=name, train=train, validation=validation, test=test)
        for name, (train, validation, test) in zip(classes, counts.tolist(), strict=True)
    ]


def _rows(label: pb.Label) -> int:
    return label.train + label.validation + label.test
