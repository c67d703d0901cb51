"""The label of a table: one column of classes, or several columns that each say yes, no or unknown."""

import functools
import itertools
import re
from collections.abc import Sequence
from itertools import compress

import numpy as np
import polars as pl

from fedminimax.data.dataset import UNLABELLED as UNLABELLED
from fedminimax.data.dataset import Indices
from fedminimax.data.labels import ALL_ROWS, MARKS, UNKNOWN, Labelled, as_numbers, combined, expanded, split_synonyms
from fedminimax.data.specs import ColumnSpec
from fedminimax.data.summaries.histogram import are_wild
from fedminimax.data.tabular.features import Column, unfit
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.limits import MOST_CLASSES
from fedminimax.data.tabular.parsing import Floats, sentinels
from fedminimax.data.tabular.purposes import Purposes
from fedminimax.data.tabular.words import by_value, categories, commonest_spellings, tidied
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted, shown, some

MOST_FRACTIONS = 20
MOST_STRATA = 100
OTHER_ROWS = "(other)"
SEPARATOR = re.compile(r"[|;]")
FINDING = ("-1", "0", "1")


def label_keys(cells: pl.Series, missing: Sequence[str] = ()) -> pl.Series:
    """Equal for cells of one class, and null for those that have none."""
    # --missing -1 is meant for the features, and must not remove a class.
    keys = categories(cells, [word for word in missing if not sentinels([word])])
    return by_value(keys, _numbers_alike)


def _numbers_alike(words: pl.Series) -> pl.Series:
    # 1,000 could be either of two numbers, and 01.10 is a code, so such labels stay as they are written.
    numbers = (
        words.str.replace("−", "-").str.replace(r"^([-+]?\d+),(\d\d?)$", "${1}.${2}").cast(pl.Float64, strict=False)
    )
    is_number = (numbers.abs() < 1e15).fill_null(False) & ~words.str.contains(r"^0\d")
    if not is_number.all():
        return words
    return (numbers + 0.0).cast(pl.String).str.replace(r"\.0$", "").replace("-0", "0")


def read_labels(cells: pl.Series, what: str, fix: str, missing: Sequence[str] = ()) -> tuple[Indices, tuple[str, ...]]:
    """Each row's class or UNLABELLED, and the classes' names. `what` and `fix` word the refusal of other values."""
    keys = label_keys(cells, missing)
    values = keys.drop_nulls().unique().sort()
    numbers = values.cast(pl.Float64, strict=False)
    _check_classes(values, numbers, keys.count(), what, fix)
    if not numbers.null_count():
        values = values.gather(np.argsort(numbers.to_numpy(), kind="stable"))
        names = values.to_list()
    else:
        if _is_alphabet(cells, values):
            keys = by_value(cells, tidied).set(keys.is_null(), None)
            values = keys.drop_nulls().unique().sort()
        spellings = commonest_spellings(cells, keys)
        names = [spellings[value] for value in values]
    codes = keys.replace_strict(values, np.arange(len(values)), default=UNLABELLED, return_dtype=pl.Int64)
    return codes.to_numpy(writable=True), tuple(names)


def read_spellings(cells: pl.Series, missing: Sequence[str] = ()) -> tuple[Indices, tuple[str, ...], Indices]:
    """Each row's spelling, the spellings, and each row's stratum. One source of several cannot know the classes."""
    keys = label_keys(cells, missing)
    spellings = by_value(cells, tidied).set(keys.is_null(), None)
    codes, strata = (
        each.rank("dense").cast(pl.Int64).fill_null(0).to_numpy() + UNLABELLED for each in (spellings, keys)
    )
    return codes, tuple(spellings.drop_nulls().unique().sort()), strata


def classes_of(labels: Sequence[str], classes: Sequence[str], is_table: bool) -> list[int | None]:
    """The class of each of a source's labels, or None. In tables, spellings such as Yes and yes are one class."""
    exact = {name: index for index, name in enumerate(classes)}
    if not is_table:
        return [exact.get(label) for label in labels]
    keys = label_keys(pl.Series([*classes, *labels], dtype=pl.String)).to_list()
    alike = {key: index for index, key in enumerate(keys[: len(classes)])}
    return [exact.get(label, alike.get(key)) for label, key in zip(labels, keys[len(classes) :], strict=True)]


def named_classes(classes: Sequence[str], positive: Sequence[str | int]) -> list[int]:
    typed = expanded(positive, classes)
    wanted = set(_keys_of(tuple(typed))) | {",".join(typed).lower().replace(" ", "")}
    keys = _keys_of(tuple(classes))
    return [index for index, key in enumerate(keys) if key in wanted or key.replace(" ", "") in wanted]


