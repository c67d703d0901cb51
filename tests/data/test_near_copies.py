"""A trained row is known again after an export has changed its last digits, and a new row is not taken for one.

The rows are synthetic.
"""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.data.near_copies import originals_of
from fedminimax.data.row_matching import RowDigests
from fedminimax.data.seen_rows import SeenRows, sketched
from fedminimax.data.splitting import TEST, TRAIN
from tests.support import build

RUN = {"dataset": "rows.csv", "label": "ill", "rounds": 1, "clients": 2, "model": "linear", "charts": False}
EXPORTS = {
    "four decimals": lambda column: column.round(4),
    "two decimals": lambda column: column.round(2),
    "single precision": lambda column: column.cast(pl.Float32).cast(pl.Float64),
}


def patients(rows):
    rng = np.random.RandomState(0)
    numbers = {"dose": rng.normal(5, 2, rows), "income": rng.lognormal(2, 0.5, rows), "age": rng.randint(20, 80, rows)}
    return pl.DataFrame(numbers | {"ward": rng.choice(["a", "b", "c"], rows), "ill": rng.choice(["yes", "no"], rows)})


def draws(seed, rows, numbers):
    """Some numbers, and two inputs of two values each."""
    rng = np.random.RandomState(seed)
    return torch.tensor(np.hstack([rng.normal(size=(rows, numbers)), rng.randint(2, size=(rows, 2))])).float()


def original_digests(old, new):
    return originals_of(new, old, np.zeros(len(old.digests), int)).digests


@pytest.mark.parametrize("export", EXPORTS)
def test_no_rounded_row_that_was_trained_on_is_tested_on(export):
    table = patients(800)
    table[:600].write_csv("rows.csv")
    unseen = {*build(**RUN).task.dataset.test.places.tolist(), *range(600, 800)}
    train(Config(**RUN, out="first"))

    order = np.random.RandomState(1).permutation(800)
    table[order].with_columns(EXPORTS[export](pl.col("dose", "income"))).write_csv("rows.csv")
    tested = order[build(**RUN, init="first").task.dataset.test.places]
    assert set(tested.tolist()) <= unseen
    assert main(["evaluate", "first", "rows.csv", "--resamples", "100"]) == 0
    assert json.loads(Path("evaluation/evaluation.json").read_text())["figures"][0]["rows"] == len(unseen)


@pytest.mark.parametrize("numbers", [1, 2, 30])
@pytest.mark.parametrize("seed", range(5))
def test_independent_rows_are_no_copies_however_densely_they_lie(numbers, seed):
    old, new = (sketched(draws(2 * seed + each, 3000, numbers)) for each in (0, 1))
    assert np.array_equal(original_digests(old, new), new.digests)


def test_rows_that_lie_closer_than_their_rounding_are_known_by_their_order():
    old, later = draws(0, 3000, numbers=1), draws(1, 500, numbers=1)
    rows = sketched(torch.cat([old, later]).round(decimals=2))
    assert np.array_equal(original_digests(sketched(old), rows), np.append(sketched(old).digests, rows.digests[3000:]))


def test_a_trained_row_that_rounding_has_brought_nearer_to_a_test_row_is_not_tested_on():
    """Each of the first 100 rows is a test row, and the trained row beside it rounds to the same numbers."""
    old = draws(0, 1000, numbers=3)
    old[:100] = old[:100].round(decimals=2) + 0.001
    old[100:200] = old[:100] + 0.002
    roles = np.where(np.arange(1000) < 100, TEST, TRAIN)
    digests, sketches = sketched(old)
    run = SeenRows(digests, np.zeros_like(digests), roles, (5,), None, sketches=sketches)
    digests, sketches = sketched(old.flip(0).round(decimals=2))
    found = run.find(RowDigests(digests, np.zeros_like(digests), np.full(1000, TEST)), sketches, None)
    assert (found.rows.roles[::-1][100:] == TRAIN).all()


@pytest.mark.parametrize("rows", [300, 2500])
def test_independent_rows_on_a_grid_are_no_copies(rows):
    """Ages in whole months, in a few small wards. A row often lies one month from another and far from the next."""

    def children(seed, count):
        rng = np.random.RandomState(seed)
        months, flags = rng.exponential(40, (count, 1)).round(), rng.random_sample((count, 5)) < 0.15
        return sketched(torch.tensor(np.hstack([months / 30, flags])).float())

    for seed in range(30):
        old, new = children(2 * seed, rows), children(2 * seed + 1, 1500)
        assert np.array_equal(original_digests(old, new), new.digests)


def test_a_coarse_rounding_is_known_by_the_order_and_two_sorted_samples_are_not_taken_for_each_other():
    old = draws(0, 3000, numbers=2)
    assert np.array_equal(original_digests(sketched(old), sketched(old.round(decimals=1))), sketched(old).digests)
    first, second = (sketched(draws(seed, 3000, numbers=1)[:, :1].sort(0).values) for seed in (1, 2))
    assert np.array_equal(original_digests(first, second), second.digests)
