"""The rows that an earlier run had, so that none which it trained on is tested on later.

A row is known by a digest of its inputs under that run's encoding. So it is found again in a file that has been
sorted, exported anew, or given more rows and columns. A sketch of those inputs finds it where its numbers have been
rounded. Its group is known by name, and so are that group's later rows.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from fedminimax.data.dataset import Dataset, Indices, Samples
from fedminimax.data.group_matching import NAMELESS, Groups, as_one_row_each, kinship, lowest_roles, traits_of
from fedminimax.data.near_copies import Floats, Sketched, originals_of, sketches_of
from fedminimax.data.row_matching import NEARLY_ALL, NEW, Flags, Match, RowDigests, hardly_repeat, match
from fedminimax.data.splitting import TEST, TRAIN, VALIDATION, Names

BYTES_AT_A_TIME = 1 << 24


# Finds the second rows among the first, which are a run's.
Search = Callable[[RowDigests, RowDigests], Match]


class FileRows:
    """A dataset's training, validation and test rows, in the order that their source had them in."""

    def __init__(self, dataset: Dataset) -> None:
        by_role = {TRAIN: dataset.train, VALIDATION: dataset.validation, TEST: dataset.test}
        parts = {role: part for role, part in by_role.items() if part}
        self.parts = list(parts.values())
        self.order = _file_order(self.parts)
        self.roles = np.repeat(list(parts), [len(part) for part in self.parts])[self.order]
        self.strata = np.concatenate([part.strata for part in self.parts])[self.order]

    def sketched(self) -> Sketched:
        parts = [sketched(part.values) for part in self.parts]
        return Sketched(*(np.concatenate(each)[self.order] for each in zip(*parts, strict=True)))

    def column(self, name: str) -> Names:
        """One of the arrays of `Samples`, if every part has it."""
        columns = [getattr(part, name) for part in self.parts]
        return None if any(column is None for column in columns) else np.concatenate(columns)[self.order]

    def groups(self) -> Groups | None:
        if (names := self.column("group_names")) is None:
            return None
        # Test rows from a file of their own may belong to no client.
        owners = [np.full(len(part), "") if part.owners is None else part.owners for part in self.parts]
        clients = np.unique(np.concatenate(owners), return_inverse=True)[1]
        return Groups(names, traits_of([part.values for part in self.parts])[self.order], clients[self.order])


class Finding(NamedTuple):
    """What a run has seen of some rows."""

    rows: Match
    # The most that it has seen of any row of each row's group, or NEW.
    group_roles: Indices
    # The rows whose group is named like one that it has learnt from, but has other traits.
    is_namesake: Flags
    # The rows whose group counts as learnt for its name alone, since the inputs tell nothing either way.
    is_assumed: Flags
    # The rows whose group counts as learnt for another of its rows, which may only have the values of a learnt one.
    follows_a_guess: Flags


