"""The split of a run that starts from another. It tests on no row or group that the other has learnt from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedminimax.data.dataset import UNLABELLED, Dataset, Indices, Samples
from fedminimax.data.group_matching import Groups, lowest_by_key
from fedminimax.data.near_copies import Sketched
from fedminimax.data.row_matching import NEARLY_ALL, NEW, Flags, Match, RowDigests, match
from fedminimax.data.seen_notes import GUESSED_GROUPS, Seen, doubt_about_groups, learnt_from, notes_on
from fedminimax.data.seen_rows import FileRows, Finding, SeenRows, label_digests, parts_groups, parts_named_groups
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import TEST, TRAIN, UNUSED, VALIDATION, Names, by_role
from fedminimax.errors import InputError
from fedminimax.utils.text import counted

WAY_OUT = "Start from a model of other rows, or accept flattering figures with --keep-split false."
WITHOUT_GROUPS = (
    "--init was split by groups, and this run takes each row by itself, so its intervals may be too narrow. Give the "
    "same --group-column."
)

# Some rows' inputs, and their groups if they have any.
Encoded = tuple[Sketched, Groups | None]


class SplitRows(NamedTuple):
    """The rows of a source, in its order, and as it would split them by itself."""

    roles: Indices
    own_test: bool
    strata: Indices
    stratum_names: Sequence[str]
    groups: Names
    # Gives the used rows as an earlier run would have encoded them, or None if it took other data.
    encoded_as_by: Callable[[SeenRows], Encoded | None]


class Kept(NamedTuple):
    roles: Indices
    warnings: list[str]
    # As in `Dataset`.
    may_flatter: bool = False


def kept_roles(spec: DataSpec, rows: SplitRows) -> Kept:
    """Return the roles with which no test row is known to `spec.earlier`."""
    seen = _seen_by_any(spec.earlier, rows)
    earlier = _with_their_groups(seen, rows)
    kept, warnings, may_flatter = _without_learnt_tests(spec, rows, earlier, seen)
    for gap in spec.gaps:
        if gap.known and NEW in _with_their_groups(_seen_by_any([gap.known], rows), rows)[kept == TEST]:
            warnings.append(gap.warning("--init"))
            may_flatter = True
    if rows.groups is None and (seen.found.group_roles != NEW).any():
        warnings.append(WITHOUT_GROUPS)
    warnings += notes_on([seen], (kept == TEST) & (earlier >= TEST), _test_rows(kept), "test row")
    return Kept(kept, warnings, may_flatter)


def _with_their_groups(seen: Seen, rows: SplitRows) -> Indices:
    """Return the most that has been seen of each row, or of any row that is split together with it."""
    if rows.groups is None or rows.own_test:
        return seen.roles
    return lowest_by_key(rows.groups, rows.groups, seen.roles)


def _without_learnt_tests(spec: DataSpec, rows: SplitRows, earlier: Indices, seen: Seen) -> Kept:
    roles, known = rows.roles, seen.found.rows
    is_tainted = (roles == TEST) & (earlier < TEST)
    keeps_tests = spec.keeps_test_rows and spec.keep_split and not rows.own_test
    if keeps_tests and not spec.split.stratified:
        return _by_place(spec, rows, known.roles, is_learnt=earlier < TEST)
    if not is_tainted.any():
        return Kept(np.where((earlier == TEST) & (roles != UNUSED), TEST, roles) if keeps_tests else roles, [])

    fault = learnt_from([seen], is_tainted, _test_rows(roles))
    doubt = doubt_about_groups([seen], is_tainted)
    if not spec.keep_split:
        return Kept(roles, [f"{fault}, so the figures on them flatter this model.{doubt}"], may_flatter=True)
    way_out = WAY_OUT + doubt
    if spec.split.folds:
        raise InputError(f"{fault}, so it has seen rows that --folds tests on. {way_out}")
    # Under privacy, no row's values may decide which other rows are trained on.
    if not spec.split.stratified and (rows.own_test or NEW in known.roles[roles != UNUSED]):
        raise InputError(f"{fault}, and a private run cannot choose its split by the rows' values. {way_out}")

    if rows.own_test:
        kept, warnings = np.where(is_tainted, UNUSED, roles), [f"{fault}, so those are left out.{doubt}"]
    else:
        kept, warnings = _as_before(roles, earlier), []
        if seen.found.follows_a_guess.any() or _follows_a_guess(earlier, seen.found):
            warnings.append(GUESSED_GROUPS)
        elif (known.roles[is_tainted] >= TEST).any():
            warnings.append(f"{fault} of the usual split, so known groups keep their earlier split.{doubt}")
        if "validation_share" in spec.given and spec.split.validation_share:
            warnings.append("the rows keep the split that --init had, so --validation-share may not be met.")
    if TEST not in kept:
        raise InputError(f"{fault}, and no other row is left to test on. {way_out}")
    return Kept(kept, warnings, may_flatter=GUESSED_GROUPS in warnings)


def _by_place(spec: DataSpec, rows: SplitRows, known: Indices, is_learnt: Flags) -> Kept:
    """Under privacy, no row's values may decide where another goes. So earlier files must stand at the start, whole."""
    earlier, rest = np.full(len(known), NEW), np.flatnonzero(rows.roles != UNUSED)
    while (roles := _roles_at_start(spec.earlier, known[rest])) is not None:
        earlier[rest[: len(roles)]], rest = roles, rest[len(roles) :]
    if rows.groups is not None:
        earlier = lowest_by_key(rows.groups, rows.groups, earlier)
    kept = _as_before(rows.roles, earlier) if (earlier != NEW).any() else rows.roles
    is_tainted = is_learnt[kept == TEST]
    # A few new rows may equal learnt ones by chance.
    if is_tainted.sum() > (1 - NEARLY_ALL) * len(is_tainted):
        raise InputError(
            "--init has learnt from rows or groups in this file, and a private study cannot choose its split by the "
            "rows' values. Begin the file with the rows of then, in their order, or give the new rows alone. If those "
            "only equal earlier ones, give serve --keep-split false."
        )
    warning = f"--init may have learnt from {is_tainted.sum():,} of {_test_rows(kept)}, which privacy keeps in place."
    return Kept(kept, [warning] if is_tainted.any() else [])


