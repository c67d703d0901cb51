"""The noisy statistics and figures: that the noise is as accounted for, and that they are still of use."""

import math
import re

import dp_accounting
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fedminimax import Config
from fedminimax.data.noisy_labels import apportioned
from fedminimax.data.summaries.tallies import SQUARED_LENGTH, Tally
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.privacy.secret import Secret
from fedminimax.statistics.scores import COARSE
from fedminimax.statistics.sums import NoisySums
from fedminimax.tasks.evaluator import Evaluator, LocalRows, NoisyRelease, all_statistics
from fedminimax.training.build import read_data
from tests.privacy.planted import patients
from tests.support import build, play, write_clients

PRIVATE = {"dp": "example", "epsilon": 3, "privacy_seed": 1}
CELLS = st.tuples(*[st.one_of(st.just(math.nan), st.floats(-1e90, 1e90))] * 2, st.sampled_from([None, "word"]))


@given(CELLS)
def test_no_cell_has_a_longer_part_in_a_tally_than_the_noise_allows_for(cell):
    number, date, word = cell
    silent = Mechanism(Secret("1"), deviation=0, threshold_delta=1e-3)
    tally = Tally.of("x", np.array([number]), np.array([date]), pl.Series([word], dtype=pl.String), np.ones(1), silent)
    assert tally.sums[0].sum() == 1
    assert np.square(tally.sums).sum() + (math.isnan(number) and math.isnan(date)) <= SQUARED_LENGTH + 1e-9


@pytest.mark.parametrize("kind", ["csv", "libsvm", "npz"])
@pytest.mark.parametrize(("dp", "sensitivity"), [("example", 1), ("client", 2)])
def test_the_statistics_together_cost_their_epsilon_and_the_training_the_rest(kind, dp, sensitivity, monkeypatch):
    table = patients(6000, planted=False).select("age", "dose", ill=(pl.col("ill") == "yes").cast(int))
    table.write_csv("rows.csv")
    table.select(pl.format("{} 1:{} 2:1", "ill", "age")).write_csv("rows.libsvm", include_header=False)
    np.savez("rows.npz", x=table["age"], y=table["ill"])
    deviations, noisy = {}, Mechanism.noisy
    monkeypatch.setattr(
        Mechanism, "noisy", lambda m, name, x: deviations.update({name: m.deviation}) or noisy(m, name, x)
    )
    settings = {"dataset": f"rows.{kind}", "clients": 1000, "clients_per_round": 1000, "rounds": 2, "local_steps": 1}
    parts = build(**PRIVATE | {"dp": dp}, **settings, statistics_epsilon=1, model="linear", batch_size=10)
    # A column's sums and its words share a cell's squared length.
    lengths = {name: 1 if name.split()[0] in ("labels", "indices") else 0 if " " in name else 2 for name in deviations}
    multiplier = sum(lengths[name] / deviations[name] ** 2 for name in deviations) ** -0.5 / sensitivity
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    assert accountant.compose(dp_accounting.GaussianDpEvent(multiplier)).get_epsilon(9e-7) == pytest.approx(1, abs=0.01)
    accountant.compose(dp_accounting.GaussianDpEvent(parts.server.budget.multiplier(0)), 2)
    assert accountant.get_epsilon(9e-7) == pytest.approx(3, abs=0.01)


def test_a_value_of_one_row_passes_the_threshold_as_rarely_as_its_delta_says():
    mechanism = Mechanism(Secret("1"), deviation=3, threshold_delta=0.01)
    passed = mechanism.common("x", dict.fromkeys(map(str, range(100_000)), 1.0), most_values=1)
    assert len(passed) == pytest.approx(1000, rel=0.1)


