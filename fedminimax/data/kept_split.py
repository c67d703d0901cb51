"""The split of a run that starts from another. It tests on no row that the other has trained or validated on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import UNLABELLED, Dataset, Indices, Samples
from fedminimax.data.row_matching import NEW, Match, RowDigests
from fedminimax.data.seen_rows import SeenRows, doubt_about, file_order, input_digests, label_digests, learnt_from
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import TEST, TRAIN, UNUSED, VALIDATION, Names, by_role
from fedminimax.errors import InputError
from fedminimax.utils.text import counted

WAY_OUT = "Start from a model of other rows, or accept flattering figures with --keep-split false."


class SplitRows(NamedTuple):
    """The rows of a source, in its order, and as it would split them by itself."""

    roles: Indices
    own_test: bool
    labels: Indices
    classes: Sequence[str]
    groups: Names
    # Gives the digests of the used rows' inputs as an earlier run made them, or None if it took other data.
    digests_under: Callable[[SeenRows], Indices | None]


def kept_roles(spec: DataSpec, rows: SplitRows) -> tuple[Indices, list[str]]:
    """Return the roles with which no test row is known to `spec.earlier`, and warnings."""
    earlier = _earlier_roles(spec.earlier, rows)
    kept, warnings = _without_learnt_tests(spec, rows, earlier)
    if doubted := int((earlier.is_doubted & (kept == TEST)).sum()):
        warnings.append(doubt_about("--init", doubted, "test row"))
    return kept, warnings


def _without_learnt_tests(spec: DataSpec, rows: SplitRows, found: Match) -> tuple[Indices, list[str]]:
    roles, earlier = rows.roles, found.roles
    is_tainted = (roles == TEST) & (earlier < TEST)
    if not is_tainted.any():
        return roles, []

    tested = f"the {counted(int((roles == TEST).sum()), 'test row')}"
    fault = learnt_from("--init", int(is_tainted.sum()), tested, bool(found.is_guessed[is_tainted].any()))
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
    order = file_order(dataset)
    digests = partial(_digests_of, list(parts.values()), order)
    all_groups = np.concatenate(groups)[order] if len(groups) == len(parts) else None
    rows = SplitRows(roles[order], dataset.own_test, labels[order], dataset.classes, all_groups, digests)
    kept, warnings = kept_roles(spec, rows)
    kept = kept[np.argsort(order)]
    dataset = replace(dataset, warnings=(*dataset.warnings, *warnings))
    if np.array_equal(kept, roles):
        return dataset
    if dataset.own_test:
        return replace(dataset, test=dataset.test.select(np.flatnonzero(kept[roles == TEST] == TEST)))
    joined = Samples.joined(dataset.train, dataset.validation) if dataset.validation else dataset.train
    kept[labels == UNLABELLED] = TRAIN
    train, validation, test = by_role(Samples.joined(joined, dataset.test), kept)
    return replace(dataset, train=train, validation=validation, test=test)


def _digests_of(parts: Sequence[Samples], order: Indices, run: SeenRows) -> Indices | None:
    if run.shape != parts[0].shape:
        return None
    return np.concatenate([input_digests(part.values) for part in parts])[order]


def _earlier_roles(runs: Sequence[SeenRows], rows: SplitRows) -> Match:
    """The most that any of the runs has seen of each row, or of another row of its group."""
    earlier, used = np.full(len(rows.roles), NEW), rows.roles != UNUSED
    is_guessed, is_doubted = np.zeros((2, len(earlier)), bool)
    for run in runs:
        if (inputs := rows.digests_under(run)) is not None:
            digests = RowDigests(inputs, label_digests(rows.labels[used], rows.classes), rows.roles[used])
            found = _in_own_split(run, digests) if rows.own_test else _in_usual_split(run, digests)
            earlier[used] = np.minimum(earlier[used], found.roles)
            is_guessed[used] |= found.is_guessed
            is_doubted[used] |= found.is_doubted
    # The user's own split may part a group on purpose, as one by time does.
    if rows.groups is not None and not rows.own_test:
        names, groups = np.unique(rows.groups, return_inverse=True)
        of_group = np.full(len(names), NEW)
        np.minimum.at(of_group, groups, earlier)
        earlier = of_group[groups]
    return Match(earlier, is_guessed, is_doubted)


def _in_usual_split(run: SeenRows, rows: RowDigests) -> Match:
    """The roles were drawn by lot, so they do not tell which of some equal rows were trained on."""
    return run.find(rows._replace(roles=np.zeros_like(rows.roles)))


def _in_own_split(run: SeenRows, rows: RowDigests) -> Match:
    """The test rows are matched by themselves, or new training rows with equal values would stand in for them."""
    is_test = rows.roles == TEST
    alone = run.find(RowDigests(*(column[is_test] for column in rows)))
    if is_test[is_test.argmax() :].all():
        whole = Match(np.full(len(is_test), NEW), np.zeros_like(is_test), is_test.copy())
    else:  # They lie among the other rows of one file, whose order may show more.
        whole = run.find(rows)
    whole.is_guessed[is_test] |= alone.is_guessed & (alone.roles < whole.roles[is_test])
    whole.is_doubted[is_test] &= alone.is_doubted
    whole.roles[is_test] = np.minimum(whole.roles[is_test], alone.roles)
    return whole


def _as_before(roles: Indices, earlier: Indices) -> Indices:
    """Known rows take their earlier roles, and new rows keep theirs."""
    kept = np.where((earlier == NEW) | (roles == UNUSED), roles, earlier)
    if VALIDATION not in roles:
        kept[kept == VALIDATION] = TRAIN
    elif VALIDATION not in earlier:
        kept[(roles == VALIDATION) & (kept == TRAIN)] = VALIDATION
    return kept
