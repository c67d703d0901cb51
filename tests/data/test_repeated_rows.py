"""Trained rows stay out of the test figures, and new rows stay in, where many synthetic rows have equal values."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.data.row_matching import NEW, RowDigests, match
from fedminimax.data.splitting import TEST, TRAIN
from tests.support import build

QUICK = {"rounds": 1, "local_steps": 1, "clients": 2, "model": "linear", "device": "cpu", "charts": False}
# The run has the first 600 people, and every fifth of them tests.
PEOPLE = np.arange(900)
ROLES = np.select([PEOPLE >= 600, PEOPLE % 5 == 0], [NEW, TEST], TRAIN)
OLD, FRESH, TRAINED, TESTED = PEOPLE[:600], PEOPLE[600:], PEOPLE[ROLES == TRAIN], PEOPLE[ROLES == TEST]


def shuffled(people):
    return np.random.RandomState(1).permutation(people)


def population(kinds):
    """Each person's digests, of inputs that have so many values and of a label."""
    random = np.random.RandomState(0)
    return random.randint(-(2**62), 2**62, kinds)[random.randint(kinds, size=900)], random.randint(2, size=900)


def found_among(people, kinds, run=OLD, relabelled=0):
    inputs, labels = population(kinds)
    rows = RowDigests(inputs[people], labels[people] + relabelled, np.zeros_like(people))
    return match(RowDigests(inputs[run], labels[run], ROLES[run]), rows)


@pytest.mark.parametrize("kinds", [8, 60, 1500])
@pytest.mark.parametrize(
    "people",
    [PEOPLE[:601], PEOPLE, np.append(FRESH, OLD), OLD[200:500], TRAINED[:240], np.append(TRAINED, FRESH)],
    ids=["one more", "grown", "grown at the top", "a slice", "training rows", "training rows and new ones"],
)
def test_rows_in_the_order_of_the_run_are_known_one_by_one(people, kinds):
    found = found_among(people, kinds)
    assert np.array_equal(found.roles < TEST, ROLES[people] < TEST)
    assert not found.is_guessed.any()


@pytest.mark.parametrize("kinds", [60, 1500])
@pytest.mark.parametrize("people", [PEOPLE[:601], PEOPLE, TRAINED[:240]], ids=["one more", "grown", "training rows"])
def test_without_that_order_the_rows_that_remain_have_the_values_of_the_unseen_ones(people, kinds):
    people, (inputs, labels) = shuffled(people), population(kinds)
    found, values = found_among(people, kinds), (inputs + labels)[people]
    assert sorted(values[found.roles >= TEST]) == sorted(values[ROLES[people] >= TEST])
    assert found.is_guessed[found.roles < TEST].all()


def test_rows_are_found_though_their_labels_are_others():
    assert (found_among(shuffled(PEOPLE), 1500, relabelled=2).roles < TEST).sum() == len(TRAINED)


@pytest.mark.parametrize("kinds", [2, 8, 60, 1500])
def test_unseen_rows_all_stay_in_any_order(kinds):
    inputs, _ = population(kinds)
    old_sorted, fresh_sorted = (people[np.argsort(inputs[people], kind="stable")] for people in (OLD, FRESH))
    for run, people in ((OLD, FRESH), (old_sorted, fresh_sorted), (OLD, TESTED), (OLD, shuffled(TESTED))):
        assert (found_among(people, kinds, run).roles >= TEST).all()


@pytest.fixture
def first():
    """A run on old.csv, of five questions that are answered with yes or no. Gives the rows that it tested on."""
    answers = pl.DataFrame(np.random.RandomState(0).choice(["yes", "no"], (900, 6)))
    for name, people in {"old": OLD, "fresh": FRESH, "grown": PEOPLE, "shuffled": shuffled(PEOPLE[:601])}.items():
        answers[people].write_csv(f"{name}.csv")
    train(Config(**QUICK, dataset="old.csv", out="first"))
    return json.loads(Path("first/report.json").read_text())["test"]


def evaluated(file):
    assert main(["evaluate", "first", file, "--resamples", "100"]) == 0
    evaluation = json.loads(Path("evaluation/evaluation.json").read_text())
    return evaluation["figures"][0]["rows"], " ".join(evaluation["warnings"])


def test_evaluate_says_what_it_knows_of_the_rows(first):
    learnt = 600 - first["rows"]
    rows, said = evaluated("grown.csv")
    assert rows == 900 - learnt
    assert said.endswith(f"first has learnt from {learnt} of these 900 rows, so those are left out.")
    rows, said = evaluated("shuffled.csv")
    assert rows == 601 - learnt
    assert f"rows with the values of {learnt} of these 601 rows" in said
    rows, said = evaluated("fresh.csv")
    assert rows == 300
    assert "cannot be told" in said


def test_a_run_from_it_tests_on_no_trained_row(first):
    def test_rows(**settings):
        return build(**QUICK, init="first", **settings).task.dataset.test

    own = test_rows(dataset="fresh.csv", test_data="old.csv")
    assert own.values.equal(build(**QUICK, init="first", dataset="old.csv").task.dataset.test.values)
    assert len(own) == first["rows"]
    assert len(test_rows(dataset="old.csv", test_data="fresh.csv")) == 300
    with pytest.raises(InputError, match="that --folds tests on"):
        test_rows(dataset="grown.csv", folds=2)


def test_arrays_are_recorded_in_their_order_too():
    random = np.random.RandomState(0)
    x, y = random.randint(2, size=(900, 2)).astype(np.float32), random.randint(2, size=900)
    np.savez("old.npz", x=x[:600], y=y[:600])
    np.savez("grown.npz", x=x, y=y)
    train(Config(**QUICK, dataset="old.npz", validation_share=0.1, out="first"))
    tested = build(**QUICK, dataset="old.npz").task.dataset.test
    assert evaluated("grown.npz")[0] == 300 + len(tested)
    now_tested = build(**QUICK, dataset="grown.npz", init="first").task.dataset.test
    assert set(now_tested.places[now_tested.places < 600]) == set(tested.places)


def test_test_rows_in_another_order_are_not_taken_for_trained_rows_of_equal_values():
    """Stretches at both ends are in the run's order, and the rows between them are not."""
    people = np.concatenate([TESTED[:20], shuffled(TESTED[20:-20]), TESTED[-20:]])
    assert (found_among(people, kinds=1500).roles == TEST).all()
