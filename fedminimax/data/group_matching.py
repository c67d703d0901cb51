"""Which groups, such as patients, are those of an earlier run.

A group is known by its name. But another hospital may number its patients from 1 as well, so names are not believed
where the inputs that stay the same within a group, such as sex and year of birth, differ between the namesakes.
"""

import math
from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.row_matching import DEVIATIONS, NEARLY_ALL, NEW, Flags, RowDigests

# The digest of a row that names no group.
NAMELESS = 0
MOST_TRAITS = 256
# A trait that fewer groups have, or lack, shows no likeness.
FEWEST_WITH_A_TRAIT = 5
# With fewer groups of several rows, a trait may look steady by chance.
FEWEST_GROUPS = 25
# The correlations from which a trait is steady within groups, and alike between namesakes however few they are.
STEADY, ALIKE = 0.8, 0.5


class Groups(NamedTuple):
    """The groups of some rows, row by row."""

    # A digest of the group's name, or NAMELESS.
    names: Indices
    # [rows, traits]: whether an input lies above its mean. Unlike a digest, this outlasts rounding.
    traits: Flags
    # A number for the row's client, since each may have numbered its groups by itself.
    clients: Indices

    @classmethod
    def of(cls, names: Indices, values: Tensor) -> Self:
        """For rows that are not told apart by client."""
        return cls(names, traits_of([values]), np.zeros_like(names))


class Kinship(NamedTuple):
    # The run's rows whose names mean the same groups in the other data.
    is_believed: Flags
    # Whether the inputs bear that out. Otherwise they only do not contradict it.
    is_confirmed: bool


class Likeness(Enum):
    SAME = auto()
    OTHER = auto()
    UNKNOWN = auto()


def traits_of(parts: list[Tensor]) -> Flags:
    """Images have none, since no pixel stays the same between a patient's scans."""
    if parts[0].ndim != 2:
        return np.zeros((sum(map(len, parts)), 0), bool)
    stride = math.ceil(parts[0].shape[1] / MOST_TRAITS)
    values = np.concatenate([part[:, ::stride].cpu().numpy() for part in parts])
    return values > values.mean(0, dtype=np.float64)


def kinship(run: Groups, run_inputs: Indices, rows: Groups, inputs: Indices) -> Kinship:
    """The inputs are digests, as in `RowDigests`."""
    is_believed = run.names != NAMELESS
    if _rows_recur(run.names, run_inputs, rows.names, inputs):
        return Kinship(is_believed, True)

    steady = [found for side in (run, rows) if (found := _steady_traits(side)) is not None]
    is_steady = np.logical_and.reduce(steady) if steady else None
    names, firsts = np.unique(rows.names, return_index=True)
    shared = np.flatnonzero(is_believed & np.isin(run.names, names))
    shared = shared[np.argsort(run.clients[shared], kind="stable")]
    others = []
    for own in np.split(shared, np.flatnonzero(np.diff(run.clients[shared])) + 1):
        own = own[np.unique(run.names[own], return_index=True)[1]]
        namesakes = firsts[np.searchsorted(names, run.names[own])]
        likeness = _likeness(run.traits[own], rows.traits[namesakes], is_steady)
        if likeness is Likeness.SAME:
            return Kinship(is_believed, True)
        if likeness is Likeness.OTHER:
            others.append(run.clients[own[0]])
    return Kinship(is_believed & ~np.isin(run.clients, others), False)


def lowest_by_key(keys: np.ndarray, among: np.ndarray, roles: Indices) -> Indices:
    """For each of `keys`, the lowest of the `roles` that it has `among` other rows, or NEW."""
    known, places = np.unique(np.append(keys, among), return_inverse=True)
    lowest = np.full(len(known), NEW)
    np.minimum.at(lowest, places[len(keys) :], roles)
    return lowest[places[: len(keys)]]


def lowest_roles(names: Indices, among: Indices, roles: Indices) -> Indices:
    """As `lowest_by_key`, for groups' names. Rows without a name are no group."""
    return np.where(names == NAMELESS, NEW, lowest_by_key(names, among, roles))


def as_one_row_each(rows: RowDigests, names: Indices) -> tuple[RowDigests, Indices]:
    """Return digests of whole groups in the order of their first rows, and each row's place among them."""
    keys = np.where(names == NAMELESS, np.arange(len(names)), names)
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    members = firsts.argsort().argsort()[places]
    inputs, labels = np.zeros((2, len(firsts)), np.int64)
    np.add.at(inputs, members, rows.inputs)
    # The product keeps each label with its row.
    np.add.at(labels, members, rows.labels * rows.inputs)
    return RowDigests(inputs, labels, rows.roles[np.sort(firsts)]), members


def _rows_recur(old_names: Indices, old_inputs: Indices, new_names: Indices, new_inputs: Indices) -> bool:
    """Whether the groups that both sides name have nearly all the rows of one side on the other too."""
    shared = np.setdiff1d(np.intersect1d(old_names, new_names), [NAMELESS])
    if not len(shared) or len(shared) < min(FEWEST_GROUPS, len(np.unique(old_names)) / 2):
        return False
    old, new = (
        (old_names + old_inputs)[np.isin(old_names, shared)],
        (new_names + new_inputs)[np.isin(new_names, shared)],
    )
    return bool(max(np.isin(old, new).mean(), np.isin(new, old).mean()) >= NEARLY_ALL)


def _steady_traits(groups: Groups) -> Flags | None:
    """The traits in which a group's first and last row agree. It takes enough groups of several rows to tell."""
    named = np.flatnonzero(groups.names != NAMELESS)
    keys = (groups.names + groups.clients)[named]
    firsts = named[np.unique(keys, return_index=True)[1]]
    lasts = named[::-1][np.unique(keys[::-1], return_index=True)[1]]
    if (has_several := firsts != lasts).sum() < FEWEST_GROUPS:
        return None
    return _correlations(groups.traits[firsts[has_several]], groups.traits[lasts[has_several]]) >= STEADY


def _likeness(old: Flags, new: Flags, is_steady: Flags | None) -> Likeness:
    """Compare the traits of namesakes, which lie in the same row of `old` and `new`."""
    correlations = _correlations(old, new)
    is_telling = ~np.isnan(correlations) & (True if is_steady is None else is_steady)
    if not is_telling.any():
        return Likeness.UNKNOWN
    is_alike = correlations[is_telling] > min(ALIKE, DEVIATIONS / math.sqrt(len(old)))
    if is_steady is not None:
        # One trait is not enough, since the date of enrolment rises with the number at every hospital.
        return Likeness.SAME if is_alike.mean() >= 0.5 else Likeness.OTHER
    if is_alike.any():
        return Likeness.SAME
    return Likeness.OTHER if len(old) >= FEWEST_GROUPS else Likeness.UNKNOWN


def _correlations(first: Flags, second: Flags) -> NDArray[np.float64]:
    """Pearson's φ for each trait, or NaN where it is too rare or too common on either side."""
    count, firsts, seconds = len(first), first.sum(0, dtype=float), second.sum(0, dtype=float)
    is_varied = np.minimum.reduce([firsts, seconds, count - firsts, count - seconds]) >= FEWEST_WITH_A_TRAIT
    spread = np.sqrt(firsts * (count - firsts) * seconds * (count - seconds))
    return (count * (first & second).sum(0) - firsts * seconds) / np.where(is_varied, spread, np.nan)