def test_the_noisy_encoding_of_a_large_table_is_near_the_exact_one():
    rng, rows = np.random.default_rng(0), 30_000
    columns = {
        "temperature": rng.normal(37, 1.5, rows),
        "cost": rng.lognormal(5, 2, rows),
        "days": np.where(rng.random(rows) < 0.6, -1, rng.integers(30, 400, rows)),
        "gap": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(0, 1e-3, rows)),
        "seen": np.datetime_as_string((1.6e9 + rng.integers(1e8, size=rows)).astype("datetime64[s]")),
        "born": np.datetime_as_string(rng.integers(-9000, 9000, rows).astype("datetime64[D]")),
        "ward": rng.choice(["a", "b", "c"], rows),
        "note": [f"text {row}" for row in range(rows)],
        "patient_id": np.arange(rows),
        "ill": rng.integers(2, size=rows),
    }
    pl.DataFrame(columns, nan_to_null=True).write_csv("rows.csv")
    exact, noisy = (read_data(Config(dataset="rows.csv", **more)).encoding["columns"] for more in ({}, PRIVATE))
    for ours, theirs in zip(noisy, exact, strict=True):
        for name in ("name", "kind", "values", "level", "cycles", "spikes"):
            assert ours.get(name) == theirs.get(name), (ours["name"], name)
        # Two deviations of noise earn a flag, so one whole column in 44 gets one too. No gaps may go without.
        assert ours["flag_missing"] >= theirs["flag_missing"], ours["name"]
        if ours.get("level") and ours["name"] != "cost":
            assert ours["mean"] == pytest.approx(theirs["mean"], abs=0.2 * theirs["scale"])
            assert ours["scale"] == pytest.approx(theirs["scale"], rel=0.3)
    assert noisy[1]["knee"]


def test_the_owner_is_told_what_the_noise_hides():
    table = patients(40, planted=False).select("age", "ward", "ill").with_row_index("serial_number")
    table.write_csv("rows.csv")
    warnings = " ".join(read_data(Config(dataset="rows.csv", **PRIVATE)).warnings)
    # The rows of a ward lie far below the threshold, whereas noise may look like a number's values.
    assert re.search("the privacy noise hides the values of ('age', )?'ward'", warnings)
    assert "--drop-columns serial_number" in warnings


@given(st.integers(0, 1000), st.lists(st.floats(-1e4, 1e4), min_size=1, max_size=6))
def test_apportioned_rows_add_up(rows, counts):
    whole = apportioned(rows, np.array(counts))
    assert whole.sum() == rows
    assert whole.min() >= (rows >= len(counts))


def release_of(task, logits, positive, rng):
    counts = COARSE.counts(BinaryScores(logits, positive)).flatten() + rng.normal(0, 2.2, 2 * COARSE.buckets)
    return Evaluator(task, NoisyRelease(task, {"test": counts, "validation": counts, "variance": np.array([2.2**2])}))


@pytest.mark.parametrize(("rows", "widest"), [(10_000, 0.05), (1000, 0.2)])
def test_the_noisy_aucs_interval_holds_the_true_one(rows, widest):
    task, rng = build(dataset=write_clients()).task, np.random.default_rng(0)
    true_auc, intervals = 0.5 * math.erfc(-1.6 / 2), []  # Of two normals whose means are 1.6 deviations apart.
    for _ in range(30):
        positive = rng.random(rows) < 0.15
        release = release_of(task, rng.normal(1.6 * positive - 1), positive, rng)
        intervals.append(release.report()["test"]["auc_interval"] or (0, 1))
    low, high = np.transpose(intervals)
    assert np.mean((low < true_auc) & (true_auc < high)) >= 0.85
    assert np.mean(high - low) < widest


@pytest.mark.parametrize(("rows", "spread"), [(60, 1), (10_000, 0.01)], ids=["few rows", "all in two buckets"])
def test_figures_that_would_mislead_are_undefined(rows, spread):
    task, rng = build(dataset=write_clients()).task, np.random.default_rng(0)
    positive = rng.random(rows) < 0.4
    release = release_of(task, spread * rng.normal(1.6 * positive + 1), positive, rng)
    assert math.isnan(release.evaluate_all().metrics["auc"])
    assert release.report()["test"]["positives"] is None


def test_numbers_among_a_columns_words_keep_their_inputs():
    grades = np.random.default_rng(0).choice(list("123abcd"), 6000)
    pl.DataFrame({"grade": grades, "ill": np.arange(6000) % 2}).write_csv("rows.csv")
    assert read_data(Config(dataset="rows.csv", **PRIVATE)).encoding["columns"][0]["values"] == list("123abcd")


@pytest.mark.parametrize("positive", [(), ("3", "8")])
def test_without_noise_the_released_figures_are_the_exact_ones(positive):
    parts = build(task="classify", positive=positive, rounds=20, partition="iid", model="linear")
    play(parts)
    task, held_out = parts.task, LocalRows(parts.task).held_out()
    sums = {**NoisySums(all_statistics(task)).before_noise(held_out), "variance": np.array([1e-18])}
    released = NoisyRelease(task, sums).evaluate_all().metrics
    assert released["accuracy"] == pytest.approx(Evaluator(task).evaluate_all().metrics["accuracy"])
    if positive:
        (scores,) = held_out.test.values["scores"]
        assert released["auc"] == pytest.approx(roc_auc_score(scores.positive, scores.logits), abs=0.005)
