"""--scaling robust, on synthetic columns."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import zscore

from fedminimax.data.summaries.histogram import Histogram
from tests.data.tabular.support import encoded, encoded_by, read, seconds, write

ROWS = 600


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def trained(values, name="x", files=1, **settings):
    """All the values train, in order. Each file ends with two of them again, to test on."""
    for number, part in enumerate(np.array_split(np.array(values, object), files)):
        cells, split = [*part, *part[:2]], ["train"] * len(part) + ["test"] * 2
        columns = {name: cells, "split": split, "y": [row % 2 for row in range(len(cells))]}
        path = write(columns, f"sites/{number}.csv")
    return read(path if files == 1 else "sites", split_column="split", validation_share=0, **settings)


def inputs_for(values, dataset, name="x"):
    return encoded(write({name: values, "y": [0] * len(values)}, "new.csv"), dataset)[1].numpy()


def moments_from(start, days, rng, step=1):
    return [start + timedelta(seconds=int(each) * step) for each in rng.integers(days * 86_400 // step, size=ROWS)]


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.normal(-1, 3, ROWS),
        lambda rng: rng.normal(1e9, 1, ROWS),
        lambda rng: rng.random(ROWS),
        lambda rng: rng.integers(18, 90, ROWS),
        lambda rng: rng.choice(2, ROWS, p=[0.9, 0.1]),
        lambda rng: rng.choice(4, ROWS, p=[0.7, 0.1, 0.1, 0.1]),
    ],
    ids=["normal", "large mean", "uniform", "ages", "0 and 1", "grades"],
)
def test_a_well_behaved_column_is_standardised(draw, files, rng):
    dataset = trained(values := draw(rng), files=files)
    np.testing.assert_allclose(dataset.train.values, zscore(values)[:, None], atol=1e-5)
    assert not dataset.warnings


@pytest.mark.parametrize(("files", "place"), [(1, "0.csv, line 252"), (3, "1.csv, line 52")])
def test_a_wild_cell_is_named_and_leaves_the_others_as_they_were(files, place, rng):
    values = rng.normal(250, 50, ROWS)
    values[250] = 999_999
    dataset = trained(values, files=files)
    found = dataset.train.values.numpy()[:, 0]
    # Its row is counted as one more of the largest bin.
    np.testing.assert_allclose(np.delete(found, 250), zscore(np.delete(values, 250)), atol=2 / ROWS)
    assert found[250] == 6
    (warning,) = dataset.warnings
    assert warning.startswith(f"{place}, column 'x': '999999.0' lies far")


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize(
    "shares",
    [{999_999: 0.04}, {-999: 0.33}, {-999: 0.05, 999: 0.33}, {999_999: 0.6}, {0: 0.8}, {-1: 0.95}, {250: 0.9}],
    ids=str,
)
def test_sentinels_and_spikes_are_flagged_and_the_rest_is_scaled_without_them(shares, files, rng):
    values, places = rng.normal(250, 30, ROWS), np.arange(ROWS) % 100 / 100
    for value, end in reversed(list(zip(shares, np.cumsum(list(shares.values())), strict=True))):
        values[places < end] = value
    flags = values[:, None] == list(shares)
    levels = np.zeros(ROWS)
    levels[~flags.any(1)] = zscore(values[~flags.any(1)])
    dataset = trained(values, files=files)
    np.testing.assert_allclose(dataset.train.values, np.column_stack([levels, flags]), atol=1e-5)
    assert not dataset.warnings


def test_rare_grades_stay_apart_within_the_limit():
    found = inputs_for([0, 1, 2], trained([0] * 1990 + [1] * 5 + [2] * 5))[:, 0]
    np.testing.assert_allclose(found, 6 * (np.arange(3) - 15 / 2000) / (2 - 15 / 2000), atol=1e-5)


@pytest.mark.parametrize("files", [1, 3])
@pytest.mark.parametrize("unit", [1e-6, 1, -1e6])
def test_a_heavy_tail_is_as_if_logged_and_is_no_wild_cell(unit, files, rng):
    logs = rng.normal(3, 1.9, ROWS)
    dataset = trained(unit * np.exp(logs), files=files)
    assert np.abs(dataset.train.values.numpy()[:, 0] - np.sign(unit) * zscore(logs)).mean() < 0.05
    assert "x (log)" in dataset.description
    assert not dataset.warnings
    assert inputs_for([-1e99, 1e99], dataset).tolist() == [[-6], [6]]


@pytest.mark.parametrize(
    ("days", "step", "cycles"),
    [(5, 1, "hour"), (365, 1, "hour and weekday"), (365, 86_400, "weekday"), (1500, 86_400, "weekday and season")],
)
def test_the_dates_of_events_give_the_cycles_that_training_saw_twice(days, step, cycles, rng):
    moments = moments_from(datetime(2020, 1, 1), days, rng, step)
    dataset = trained(moments)
    assert f"x (also {cycles})" in dataset.description
    # 208 weeks and 4 years differ by 5 days, which turn the season by 0.086.
    later = inputs_for([moment + timedelta(weeks=208) for moment in moments], dataset)
    np.testing.assert_allclose(later[:, 1:], dataset.train.values[:, 1:], atol=0.09 if "season" in cycles else 1e-5)


@pytest.mark.parametrize(("name", "years"), [("dateOfBirth", 4), ("naissance", 60)])
def test_a_date_of_birth_keeps_its_level(name, years, rng):
    moments = moments_from(datetime(1945, 1, 1), 365 * years, rng, 86_400)
    expected = zscore(list(map(seconds, moments)))
    np.testing.assert_allclose(trained(moments, name).train.values, expected[:, None], atol=1e-5)


def test_a_stand_in_date_is_flagged_and_a_busy_day_is_not(rng):
    moments = moments_from(datetime(2024, 1, 1), 300, rng, 86_400)
    dataset = trained([*moments, *[datetime(9999, 12, 31)] * 200, *[datetime(2024, 11, 29)] * 400])
    assert "x (also weekday; 9999-12-31 flagged)" in dataset.description


@pytest.mark.parametrize("fewest", [2, 5, 40])
def test_no_bin_rests_on_few_rows_and_bins_add_up_to_the_pooled_moments(fewest, rng):
    sites = [rng.normal(0, 5, 100), rng.lognormal(0, 1, 200).round(1), np.append(np.zeros(90), rng.random(45))]
    bins = [each for site in sites for each in Histogram.of(site, fewest).bins()]
    assert min(each.rows for each in bins) >= fewest
    whole, pooled = Histogram.added(bins), np.concatenate(sites)
    assert whole.moments() == pytest.approx((pooled.mean(), pooled.std()))
    assert whole.bins() == Histogram.added(reversed(bins)).bins()


def test_a_lone_value_beside_a_repeated_one_cannot_be_worked_out():
    assert Histogram.of(np.array([130.0] * 50 + [137.25]), 5).bins() == [(50, 130, 0)]


def test_the_model_holds_nothing_of_fewer_rows_than_asked(rng):
    columns = {"assay": ["48213.7"] * 3 + [""] * 97, "dose": [137.25] * 3 + [0] * 97, "age": rng.normal(size=100)}
    path = write(columns | {"group": ["rare"] * 4 + ["a", "b"] * 48, "y": [0, 1] * 50})
    dataset = read(path, test_data=write(columns | {"group": ["a"] * 100, "y": [0, 1] * 50}, "test.csv"))
    assert [(each["name"], each.get("values")) for each in dataset.encoding["columns"]] == [
        ("age", None),
        ("group", ["a", "b"]),
    ]
    assert "assay, dose (too rare; see --fewest-rows)" in dataset.description


def test_libsvm_features_are_treated_alike(rng):
    sparse, dense = rng.normal(9, 1, 100) * (np.arange(100) < 20), rng.normal(size=100)
    dense[30] = 1e6
    lines = [f"{row % 2} 1:{sparse[row]} 2:{dense[row]} 3:{int(row == 0)}" for row in range(100)]
    Path("a.libsvm").write_text("\n".join(["# synthetic", *lines, *lines[:2]]))
    dataset = read("a.libsvm", train_rows=100, validation_share=0)
    levels = [np.append(zscore(sparse[:20]), np.zeros(80)), np.insert(zscore(np.delete(dense, 30)), 30, 6)]
    np.testing.assert_allclose(dataset.train.values, np.column_stack([*levels, sparse == 0]), atol=1e-5)
    assert dataset.warnings[0].startswith("a.libsvm, line 32, feature 2: 1000000 lies far")


def test_an_encoding_of_format_2_keeps_its_meaning():
    saved = """{"kind": "table", "format": 2, "names": ["n", "h", "d", "y"], "header": true, "label": "y",
    "reading": {"missing": [], "delimiter": "comma", "decimal": "", "date_order": "", "text_encoding": "", "sheet": ""},
    "columns": [
        {"name": "n", "kind": "number", "flag_missing": true, "mean": 1, "scale": 2, "limit": 6, "knee": 0,
            "level": true, "cycles": [], "spikes": [-999, 0], "words_are_missing": false},
        {"name": "h", "kind": "number", "flag_missing": false, "mean": 1, "scale": 0.5, "limit": 6, "knee": 4,
            "level": true, "cycles": [], "spikes": [], "words_are_missing": false},
        {"name": "d", "kind": "date", "flag_missing": false, "mean": 0, "scale": 1, "limit": 6, "knee": 0,
            "level": false, "cycles": [86400], "spikes": [0], "words_are_missing": false}]}"""
    Path("new.csv").write_text(
        "n,h,d\n5,3,2024-05-01 06:00\n-999,0,1969-12-31 18:00\n,-1e9,1970-01-01\n99,,2030-01-01\n"
    )
    expected = [
        [2, 0, 0, 0, 2 * np.log(2) - 2, 1, 0, 0],  # asinh(3/4) is ln 2.
        [0, 1, 0, 0, -2, -1, 0, 0],
        [0, 0, 0, 1, -6, 0, 0, 1],
        [6, 0, 0, 0, 0, 0, 1, 0],
    ]
    np.testing.assert_allclose(encoded_by(json.loads(saved), "new.csv")[1], expected, atol=1e-6)

    saved = """{"kind": "libsvm", "format": 2, "first": 1, "last": 3, "indices": [1, 3], "limit": 6,
    "mean": [1, 0], "scale": [2, 1], "knee": [0, 4], "spikes": [[0], [9]]}"""
    Path("new.libsvm").write_text("1 1:99 3:3\n0 3:9\n")
    found = encoded_by(json.loads(saved), "new.libsvm")[1]
    np.testing.assert_allclose(found, [[6, np.log(2), 0, 0], [0, 0, 1, 1]], atol=1e-6)
