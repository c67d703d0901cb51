"""Which rows train, validate and test. No choice here depends on `--seed`."""

import zlib
from dataclasses import replace
from decimal import ROUND_DOWN, Context
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.dataset import SPLIT_SEED, TEST_SHARE, UNLABELLED, Dataset, Indices, Samples
from fedminimax.data.specs import SplitSpec
from fedminimax.errors import InputError

UNUSED, TRAIN, VALIDATION, TEST = range(-1, 3)
MOST_FOLDS = 1000
Names = NDArray[Any] | None


def roles(spec: SplitSpec, labels: Indices, owners: Names, groups: Names, given: Indices | None = None) -> Indices:
    """Each row's role: a fifth, or `--fold`, tests, and `--validation-share` of the rest validates.

    Both are stratified by client and label, and a group's rows stay together. `given` is the data's own split, which
    gains validation rows only if it has none.
    """
    labels = labels * spec.stratified
    if given is None and isinstance(spec.folds, int):
        places = _places(labels, owners, groups, salt=0)
        testing = (places * spec.folds).astype(int) == max(spec.fold, 1) - 1 if spec.folds else places < TEST_SHARE
        given = np.where(testing, TEST, TRAIN)
    elif given is None:
        given = _one_client_out(max(spec.fold, 1), owners, groups)
    result = given.copy()
    if spec.validation_share and VALIDATION not in given:
        rest = np.flatnonzero(given == TRAIN)
        owners, groups = (None if names is None else names[rest] for names in (owners, groups))
        places = _places(labels[rest], owners, groups, salt=1)
        result[rest[(places < spec.validation_share) & ~_last_of_its_client(places, owners)]] = VALIDATION
    return result


def resplit(dataset: Dataset, spec: SplitSpec) -> Dataset:
    """Apply `--folds` and `--validation-share` to data that came as training and test rows."""
    if not (spec.folds or spec.validation_share):
        return dataset
    if dataset.validation:
        spec = replace(spec, validation_share=0)
    # The data's own test set is never trained on, so folds leave it out.
    rows = Samples.joined(dataset.train, dataset.test) if spec.folds and not dataset.own_test else dataset.train
    given = None if spec.folds else np.full(len(rows), TRAIN)
    assigned = roles(spec, rows.strata, rows.owners, rows.groups, given)
    assigned[rows.strata == UNLABELLED] = TRAIN
    train, validation, test = by_role(rows, assigned)
    validation = dataset.validation or validation
    return replace(dataset, train=train, validation=validation, test=test if spec.folds else dataset.test)


def by_role(rows: Samples, assigned: Indices) -> tuple[Samples, Samples | None, Samples]:
    train, validation, test = (rows.select(np.flatnonzero(assigned == role)) for role in (TRAIN, VALIDATION, TEST))
    return train, validation or None, test


def check_parts(dataset: Dataset, spec: SplitSpec) -> None:
    for part, samples in (("train on", dataset.train), ("test on", dataset.test)):
        if not len(samples):
            fix = "Add rows, or lower --folds" if spec.folds else "Add rows"
            raise InputError(f"the split leaves no row to {part}. {fix}.")


