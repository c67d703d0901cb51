"""Which rows are those of an earlier run, where different rows may have equal values.

Rows that come in the run's order are known one by one. Of the others only the counts tell, and only if they agree with
the run's better than those of new rows would.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.dataset import Indices
from fedminimax.data.splitting import TEST, ranks_within

Flags = NDArray[np.bool_]

# The role of a row that the earlier run did not have. The more a run has seen of a row, the lower is its role.
NEW = TEST + 1
NOWHERE = -1
# A likeness is no coincidence if it lies so many standard deviations above chance, or is as improbable as this.
DEVIATIONS, IMPROBABLE = 4, 1e-4
NEARLY_ALL = 0.95
# Where stretches of so many rows still repeat within a run, its order tells nothing.
LONGEST_STRETCH = 32
# An odd factor by which the digests of a stretch are folded into one.
FOLD = 0x2545F4914F6CDD1D


class RowDigests(NamedTuple):
    """Rows in the order of their file."""

    inputs: Indices
    labels: Indices
    roles: Indices


class Match(NamedTuple):
    # The role that each row had in the run, or NEW.
    roles: Indices
    # The rows that got a role by their values alone, though they may be other rows with those values.
    is_guessed: Flags
    # The rows that count as new, though they have the values of a learnt row that was not found.
    is_doubted: Flags


def match(run: RowDigests, rows: RowDigests) -> Match:
    """Among equal rows that only the counts tell of, those with the lowest `rows.roles` are taken for learnt."""
    is_guessed = np.zeros(len(rows.inputs), bool)
    if len(np.unique(run.inputs)) == len(run.inputs):
        return Match(_roles_at(run, _places_of(rows.inputs, run.inputs)), is_guessed, is_guessed.copy())

    places = _by_order(run, rows.inputs)
    is_placed = places != NOWHERE
    # A filter leaves stretches that are too short to be known, between those that are.
    is_amid = np.logical_or.accumulate(is_placed) & np.logical_or.accumulate(is_placed[::-1])[::-1]
    # Labels tell equal inputs apart, but they may have been corrected, or come from another column.
    labelled = run.inputs + run.labels, rows.inputs + rows.labels
    for old_keys, new_keys in (labelled, (run.inputs, rows.inputs)):
        old, new = _not_found(run, places), np.flatnonzero(places == NOWHERE)
        if not _share_rows(old_keys[old], run.roles[old], new_keys[new]):
            new = new[is_amid[new]]
            if (run.roles[places[is_placed]] == TEST).all():  # Stretches of test rows are no sign of any other rows.
                old = old[run.roles[old] == TEST]
        pairs = _places_of(_numbered(new_keys[new], rows.roles[new]), _numbered(old_keys[old], run.roles[old]))
        places[new[pairs != NOWHERE]] = old[pairs[pairs != NOWHERE]]

    old = _not_found(run, places)
    is_doubted = (places == NOWHERE) & np.isin(labelled[1], labelled[0][old[run.roles[old] < TEST]])
    return Match(_roles_at(run, places), (places != NOWHERE) & ~is_placed, is_doubted)


def _by_order(run: RowDigests, inputs: Indices) -> Indices:
    """Return each row's place in the run, where a stretch of rows shows it."""
    places = np.full(len(inputs), NOWHERE)
    if np.array_equal(inputs[: len(run.inputs)], run.inputs):
        places[: len(run.inputs)] = np.arange(len(run.inputs))
        return places
    if _is_sorted(run.inputs):
        return places

    # Rows that only one side has would break the stretches.
    is_shared, new = np.isin(run.inputs, inputs), np.flatnonzero(np.isin(inputs, run.inputs))
    # A file may hold the run's training rows alone, or its test rows.
    parts = [np.flatnonzero(is_shared & part) for part in (True, run.roles < TEST, run.roles == TEST)]
    found = [np.append(old, NOWHERE)[_in_stretches(run.inputs[old], inputs[new])] for old in parts]
    # A stretch may run on by chance for a row, so the part that explains the most rows has the last word.
    for own in sorted(found, key=lambda own: int((own != NOWHERE).sum())):
        places[new[own != NOWHERE]] = own[own != NOWHERE]
    return places


def _is_sorted(keys: Indices) -> bool:
    """Whether most repeats lie side by side. Other people's rows, sorted alike, would then come in the same order."""
    return bool(2 * (keys[1:] == keys[:-1]).sum() > len(keys) - len(np.unique(keys)))