@functools.lru_cache(maxsize=16)  # Each part of a run that needs the positive classes asks again.
def _keys_of(labels: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(label_keys(pl.Series(labels, dtype=pl.String)))


def _is_alphabet(cells: pl.Series, values: pl.Series) -> bool:
    """Whether the classes are letters, of which a and A are two, unlike y and Y."""
    letters = (values.str.len_chars() == 1).all()
    return letters and tidied(cells.drop_nulls().unique()).n_unique() > len(values) + 5


def _check_classes(values: pl.Series, numbers: pl.Series, rows: int, what: str, fix: str) -> None:
    different = len(values)
    if different < 2:
        raise InputError(f"{what} {f'is always {quoted(values[0])}' if different else 'is empty'}. {fix}")
    continuous = different > MOST_FRACTIONS and (numbers != numbers.floor()).any()
    if continuous or different > MOST_CLASSES or different > max(4, 0.6 * rows):
        raise InputError(
            f"{what} has {different:,} different values in {rows:,} rows ({some(map(shown, values), 3)}), "
            f"so it does not hold classes. {fix}"
        )


def check_files_agree(
    labels: Indices, files: Indices, names: Sequence[str], classes: Sequence[str], positive: Sequence[int]
) -> None:
    """Refuse files that write their labels in ways of their own, unless `positive` names a label of each."""
    held = [set(np.unique(labels[files == file]).tolist()) - {UNLABELLED} for file in range(len(names))]
    # One file for each class, or for a few of many, is a split by label and no mistake.
    pairs = sorted({tuple(sorted(own)): name for name, own in zip(names, held, strict=True) if len(own) == 2}.items())
    for (first, name), (second, other) in itertools.combinations(pairs if len(classes) <= 6 else (), 2):
        if not set(first) & set(second) and not (set(first) & set(positive) and set(second) & set(positive)):
            one, two = (" and ".join(quoted(classes[label]) for label in pair) for pair in (first, second))
            raise InputError(
                f"{name} has the labels {one}, but {other} has {two}. Write them alike, or name the positive label of "
                "each with --positive, joined by a comma."
            )


def check_answers(column: str, classes: Sequence[str], positive: Sequence[int]) -> None:
    if fault := split_synonyms(classes, positive):
        raise InputError(f"in the column {quoted(column)}, {fault} If they do differ, give --strict false.")


def label_warnings(labels: Indices, training: np.ndarray, classes: Sequence[str]) -> list[str]:
    counts = np.bincount(labels[training], minlength=len(classes))
    rare = [quoted(name) for name, count in zip(classes, counts, strict=True) if count < 2]
    return [f"at most one training row has the label {some(rare)}. Check its spelling."] if rare else []


def wild_target_warnings(rows: Rows, column: str, targets: Floats) -> list[str]:
    """Name the first of the labels that lie far from all others. Unlike a wild input, nothing limits its effect."""
    known = targets[~np.isnan(targets)]
    different = np.unique(known)
    wild = np.flatnonzero(np.isin(targets, different[are_wild(different, len(known))]))
    if not len(wild):
        return []
    others = f" So do {len(wild) - 1:,} more." if len(wild) > 1 else ""
    return [
        f"{rows.cell(int(wild[0]), column)} lies far from the other labels, and may wreck the training.{others} "
        "Correct what is wrong, or leave such cells blank."
    ]


def strata_to_generate(rows: Rows, purposes: Purposes, fewest_rows: int) -> Labelled:
    """Return the sets by which a generator's rows are split and dealt: the label's classes, if it has a few.

    Rare and missing labels make one set, so that no row is left out. No rare value and no identifier is named.
    """
    cells = rows.known(purposes.label)
    keys = label_keys(cells, rows.reading.missing)
    counts = keys.drop_nulls().alias("key").value_counts().sort("key")
    common = counts.filter(pl.col("count") >= fewest_rows)["key"]
    if not 2 <= len(common) <= len(counts) <= MOST_STRATA:
        return all_alike(len(rows))
    if unfit(Column(purposes.label, "category", keys), keys, dict(counts.iter_rows())):
        return all_alike(len(rows))
    codes = keys.replace_strict(common, range(len(common)), default=len(common), return_dtype=pl.Int64)
    spellings = commonest_spellings(cells, keys)
    names = (*(spellings[key] for key in common), *[OTHER_ROWS] * (len(common) in codes))
    return Labelled(codes.to_numpy(writable=True), names)


def all_alike(rows: int) -> Labelled:
    return Labelled(np.zeros(rows, np.int64), (ALL_ROWS,))


def labels_of(rows: Rows, purposes: Purposes, spec: ColumnSpec) -> Labelled:
    if spec.needs.label == "number":
        return _numbers(rows, purposes)
    if purposes.multilabel:
        return _several(rows, purposes.multilabel, spec.positive)
    what = f"the label {quoted(purposes.label)}{'' if spec.label else ', the last column,'}"
    fix = "Name a column of classes with --label, or add one. To predict a number, give --task regress."
    labels, classes = read_labels(rows.known(purposes.label), what, fix, rows.reading.missing)
    check_lists(purposes.label, classes, spec.positive)
    if classes == FINDING and has_unknown_class(spec):
        return Labelled(np.maximum(labels - 1, UNLABELLED), classes[1:])
    return Labelled(labels, classes)


def _numbers(rows: Rows, purposes: Purposes) -> Labelled:
    if purposes.multilabel:
        raise InputError("a table's label that is a number must be one column. Name one with --label.")
    parsed = rows.parse(purposes.label, "number")
    values, stray = parsed.values, parsed.stray
    if stray.any():
        raise InputError(f"{rows.cell(int(stray.argmax()), purposes.label)} is no number. See --label or --task.")
    if np.isnan(values).all():
        raise InputError(f"the label {quoted(purposes.label)} is empty. Name another with --label.")
    return as_numbers(values)


def spellings_of(rows: Rows, purposes: Purposes, spec: ColumnSpec) -> tuple[Labelled, Indices]:
    """For one source among several. Also each row's stratum, in which spellings of one class count alike."""
    if purposes.multilabel or spec.needs.label == "number":
        labelled = labels_of(rows, purposes, spec)
        return labelled, labelled.strata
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
