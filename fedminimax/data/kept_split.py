"""The split of a run that starts from another. It tests on no row that the other has trained or validated on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import UNLABELLED, Dataset, Indices, Samples
from fedminimax.data.seen_rows import NEW, SeenRows, input_digests, label_digests
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import TEST, TRAIN, UNUSED, VALIDATION, Names, by_role
from fedminimax.errors import InputError
from fedminimax.utils.text import counted

WAY_OUT = "Start from a model of other rows, or accept flattering figures with --keep-split false."


class SplitRows(NamedTuple):
    """The rows of a source, as it would split them by itself."""

    roles: Indices
    own_test: bool
    labels: Indices
    classes: Sequence[str]
    groups: Names
    # Gives the digests of the used rows' inputs as an earlier run made them, or None if it took other data.
    digests_under: Callable[[SeenRows], Indices | None]


def kept_roles(spec: DataSpec, rows: SplitRows) -> tuple[Indices, list[str]]:
    """Return the roles with which no test row is known to `spec.earlier`, and warnings."""
    roles, earlier = rows.roles, _earlier_roles(spec.earlier, rows)
    is_tainted = (roles == TEST) & (earlier < TEST)
    if not is_tainted.any():
        return roles, []

    fault = f"--init has learnt from {is_tainted.sum():,} of the {counted(int((roles == TEST).sum()), 'test row')}"
    if not spec.keep_split:
        return roles, [f"{fault}, so the figures on them flatter this model."]
    if spec.split.folds:
        raise InputError(f"{fault}, so it has seen rows that --folds tests on. {WAY_OUT}")
    # Under privacy, no row's values may decide which other rows are trained on.
    if not spec.split.stratified and (rows.own_test or NEW in earlier[roles != UNUSED]):
        raise InputError(f"{fault}, and a private run cannot choose its split by the rows' values. {WAY_OUT}")

    if rows.own_test:
        kept, warnings = np.where(is_tainted, UNUSED, roles), [f"{fault}, so those are left out."]
    else:
        kept, warnings = _as_before(roles, earlier), []
        if "validation_share" in spec.given:
            warnings.append("the rows keep the split that --init had, so --validation-share may not be met.")
    if TEST not in kept:
        raise InputError(f"{fault}, and no other row is left to test on. {WAY_OUT}")
    return kept, warnings


def with_kept_split(dataset: Dataset, spec: DataSpec) -> Dataset:
    """For data whose inputs do not depend on its split."""
    if not spec.earlier or dataset.train.is_lazy:
        return dataset
    by_part = {TRAIN: dataset.train, VALIDATION: dataset.validation, TEST: dataset.test}
    parts = {role: part for role, part in by_part.items() if part}
    roles = np.repeat(list(parts), [len(part) for part in parts.values()])
    labels = np.concatenate([part.labels.numpy() for part in parts.values()])
    groups = [part.groups for part in parts.values() if part.groups is not None]
    digests = partial(_digests_of, list(parts.values()))
    all_groups = np.concatenate(groups) if len(groups) == len(parts) else None
    kept, warnings = kept_roles(spec, SplitRows(roles, dataset.own_test, labels, dataset.classes, all_groups, digests))
    dataset = replace(dataset, warnings=(*dataset.warnings, *warnings))
    if np.array_equal(kept, roles):
        return dataset
    if dataset.own_test:
        return replace(dataset, test=dataset.test.select(np.flatnonzero(kept[roles == TEST] == TEST)))
    joined = Samples.joined(dataset.train, dataset.validation) if dataset.validation else dataset.train
    kept[labels == UNLABELLED] = TRAIN
    train, validation, test = by_role(Samples.joined(joined, dataset.test), kept)
    return replace(dataset, train=train, validation=validation, test=test)


def _digests_of(parts: Sequence[Samples], run: SeenRows) -> Indices | None:
    if run.shape != parts[0].shape:
        return None
    return np.concatenate([input_digests(part.values) for part in parts])


def _earlier_roles(runs: Sequence[SeenRows], rows: SplitRows) -> Indices:
    """The most that any of the runs has seen of each row, or of another row of its group."""
    earlier, used = np.full(len(rows.roles), NEW), rows.roles != UNUSED
    for run in runs:
        if (inputs := rows.digests_under(run)) is not None:
            labels = label_digests(rows.labels[used], rows.classes)
            earlier[used] = np.minimum(earlier[used], run.roles_of(inputs, labels, rows.roles[used]))
    # The user's own split may part a group on purpose, as one by time does.
    if rows.groups is None or rows.own_test:
        return earlier
    names, groups = np.unique(rows.groups, return_inverse=True)
    of_group = np.full(len(names), NEW)
    np.minimum.at(of_group, groups, earlier)
    return of_group[groups]


def _as_before(roles: Indices, earlier: Indices) -> Indices:
    """Known rows take their earlier roles, and new rows keep theirs."""
    kept = np.where((earlier == NEW) | (roles == UNUSED), roles, earlier)
    if VALIDATION not in roles:
        kept[kept == VALIDATION] = TRAIN
    elif VALIDATION not in earlier:
        kept[(roles == VALIDATION) & (kept == TRAIN)] = VALIDATION
    return kept
