"""The classes that the labels of several sites add up to."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import polars as pl

from fedminimax.data.dataset import Indices
from fedminimax.data.labels import UNKNOWN
from fedminimax.data.noisy_labels import apportioned
from fedminimax.data.schema import Summary, combinations_with
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular.labels import (
    FINDING,
    check_answers,
    check_files_agree,
    has_unknown_class,
    named_classes,
    read_labels,
)
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, some

# The letters that name a class of several labels.
MARKS = {"0": 0, "1": 1, "?": UNKNOWN}


def other_labels(name: str, summary: Summary, labels: Sequence[str]) -> str:
    """Say how the site's labels are not these several ones, or not a single one where there are none."""
    if several_labels(summary) == tuple(labels):
        return ""
    own, usual = (some(map(quoted, each)) if each else "one label" for each in (several_labels(summary), labels))
    return f"{name} has {own}, and the study has {usual}. Give every site the same labels, in the same order."


def several_labels(summary: Summary) -> tuple[str, ...]:
    return tuple(summary.labels) if summary.is_multilabel else ()


def by_class(summary: Summary) -> Summary:
    """Return the summary with combinations of several labels as its classes."""
    if not summary.is_multilabel:
        return summary
    found, letters = combinations_with(summary.counts), {mark: letter for letter, mark in MARKS.items()}
    return Summary(["".join(letters[mark] for mark in marks) for marks in found], np.stack(list(found.values()), 1))


def without_rare_labels(noisy: Summary, exact: Summary, spec: DataSpec) -> Summary:
    """No noise hides a label's name, so one that only a few rows have stays at its site. Another site may name it."""
    if noisy.is_multilabel:  # Their names are those of columns.
        return noisy
    rows, fewest_rows = exact.counts.sum(0), spec.summary.fewest_rows
    is_named = (rows == 0) | (rows >= fewest_rows)
    is_named[named_classes(noisy.labels, spec.columns.positive)] = True
    if is_named.all():
        return noisy
    if not rows[is_named].any():
        raise InputError(
            f"no label has {fewest_rows} rows at this site, and a rarer one's name could give a row away. "
            "Add rows, or lower --fewest-rows."
        )
    counts = np.stack([apportioned(size, noisy.counts[0, is_named].astype(float)) for size in noisy.sizes])
    return replace(noisy, labels=list(compress(noisy.labels, is_named)), counts=counts)


def written_classes(column: str, summaries: Mapping[str, Summary], spec: DataSpec) -> Sequence[str]:
    """Return the classes of labels that people have written, in which Yes and yes are one."""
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


def joined_classes(summaries: Mapping[str, Summary]) -> Sequence[str]:
    names = {name for own in summaries.values() for name in own.labels}
    if len(longest := max((own.labels for own in summaries.values()), key=len)) == len(names):
        return longest
    return sorted(names, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names) else sorted(names)


def spelling_warnings(column: str, classes: Sequence[str], counts: Mapping[str, Indices]) -> Iterator[str]:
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
