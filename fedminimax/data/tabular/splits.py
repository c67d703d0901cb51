"""Each row's client, group and split, and what leaks between splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedminimax.data import splitting
from fedminimax.data.dataset import Indices
from fedminimax.data.labels import Labelled
from fedminimax.data.specs import SplitSpec
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION, Names, roles
from fedminimax.data.tabular.description import named_classes
from fedminimax.data.tabular.features import Column
from fedminimax.data.tabular.joined import Rows, check_columns
from fedminimax.data.tabular.labels import UNLABELLED
from fedminimax.data.tabular.words import categories, commonest_spellings
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed, counted, quoted, shown

UNUSED = splitting.UNUSED
NO_CLIENT = "(missing)"
MOST_SUBGROUPS = 1000
SPELLINGS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), TRAIN),
    **dict.fromkeys(("validation", "valid", "validate", "val", "dev", "development", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing", "tst", "te", "holdout", "hold-out"), TEST),
}


@dataclass(frozen=True)
class Split:
    # Each row's role, or UNUSED.
    roles: Indices
    own_test: bool
    warnings: list[str]


def clients_in(cells: pl.Series) -> Names:
    keys = categories(cells)
    spellings = commonest_spellings(cells, keys)
    names = np.array([*(shown(name, 100) for name in spellings.values()), NO_CLIENT])
    places = keys.replace_strict(list(spellings), range(len(spellings)), default=-1, return_dtype=pl.Int64)
    return names[places.to_numpy()]


def groups_in(cells: pl.Series) -> Indices:
    """A number for each group: that of its first row. A row without a group is one of its own."""
    row, group = pl.col("row"), pl.col("group")
    frame = pl.DataFrame({"group": categories(cells), "row": np.arange(len(cells))})
    return frame.select(pl.when(group.is_null()).then(row).otherwise(row.min().over(group))).to_series().to_numpy()


def subgroups_in(rows: Rows, column: str, used: np.ndarray) -> tuple[list[str], Tensor]:
    """The column's values in the used rows, and each such row's place among them."""
    for table in rows.tables:
        check_columns(table, [column], "--fair-groups names")
    values = clients_in(rows.text(column))
    assert values is not None
    names, places = np.unique(values[used], return_inverse=True)
    if len(names) > MOST_SUBGROUPS:
        raise InputError(
            f"--fair-groups {as_typed(column)} makes {len(names):,} groups, and the most is {MOST_SUBGROUPS:,}. "
            "Add a column that puts its values into bands."
        )
    return names.tolist(), torch.from_numpy(places)


def roles_in(rows: Rows, column: str, wanted: np.ndarray) -> Indices:
    given = categories(rows.text(column)).replace_strict(SPELLINGS, default=UNUSED).to_numpy().astype(np.int64)
    if (unknown := wanted & (given == UNUSED)).any():
        raise InputError(
            f"{rows.cell(int(unknown.argmax()), column)} names no split. "
            "--split-column needs train, validation or test in every labelled row."
        )
    return given


def split_rows(spec: SplitSpec, labels: Indices, owners: Names, groups: Names, given: Indices | None) -> Split:
    """`given` is the user's own split."""
    result, warnings = np.where(labels == UNLABELLED, UNUSED, TRAIN if given is None else given), []
    if given is not None and TEST not in result and not spec.folds:
        if VALIDATION in result:
            warnings.append("--split-column names no test rows, so its validation rows are the test set.")
            result[result == VALIDATION] = TEST
        else:
            raise InputError("your split has no labelled test rows. Add some, or let a fifth be held out.")
    if TRAIN not in result:
        raise InputError("your split has no labelled training rows. Check --split-column.")
    own_test = given is not None and not spec.folds
    if spec.folds:
        result[result == TEST] = UNUSED
    # A client that is left out must not choose the model or its threshold, so its validation rows test too.
    rows = np.flatnonzero(result != UNUSED if own_test or spec.folds == "clients" else result == TRAIN)
    validating = result == VALIDATION
    owners, groups = (None if names is None else names[rows] for names in (owners, groups))
    result[rows] = roles(spec, labels[rows], owners, groups, result[rows] if own_test else None)
    result[validating & (result == TRAIN)] = VALIDATION
    if TRAIN not in result:
        raise InputError("the split leaves no row to train on. Add rows, or choose a --group-column with more values.")
    if count := int((result[rows] == UNUSED).sum()):
        warnings.append(
            f"a fold leaves out the rows at other clients of the groups that it tests: {count:,} in this one."
        )
    return Split(result, own_test, warnings)


def thinned(split: Split, labelled: Labelled, imratio: float, positive: Sequence[str | int]) -> Split:
    """One source among several reaches --imratio by itself, before it tells its counts."""
    if not imratio:
        return split
    if labelled.multilabel:
        raise InputError("--imratio thins one label's positives, and there are several labels. Leave it out.")
    training, assigned = np.flatnonzero(split.roles == TRAIN), split.roles.copy()
    labels = labelled.labels[training]
    kept = splitting.kept_at_ratio(imratio, labels, None, np.isin(labels, named_classes(labelled.classes, positive)))
    assigned[training[~kept]] = UNUSED
    return replace(split, roles=assigned)


def leaks(assigned: Indices, owners: Names, groups: Names, identifiers: list[Column], group_column: str) -> list[str]:
    warnings = []
    if groups is not None:
        # A split by time puts one patient's earlier and later visits apart on purpose, so this is no error.
        if count := spanning(groups, assigned):
            warnings.append(
                f"your split parts the rows of {counted(count, 'group')} of {quoted(group_column)}. "
                "It is kept as given, so the test figures may flatter the model on new groups."
            )
        if owners is not None and (count := spanning(groups, owners)):
            warnings.append(
                f"{quoted(group_column)} has {counted(count, 'group')} with rows at several clients. "
                "Such rows stay at their clients, and in one split."
            )
    for column in identifiers:
        if count := spanning(column.values, assigned):
            warnings.append(
                f"{quoted(column.name)} looks like an identifier, and has {counted(count, 'value')} in more than one "
                f"split. If rows that share one belong together, give --group-column {as_typed(column.name)}."
            )
    return warnings


def spanning(keys: np.ndarray | pl.Series, parts: np.ndarray) -> int:
    """How many keys are found in several parts."""
    key = keys if isinstance(keys, pl.Series) else pl.Series(keys, nan_to_null=True)
    pairs = pl.DataFrame({"key": key, "part": parts}).drop_nulls().unique()
    return pairs["key"].filter(pairs["key"].is_duplicated()).n_unique()