def kept_at_ratio(imratio: float, labels: Indices, owners: Names, positive: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The training rows that stay under `--imratio`. Every class and client loses the same share of its positives."""
    wanted = round((~positive).sum() * imratio / (1 - imratio))
    if not 1 <= wanted <= positive.sum():
        # It is rounded down, since a share above the data's own would be refused again.
        most = Context(prec=3, rounding=ROUND_DOWN).create_decimal_from_float(float(positive.mean()))
        raise InputError(
            f"--imratio {imratio:g} takes {wanted:,} positive training rows, and there are {positive.sum():,} "
            f"({positive.mean():.1%}). It only removes positives: give a share from {1 / ((~positive).sum() + 1):.2g} "
            f"to {most}."
        )
    kept = ~positive
    kept[thinning_order(labels, owners, positive)[:wanted]] = True
    return kept


def thinning_order(labels: Indices, owners: Names, positive: NDArray[np.bool_]) -> Indices:
    """The positive rows, such that any first few are spread evenly over classes and clients."""
    places = _places(labels, owners, None, salt=2)
    if owners is not None:
        # A client without negatives would otherwise vanish.
        places[_last_of_its_client(places, owners) & ~np.isin(owners, owners[~positive])] = -1
    rows = np.flatnonzero(positive)
    return rows[np.argsort(places[rows], kind="stable")]


def places_for_folds(labels: Indices, owners: Names, groups: Names) -> NDArray[np.float64]:
    """A place in [0, 1) for each training row, which has nothing to do with its place in the split."""
    return _places(labels - UNLABELLED, owners, groups, salt=3)


def _one_client_out(fold: int, owners: Names, groups: Names) -> Indices:
    """The client tests. Its groups' rows at other clients are not used, since the model would know those patients."""
    names = np.unique(owners) if owners is not None else np.array([])
    if owners is None or not 2 <= len(names) <= MOST_FOLDS:
        raise InputError(
            f"--folds clients needs data that names 2 to {MOST_FOLDS:,} clients, and this names {len(names):,}. Give "
            "--client-column, a folder of tables or an .npz with `client`; or a number of folds."
        )
    if fold > len(names):
        raise InputError(f"--fold {fold} is more than the {len(names)} clients. Lower it.")
    testing = owners == names[fold - 1]
    known = testing if groups is None else np.isin(groups, groups[testing])
    if emptied := [str(name) for name in np.setdiff1d(names, owners[testing | ~known])]:
        raise InputError(
            f"every group at {emptied[0]} is also at {names[fold - 1]}, so one cannot validate the other. If each "
            "client numbers its groups by itself, put the client's name into --group-column's values."
        )
    return np.where(testing, TEST, np.where(known, UNUSED, TRAIN))


def _places(labels: Indices, owners: Names, groups: Names, salt: int) -> NDArray[np.float64]:
    """A place in [0, 1) for each row, evenly spaced within each client's class.

    A client's places depend on its own rows alone, so a site can split its data without hearing from the others.
    """
    if groups is not None:
        # A group stands for its rarest label, so that rare classes reach every part.
        rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
        _, firsts, members = np.unique(groups[rarest_first], return_index=True, return_inverse=True)
        leaders, places = rarest_first[firsts], np.empty(len(labels))
        places[rarest_first] = _places(labels[leaders], None if owners is None else owners[leaders], None, salt)[
            members
        ]
        return places
    names, clients = np.unique(np.zeros(len(labels), int) if owners is None else owners, return_inverse=True)
    seeds = np.array([zlib.crc32(str(name).encode(), SPLIT_SEED + salt) for name in names], dtype=np.uint64)
    numbers = ranks_within(clients, np.arange(len(labels))).astype(np.uint64)
    keys = _scrambled((seeds[clients] << np.uint64(32)) + numbers)
    strata = np.unique(clients * (labels.max(initial=0) + 1) + labels, return_inverse=True)[1]
    # A random offset keeps the shares right on average where a stratum has only a row or two.
    ranks, offsets = ranks_within(strata, keys), np.empty(strata.max(initial=0) + 1)
    offsets[strata[ranks == 0]] = (_scrambled(keys[ranks == 0]) >> np.uint64(32)) / 2**32
    return (ranks + offsets[strata]) / np.bincount(strata)[strata]


def ranks_within(sets: Indices, keys: NDArray[Any]) -> Indices:
    """Each row's rank by key within its set."""
    order, ranks = np.lexsort((keys, sets)), np.empty(len(sets), dtype=np.int64)
    ranks[order] = np.arange(len(sets)) - np.searchsorted(sets[order], sets[order])
    return ranks


def _scrambled(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser. Unlike a library's shuffle, it is the same in every installation."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return keys


def _last_of_its_client(places: NDArray[np.float64], owners: Names) -> NDArray[np.bool_]:
    """Marks the rows that stay, so that every client has something to train on."""
    clients = np.zeros(len(places), int) if owners is None else np.unique(owners, return_inverse=True)[1]
    highest = np.zeros(clients.max(initial=0) + 1)
    np.maximum.at(highest, clients, places)
    return places == highest[clients]