@dataclass(frozen=True)
class SeenRows:
    """For each row of a run, in the order of its file, a digest of its inputs, one of its label, and its role."""

    inputs: Indices
    labels: Indices
    roles: Indices
    # These two say how the run made its inputs.
    shape: tuple[int, ...]
    encoding: dict[str, Any] | None
    groups: Groups | None = None
    group_column: str = ""
    # Whether the run tested on groups that it learnt from, as a split by time does.
    parts_groups: bool = False
    sketches: Floats | None = None

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        rows = FileRows(dataset)
        inputs, sketches = rows.sketched()
        return cls(
            inputs,
            label_digests(rows.strata, dataset.strata),
            rows.roles,
            dataset.train.shape,
            dataset.encoding,
            rows.groups(),
            dataset.group_column,
            parts_groups(rows.column("groups"), rows.roles),
            sketches,
        )

    def find(self, rows: RowDigests, sketches: Floats, groups: Groups | None, search: Search = match) -> Finding:
        """The rows have the run's encoding."""
        if self.sketches is None:
            return self._find(rows, groups, search)
        originals = originals_of(Sketched(rows.inputs, sketches), Sketched(self.inputs, self.sketches), self.roles)
        finding = self._find(rows._replace(inputs=originals.digests), groups, search)
        # To leave a new row out costs less than to test on a learnt one.
        roles, is_guessed, is_doubted = finding.rows
        may_be_learnt = (roles >= TEST) & (originals.possible_roles < TEST) & (finding.group_roles == NEW)
        roles = np.where(may_be_learnt, originals.possible_roles, roles)
        return finding._replace(rows=Match(roles, is_guessed | may_be_learnt, is_doubted & ~may_be_learnt))

    def _find(self, rows: RowDigests, groups: Groups | None, search: Search) -> Finding:
        found = search(RowDigests(self.inputs, self.labels, self.roles), rows)
        believed, named = np.full((2, len(rows.roles)), NEW)
        if groups is None:
            return Finding(found, believed, *np.zeros((3, len(named)), bool))

        is_confirmed = False
        if own := self.groups:
            is_believed, is_confirmed = kinship(own, self.inputs, groups, rows.inputs)
            believed = lowest_roles(groups.names, own.names[is_believed], self.roles[is_believed])
            named = lowest_roles(groups.names, own.names, self.roles)
            if is_confirmed:
                found = self._within_groups(own.names, rows, groups.names, search, found)
            elif found.is_guessed.any() and not self.parts_groups:
                found = self._as_whole_groups(own.names, rows, groups.names, search, found)
        # A group whose name has changed is still known by its rows.
        is_known = ~found.is_guessed | hardly_repeat(self.inputs)
        surely = by_rows = lowest_roles(groups.names, groups.names, np.where(is_known, found.roles, NEW))
        if self.groups and not is_confirmed:  # To leave a new group out costs less than to test on a learnt one.
            by_rows = lowest_roles(groups.names, groups.names, found.roles)
        follows_a_guess = (by_rows < TEST) & (np.minimum.reduce([believed, surely, found.roles]) >= TEST)
        has_new_rows = (found.roles == NEW) & (by_rows == NEW)
        is_namesake = has_new_rows & (named < TEST) & (believed == NEW)
        is_assumed = has_new_rows & (believed < TEST) & (not is_confirmed)
        return Finding(found, np.minimum(believed, by_rows), is_namesake, is_assumed, follows_a_guess)

    def _as_whole_groups(self, own: Indices, rows: RowDigests, names: Indices, search: Search, singly: Match) -> Match:
        """Groups that were renamed are looked for whole, or guesses would give one group's rows different roles."""
        run, _ = as_one_row_each(RowDigests(self.inputs, self.labels, self.roles), own)
        groups, members = as_one_row_each(rows, names)
        found = search(run, groups)
        whole = Match(found.roles[members], found.is_guessed[members], found.is_doubted[members])
        explains_as_much = (whole.roles < TEST).sum() >= NEARLY_ALL * (singly.roles < TEST).sum()
        return whole if explains_as_much else singly

    def _within_groups(self, own: Indices, rows: RowDigests, names: Indices, search: Search, anywhere: Match) -> Match:
        """Look for each row in its own group, so that equal rows of other groups are not taken for it."""
        run = RowDigests(self.inputs + own, self.labels, self.roles)
        within = search(run, rows._replace(inputs=rows.inputs + names))
        # Where rows hardly repeat, one that has left its group is the same row under another name.
        are_distinct = len(np.unique(self.inputs)) >= NEARLY_ALL * len(self.inputs)
        has_moved = are_distinct & ~np.isin(rows.inputs, rows.inputs[within.roles != NEW])
        is_loose = (within.roles == NEW) & (has_moved | (names == NAMELESS))
        return Match(*(np.where(is_loose, *pair) for pair in zip(anywhere, within, strict=True)))


def parts_groups(groups: Names, roles: Indices) -> bool:
    """Whether any group has both test rows and rows that are learnt from."""
    is_learnt = np.isin(roles, (TRAIN, VALIDATION))
    return groups is not None and bool(np.isin(groups[roles == TEST], groups[is_learnt]).any())


def parts_named_groups(groups: Groups, roles: Indices) -> bool:
    """Whether a split that was made without groups parts those that a column names. A row without a name is in none."""
    is_named = groups.names != NAMELESS
    return parts_groups(groups.names[is_named], roles[is_named])


def _file_order(parts: Sequence[Samples]) -> Indices:
    # A part that came by itself has no places among the others, or the same ones, and then follows them.
    known = np.empty(0, np.int64)
    for part in parts:
        places = np.arange(len(part)) if part.places is None else part.places
        is_apart = part.places is None or np.isin(places, known).any()
        known = np.append(known, places + is_apart * (known.max(initial=-1) + 1))
    return np.argsort(known)


def sketched(values: Tensor) -> Sketched:
    return Sketched(input_digests(values), sketches_of(values))


def input_digests(values: Tensor) -> Indices:
    digests = bytearray()
    for block in values.split(max(1, BYTES_AT_A_TIME // max(1, values[:1].nbytes))):
        for row in block.cpu().reshape(len(block), -1).contiguous().numpy():
            digests += hashlib.sha256(row).digest()[:8]
    return np.frombuffer(digests, "<i8")


def label_digests(labels: Indices, classes: Sequence[str]) -> Indices:
    """By the classes' names, whose order may differ between runs. A row without a label gets 0."""
    digests = [zlib.crc32(name.strip().casefold().encode()) for name in classes]
    return np.array([*digests, 0])[labels]