def _in_stretches(old: Indices, new: Indices) -> Indices:
    """Return each new row's place among the old, where both have a stretch that is too long to be chance."""
    places = np.full(len(new), NOWHERE)
    lengths = range(1, min(LONGEST_STRETCH, len(old)))
    rare = next((length for length in lengths if hardly_repeat(_stretches(old, length))), None)
    if rare is None:
        return places
    # At twice the length at which the run hardly repeats itself, no other file repeats it by chance.
    length = 2 * rare + 2
    starts = _places_of(_stretches(new, length), _stretches(old, length))
    found = np.flatnonzero(starts != NOWHERE)
    for offset in range(length):
        places[found + offset] = starts[found] + offset
    return places


def _stretches(keys: Indices, length: int) -> Indices:
    """A digest of each `length` consecutive keys."""
    digests = np.zeros(max(0, len(keys) - length + 1), np.int64)
    for offset in range(length):
        digests = digests * FOLD + keys[offset : offset + len(digests)]
    return digests


def hardly_repeat(keys: Indices) -> bool:
    return len(np.unique(keys)) >= 0.995 * len(keys)


def _share_rows(old: Indices, roles: Indices, new: Indices) -> bool:
    """Whether the new rows hold some that the run has learnt from. Its test rows alone are no sign of that."""
    learnt = old[roles < TEST]
    if not (len(learnt) and len(new)):
        return False
    if _unique_rows_recur(learnt, new) or _counts_agree(learnt, new):
        return True
    held = np.isin(_numbered(old), _numbered(new)).sum()
    return bool(held == len(old) == len(new) or (held >= NEARLY_ALL * len(old) and _counts_agree(old, new)))


def _unique_rows_recur(old: Indices, new: Indices) -> bool:
    """Whether more of the old rows that occur once come again than chance explains.

    By the Good-Turing estimate, an independent row equals one of them with a probability of twice the number of pairs,
    over the number of rows.
    """
    values, counts = np.unique(old, return_counts=True)
    if not len(unique := values[counts == 1]):
        return False
    ratio = len(new) / len(old)
    # The share of rows that repeat is added, so that data with many repeats and no pair is not taken for distinct.
    pairs = (counts == 2).sum() + 1 - len(unique) / len(old)
    chance = -math.expm1(-2 * pairs * ratio / len(unique))
    expected = chance * len(unique)
    deviation = math.sqrt(expected * (1 - chance) * (1 + 2 * ratio))
    return bool(np.isin(unique, new).sum() > expected + DEVIATIONS * deviation)


def _counts_agree(old: Indices, new: Indices) -> bool:
    """Whether the values' counts differ less than those of two independent samples, by a χ² test's lower tail."""
    _, values, totals = np.unique(np.append(old, new), return_inverse=True, return_counts=True)
    counts = np.bincount(values[: len(old)], minlength=len(totals))[totals > 1]
    totals, share = totals[totals > 1], len(old) / (len(old) + len(new))
    if len(totals) < 2:
        return False
    # The second term has a mean of 0. It takes out the skew that small counts have where the samples' sizes differ.
    excess = counts - share * totals
    dispersion = np.mean((excess**2 - (1 - 2 * share) * excess) / (totals * share * (1 - share)))
    dispersion = float(np.clip(dispersion, 1 / totals.sum(), 1))
    # This is Chernoff's bound.
    return (len(totals) - 1) / 2 * (math.log(dispersion) + 1 - dispersion) < math.log(IMPROBABLE)


def _places_of(keys: Indices, among: Indices) -> Indices:
    """The first place that has each key, or NOWHERE."""
    values, firsts = np.unique(among, return_index=True)
    return np.where(np.isin(keys, values), np.append(firsts, NOWHERE)[np.searchsorted(values, keys)], NOWHERE)


def _numbered(keys: Indices, roles: Indices | None = None) -> Indices:
    """Make equal keys differ, by numbering them in the order of their roles."""
    return keys + (ranks_within(keys, np.arange(len(keys)) if roles is None else roles) << 35)


def _not_found(run: RowDigests, places: Indices) -> Indices:
    return np.setdiff1d(np.arange(len(run.roles)), places)


def _roles_at(run: RowDigests, places: Indices) -> Indices:
    return np.append(run.roles, NEW)[places]
