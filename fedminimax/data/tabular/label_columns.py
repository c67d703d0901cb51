"""The label of a table: one column of classes, or several columns that each say yes, no or unknown."""

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np
import polars as pl

from fedminimax.data.dataset import Dataset, Indices
from fedminimax.data.labels import MARKS, UNKNOWN, Labelled, combined
from fedminimax.data.specs import ColumnSpec
from fedminimax.data.tabular import description
from fedminimax.data.tabular.description import named_classes
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.labels import UNLABELLED, label_keys, read_labels, read_spellings
from fedminimax.data.tabular.purposes import Purposes
from fedminimax.data.tabular.words import categories
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, shown, some

SEPARATOR = re.compile(r"[|;]")
FINDING = ("-1", "0", "1")


def labels_of(rows: Rows, purposes: Purposes, spec: ColumnSpec) -> Labelled:
    if purposes.multilabel:
        return _several(rows, purposes.multilabel, spec.positive)
    what = f"the label {quoted(purposes.label)}{'' if spec.label else ', the last column,'}"
    fix = "Name a column of classes with --label, or add one."
    labels, classes = read_labels(rows.known(purposes.label), what, fix, rows.reading.missing)
    check_lists(purposes.label, classes, spec.positive)
    if classes == FINDING and has_unknown_class(spec):
        return Labelled(np.maximum(labels - 1, UNLABELLED), classes[1:])
    return Labelled(labels, classes)


def spellings_of(rows: Rows, purposes: Purposes, spec: ColumnSpec) -> tuple[Labelled, Indices]:
    """For one source among several. Also each row's stratum, in which spellings of one class count alike."""
    if purposes.multilabel:
        labelled = _several(rows, purposes.multilabel, spec.positive)
        return labelled, labelled.labels
    codes, names, strata = read_spellings(rows.known(purposes.label), rows.reading.missing)
    keys = label_keys(pl.Series(names, dtype=pl.String)).to_numpy()
    if has_unknown_class(spec) and {"-1", "0"} <= set(keys) <= set(FINDING):
        is_known = keys != "-1"
        codes = np.append(np.where(is_known, is_known.cumsum() - 1, UNLABELLED), UNLABELLED)[codes]
        names, strata = tuple(compress(names, is_known)), np.where(codes == UNLABELLED, UNLABELLED, strata)
    return Labelled(codes, names), strata


def has_unknown_class(spec: ColumnSpec) -> bool:
    """Whether −1 beside 0 and 1 means unknown, as it does in tables of scans."""
    return bool(spec.image_column and spec.has_sides and 0 not in named_classes(FINDING, spec.positive))


def marks_in(cells: pl.Series, positive: Sequence[str | int], missing: Sequence[str]) -> tuple[Indices, np.ndarray]:
    """Each cell as 1, 0 or UNKNOWN, and which cells are none of these. With `positive`, other values are 0."""
    keys = label_keys(cells, missing)
    values = keys.drop_nulls().unique().sort().to_list()
    marks = {value: MARKS[value] for value in values if value in MARKS}
    if positive and values:
        check_lists(cells.name, values, positive)
        # Sites differ in their words, and --positive 1 must not make a negative of another's "yes".
        meant = {MARKS[key] for key in label_keys(pl.Series(list(map(str, positive)))) if key in MARKS}
        marks = {value: 1 if marks.get(value) in meant else min(0, marks.get(value, 0)) for value in values}
        marks |= {values[index]: 1 for index in named_classes(values, positive)}
    column = keys.replace_strict(marks, default=UNKNOWN, return_dtype=pl.Int64).fill_null(UNKNOWN)
    return column.to_numpy(), (keys.is_not_null() & ~keys.is_in(list(marks))).to_numpy()


def check_lists(column: str, values: Sequence[str], positive: Sequence[str | int]) -> None:
    """Refuse to take `Edema|Effusion` for a negative of Effusion."""
    for value in filter(SEPARATOR.search, values if positive else ()):
        parts = categories(pl.Series(SEPARATOR.split(value))).drop_nulls().to_list()
        if parts and named_classes(parts, positive) and not named_classes([value], positive):
            raise InputError(
                f"{quoted(column)} lists several labels in a cell, and {quoted(value)} would count as negative. Give "
                "each label a column of 1 and 0, and name those with --label."
            )


def describe_labels(column: str, dataset: Dataset, positive: Sequence[str | int]) -> dict[str, str]:
    if not dataset.multilabel:
        return description.describe_labels(column, dataset, positive)
    counts = []
    for name, (negatives, positives) in zip(dataset.multilabel, dataset.label_counts(), strict=True):
        unknown = f" with {count:,} unknown" if (count := len(dataset.train) - negatives - positives) else ""
        counts.append(f"{shown(name)} {positives:,} of {negatives + positives:,}{unknown}")
    return {"labels": f"positive training rows: {some(counts, 40)}"}


def _several(rows: Rows, names: Sequence[str], positive: Sequence[str | int]) -> Labelled:
    columns = []
    for name in names:
        marks, stray = marks_in(rows.known(name).alias(name), positive, rows.reading.missing)
        if stray.any():
            raise InputError(
                f"{rows.cell(int(stray.argmax()), name)} is not 1, 0, −1 or blank, as each of several labels must be. "
                "Correct it, or name the positive values with --positive."
            )
        columns.append(marks)
    table = np.stack(columns, axis=1)
    labelled = (table != UNKNOWN).any(axis=1)
    known, labels = combined(names, table[labelled]), np.full(len(table), UNLABELLED)
    labels[labelled] = known.labels
    return known._replace(labels=labels)