def _roles_at_start(runs: Sequence[SeenRows], known: Indices) -> Indices | None:
    """Return the roles of the largest run with whose rows these begin. A few may have been corrected since."""
    fitting = (run.roles for run in runs if 0 < len(run.roles) <= len(known))
    alike = (roles for roles in fitting if (known[: len(roles)] == roles).mean() >= NEARLY_ALL)
    return max(alike, key=len, default=None)


def with_kept_split(dataset: Dataset, spec: DataSpec) -> Dataset:
    """For data whose inputs do not depend on its split."""
    if not spec.earlier or dataset.train.is_lazy:
        return dataset
    own = FileRows(dataset)
    encoded = partial(_encoded, own)
    rows = SplitRows(own.roles, dataset.own_test, own.strata, dataset.strata, own.column("groups"), encoded)
    kept, warnings, may_flatter = kept_roles(spec, rows)
    kept, roles, strata = (column[np.argsort(own.order)] for column in (kept, own.roles, own.strata))
    dataset = replace(dataset, warnings=(*dataset.warnings, *warnings), may_flatter=may_flatter)
    if np.array_equal(kept, roles):
        return dataset
    if dataset.own_test:
        return replace(dataset, test=dataset.test.select(np.flatnonzero(kept[roles == TEST] == TEST)))
    joined = Samples.joined(dataset.train, dataset.validation) if dataset.validation else dataset.train
    kept[strata == UNLABELLED] = TRAIN
    train, validation, test = by_role(Samples.joined(joined, dataset.test), kept)
    return replace(dataset, train=train, validation=validation, test=test)


def _encoded(rows: FileRows, run: SeenRows) -> Encoded | None:
    return (rows.sketched(), None) if run.shape == rows.parts[0].shape else None


def _test_rows(roles: Indices) -> str:
    return f"the {counted(int((roles == TEST).sum()), 'test row')}"


def _seen_by_any(runs: Sequence[SeenRows], rows: SplitRows) -> Seen:
    """Return the most that any of the runs has seen of each row and its group, and whether the split parts groups.

    The user's own split may do so on purpose, as one by time does.
    """
    used, search = rows.roles != UNUSED, _in_own_split if rows.own_test else _in_usual_split
    roles, group_roles = np.full((2, len(used)), NEW)
    is_guessed, is_doubted, is_namesake, is_assumed, follows_a_guess = np.zeros((5, len(used)), bool)
    is_parted = parts_groups(rows.groups, rows.roles)
    for run in runs:
        if not (encoded := rows.encoded_as_by(run)):
            continue
        (inputs, sketches), groups = encoded
        digests = RowDigests(inputs, label_digests(rows.strata[used], rows.stratum_names), rows.roles[used])
        found = run.find(digests, sketches, groups, search)
        roles[used] = np.minimum(roles[used], found.rows.roles)
        group_roles[used] = np.minimum(group_roles[used], found.group_roles)
        is_guessed[used] |= found.rows.is_guessed
        is_doubted[used] |= found.rows.is_doubted
        is_namesake[used] |= found.is_namesake
        is_assumed[used] |= found.is_assumed
        follows_a_guess[used] |= found.follows_a_guess
        if groups and rows.groups is None:
            is_parted |= parts_named_groups(groups, digests.roles)
    found = Finding(Match(roles, is_guessed, is_doubted), group_roles, is_namesake, is_assumed, follows_a_guess)
    return Seen("--init", found, is_parted and rows.own_test)


def _follows_a_guess(earlier: Indices, found: Finding) -> bool:
    """Whether rows have lost their roles to other rows of their groups, whose own are only guessed."""
    is_guess = found.rows.is_guessed & (found.rows.roles < found.group_roles)
    return bool(is_guess.any() and (earlier < np.minimum(found.rows.roles, found.group_roles)).any())


def _in_usual_split(run: RowDigests, rows: RowDigests) -> Match:
    """The roles were drawn by lot, so they do not tell which of some equal rows were trained on."""
    return match(run, rows._replace(roles=np.zeros_like(rows.roles)))


def _in_own_split(run: RowDigests, rows: RowDigests) -> Match:
    """The test rows are matched by themselves, or new training rows with equal values would stand in for them."""
    is_test = rows.roles == TEST
    alone = match(run, RowDigests(*(column[is_test] for column in rows)))
    if is_test[is_test.argmax() :].all():
        whole = Match(np.full(len(is_test), NEW), np.zeros_like(is_test), is_test.copy())
    else:  # They lie among the other rows of one file, whose order may show more.
        whole = match(run, rows)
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
