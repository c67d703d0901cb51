"""Each row's client, group and split, and what leaks between splits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.config.spellings import name_key
from fedminimax.data.dataset import CELL, TEST_SHARE, Indices
from fedminimax.data.labels import Labelled, as_numbers
from fedminimax.data.source import Flags
from fedminimax.data.specs import SplitSpec
from fedminimax.data.splitting import TEST, TRAIN, UNUSED, VALIDATION, Names, kept_at_ratio, roles
from fedminimax.data.tabular.features import FEW_VALUES, Column
from fedminimax.data.tabular.joined import Rows, check_columns
from fedminimax.data.tabular.labels import UNLABELLED, named_classes
from fedminimax.data.tabular.listed_images import PERSON_IN_PATH
from fedminimax.data.tabular.words import categories, commonest_spellings
from fedminimax.errors import InputError
from fedminimax.utils.text import as_typed, counted, quoted, shown, some

NO_CLIENT = "(missing)"
MOST_SUBGROUPS = 1000
SPELLINGS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), TRAIN),
    **dict.fromkeys(("validation", "valid", "validate", "val", "dev", "development", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing", "tst", "te", "holdout", "hold-out"), TEST),
}
# Not customers or accounts, whose later rows a model is often meant to score.
PATIENT = re.compile(r"(patient|subject|participant)-?(id|code|no|nbr|number)?|mrn")


@dataclass(frozen=True)
class Split:
    # Each row's role, or UNUSED.
    roles: Indices
    own_test: bool
    warnings: list[str]
    # As in `Dataset`.
    may_flatter: bool = False

    @property
    def used(self) -> Flags:
        return self.roles != UNUSED

    @property
    def training(self) -> Flags:
        return self.roles == TRAIN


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


def subgroups_in(
    rows: Rows, columns: Sequence[str], used: np.ndarray, spelt: Callable[[pl.Series], pl.Series]
) -> tuple[list[str], Tensor]:
    """Return the columns' combinations of values in the used rows, and each such row's place among them.

    Of several columns, a name lists each column with its value, as in `sex=F`. A value is written as most rows
    have it, once it has been `spelt`.
    """
    for table in rows.tables:
        check_columns(table, columns, "the groups are named by")
    values = []
    for column in columns:
        own = clients_in(spelt(rows.text(column)))
        assert own is not None
        prefix = f"{shown(column, 100)}=" if len(columns) > 1 else ""
        values.append(prefix + pl.Series(own[used]))
    combined = pl.select(pl.concat_str(values, separator=CELL)).to_series().to_numpy().astype(str)
    names, places = np.unique(combined, return_inverse=True)
    if len(names) > MOST_SUBGROUPS:
        raise InputError(
            f"grouping by {some(map(quoted, columns))} makes {len(names):,} groups, and the most is "
            f"{MOST_SUBGROUPS:,}. Add a column that puts the values into bands, and name that one."
        )
    return names.tolist(), torch.from_numpy(places)


def by_label(names: Sequence[str], places: Tensor, labelled: Labelled, used: np.ndarray) -> tuple[list[str], Tensor]:
    """A subgroup for each pair of a subgroup and a label, named by both."""
    if labelled.multilabel:
        raise InputError("protected groups need one label for each row, and there are several. Name one.")
    classes = labelled.classes
    pairs, cells = np.unique(places.numpy() * len(classes) + labelled.labels[used], return_inverse=True)
    named = [f"{names[pair // len(classes)]}{CELL}{classes[pair % len(classes)]}" for pair in pairs.tolist()]
    return named, torch.from_numpy(cells)


def roles_by_time(times: np.ndarray, wanted: np.ndarray, validation_share: float) -> Indices:
    """The latest rows test, and those before them validate. Rows of one time stay together."""
    shares = [(1 - TEST_SHARE) * (1 - validation_share), 1 - TEST_SHARE]
    to_validate, to_test = np.quantile(times[wanted], shares, method="lower")
    if to_test == times[wanted].max():
        if not len(earlier := times[wanted & (times < to_test)]):
            raise InputError("every row has the same time, so none is later. Check --time-column.")
        to_validate, to_test = min(to_validate, earlier.max()), earlier.max()
    return np.select([times > to_test, times > to_validate], [TEST, VALIDATION], TRAIN)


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


def strata_within_sites(targets: NDArray[np.float64], sites: Indices, groups: Names) -> Indices:
    """Return the key by which labels that are numbers are split, such that each site can find it by itself.

    It is the row's decile among its own site's rows. A group spans several deciles, so groups are split without any.
    """
    strata = np.full(len(targets), UNLABELLED)
    for site in np.unique(sites[~np.isnan(targets)]):
        strata[sites == site] = as_numbers(targets[sites == site], stratified=groups is None).strata
    return strata


def thinned(split: Split, labelled: Labelled, imratio: float, positive: Sequence[str | int]) -> Split:
    """One source among several reaches --imratio by itself, before it tells its counts."""
    if not imratio or labelled.numbers:
        return split
    if labelled.multilabel:
        raise InputError("--imratio thins one label's positives, and there are several labels. Leave it out.")
    training, assigned = np.flatnonzero(split.training), split.roles.copy()
    labels = labelled.labels[training]
    kept = kept_at_ratio(imratio, labels, None, np.isin(labels, named_classes(labelled.classes, positive)))
    assigned[training[~kept]] = UNUSED
    return replace(split, roles=assigned)


def leaks(assigned: Indices, owners: Names, groups: Names, identifiers: list[Column], group_column: str) -> list[str]:
    warnings = []
    if groups is not None:
        # A split by time puts one patient's earlier and later visits apart on purpose, so this is no error.
        if count := _spanning(groups, assigned):
            warnings.append(
                f"your split parts the rows of {counted(count, 'group')} of {quoted(group_column)}. "
                "It is kept as given, so the test figures may flatter the model on new groups."
            )
        if owners is not None and (count := _spanning(groups, owners)):
            warnings.append(
                f"{quoted(group_column)} has {counted(count, 'group')} with rows at several clients. "
                "Such rows stay at their clients, and in one split."
            )
    for column in identifiers:
        if count := _spanning(column.values, assigned):
            warnings.append(
                f"{quoted(column.name)} looks like an identifier, and has {counted(count, 'value')} in more than one "
                f"split. If rows that share one belong together, give --group-column {as_typed(column.name)}. "
                "If it holds categories, name it in --categorical."
            )
    return warnings


def _spanning(keys: np.ndarray | pl.Series, parts: np.ndarray) -> int:
    """How many keys are found in several parts."""
    key = keys if isinstance(keys, pl.Series) else pl.Series(keys, nan_to_null=True)
    pairs = pl.DataFrame({"key": key, "part": parts}).drop_nulls().unique()
    return pairs["key"].filter(pairs["key"].is_duplicated()).n_unique()


def check_patients(rows: Rows, names: Sequence[str], image: str, owners: Names, roles: Indices) -> None:
    """Refuse a split that parts the patients of one of these columns, or those in the paths of `image`."""
    for name in names:
        if not PATIENT.fullmatch(name_key(name)):
            continue
        patients = categories(rows.known(name), rows.reading.missing)
        # With few values, a column such as `subject` may well hold categories.
        if patients.n_unique() > FEW_VALUES and (count := _parted(patients, owners, roles)):
            raise _refusal(f"of {quoted(name)}", count, f"Give --group-column {as_typed(name)}")
    if image:
        patients = rows.text(image).str.extract(PERSON_IN_PATH)
        if patients.drop_nulls().n_unique() > 1 and (count := _parted(patients, owners, roles)):
            fix = "Put the patient into a column, and give it as --group-column"
            raise _refusal(f"whom the paths name, as in {quoted(patients.drop_nulls()[0])}", count, fix)


def _parted(patients: pl.Series, owners: Names, roles: Indices) -> int:
    if owners is not None:  # Each site may number its patients from 1.
        patients = pl.Series(owners).cast(pl.String) + "/" + patients
    return _spanning(patients.filter(roles != UNUSED), roles[roles != UNUSED])


def _refusal(which: str, count: int, fix: str) -> InputError:
    return InputError(
        f"the split would part the rows of {counted(count, 'patient')} {which}, and so test the model on people whom "
        f"it has seen. {fix}. If that is meant, give --strict false."
    )


def is_by_time(split: Split, dates: np.ndarray) -> bool:
    """Whether the user's own split tests on rows that are later, by these dates, than nearly all training rows."""
    training, test = (dates[(split.roles == role) & ~np.isnan(dates)] for role in (TRAIN, TEST))
    return bool(split.own_test and len(training) and len(test) and np.median(test) > np.quantile(training, 0.95))
