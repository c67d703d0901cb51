"""With --group-column, a run's intervals and verdicts go by the groups. The patients are synthetic."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from tests.support import build

COPIES = 16


def write_patients(path, copies, patients=300, seed=0):
    """Each patient's row comes so many times."""
    rng, number = np.random.default_rng(seed), np.arange(patients)
    level = rng.normal(size=patients)
    columns = {
        "patient": number,
        "site": number % 2,
        "split": np.where(number < patients / 2, "train", "test"),
        "day": number // 30,
        "level": level,
        "stage": number % 5 // 3 * (1 + number % 2),
        "other": (level + 2 * rng.normal(size=patients) > 0).astype(int),
        "sick": (level + rng.normal(size=patients) > 0).astype(int),
    }
    pl.DataFrame(columns)[number.repeat(copies)].write_csv(path)
    return path


def report(copies, **settings):
    settings = {"label": "sick", "split_column": "split", "client_column": "site", "rounds": 3} | settings
    dataset = write_patients(f"{copies}.csv", copies)
    settings |= {"dataset": dataset, "group_column": "patient", "model": "linear", "out": f"run-{copies}"}
    return json.loads((train(Config(**settings)).folder / "report.json").read_text())


def widths(node):
    """Those of all the intervals in a report, on the logit scale and in units of the AUC."""
    if not isinstance(node, dict):
        return []
    if node.get("auc_interval"):
        low, high = np.log(np.divide(node["auc_interval"], np.subtract(1, node["auc_interval"])))
        auc, positives, negatives = node["auc"], node["positives"] / COPIES, (node["rows"] - node["positives"]) / COPIES
        # The standard error of Hanley and McNeil (1982), for one row of each patient.
        spread = (positives - 1) * (auc / (2 - auc) - auc**2) + (negatives - 1) * (2 * auc**2 / (1 + auc) - auc**2)
        error = np.sqrt((auc * (1 - auc) + spread) / (positives * negatives))
        return [(high - low) * auc * (1 - auc) / (2 * 1.96 * error)]
    return [width for child in node.values() for width in widths(child)]


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({"task": "auc"}, 3),
        ({"task": "fair"}, 3),
        ({"task": "classify", "label": "sick,other"}, 6),
        ({"task": "auc", "split_column": "", "time_column": "day", "drop_columns": ["split"]}, 5),
    ],
)
def test_copies_of_a_patients_row_narrow_no_interval(settings, count):
    """Over rows, each would be a quarter as wide."""
    found = widths(report(COPIES, **settings))
    assert len(found) == count
    assert all(0.6 < width < 1.5 for width in found), found


def test_the_interval_is_about_that_of_evaluate():
    test = report(COPIES)["test"]
    pl.read_csv(f"{COPIES}.csv").filter(split="test").write_csv("test.csv")
    assert main(["evaluate", f"run-{COPIES}", "test.csv", "--out", "judged"]) == 0
    figures = json.loads(Path("judged/evaluation.json").read_text())["figures"][0]
    assert test["auc_interval"] == pytest.approx([figures["auc_low"], figures["auc_high"]], abs=0.015)


def test_beating_the_commonest_class_takes_a_standard_error_over_patients():
    """Of 150 test patients 60% are of stage 0, with a standard error of 0.04. Over their rows it is 0.01."""
    dataset = write_patients("rows.csv", COPIES)
    task = build(task="classify", dataset=dataset, label="stage", split_column="split", group_column="patient").task
    assert "commonest class" in task.against_majority({"accuracy": 0.63})
    assert not task.against_majority({"accuracy": 0.65})


def test_a_private_runs_noisy_counts_give_groups_no_interval():
    dataset = write_patients("rows.csv", COPIES, patients=600)
    settings = {"label": "sick", "split_column": "split", "group_column": "patient", "model": "linear", "clients": 2}
    train(Config(dataset=dataset, dp="example", epsilon=100, privacy_seed="a", rounds=2, out="run", **settings))
    shared, exact = (json.loads(Path(each, "report.json").read_text())["test"] for each in ("run", "run/private"))
    assert shared["auc"] is not None
    assert shared["auc_interval"] is None
    assert widths(exact)[0] > 0.6


def test_test_rows_without_the_column_are_named():
    pl.read_csv(write_patients("rows.csv", 2)).drop("patient").write_csv("later.csv")
    task = build(dataset="rows.csv", test_data="later.csv", group_column="patient").task
    assert "later.csv has no column 'patient', so its rows count as independent." in task.warnings
