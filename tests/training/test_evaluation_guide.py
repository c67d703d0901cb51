"""What the guide to evaluation promises, where no other test holds it. The rows are synthetic."""

import numpy as np
import pytest

from fedminimax import Config, Evaluation, train
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.runs.storage.resume import stored_settings
from tests.data.tabular.support import customers, write
from tests.support import build, status


def with_validation(rows, positives):
    columns = {
        "split": ["train"] * 100 + ["test"] * 20 + ["validation"] * rows,
        "x": np.random.default_rng(0).normal(size=120 + rows),
        "y": [0, 1] * 60 + [1] * positives + [0] * (rows - positives),
    }
    return {"dataset": write(columns), "split_column": "split", "model": "linear", "clients": 2}


@pytest.mark.parametrize(("rows", "positives", "chooses"), [(50, 20, True), (49, 20, False), (50, 19, False)])
def test_choosing_a_round_takes_fifty_validation_rows_and_twenty_of_the_rarer_class(rows, positives, chooses):
    assert build(**with_validation(rows, positives)).task.can_choose() == chooses


@pytest.mark.parametrize("rows", [19, 20])
def test_a_regression_needs_twenty(rows):
    assert build(**with_validation(rows, 5), task="regress", label="x").task.can_choose() == (rows == 20)


def test_two_classes_are_chosen_by_the_loss():
    task = build(**with_validation(50, 20), task="classify").task
    accurate, calibrated = (
        Evaluation({"accuracy": 0, "val_accuracy": accuracy, "val_loss": loss})
        for accuracy, loss in ((0.9, 0.5), (0.8, 0.4))
    )
    assert task.merit(calibrated) > task.merit(accurate)


def test_an_untrained_best_is_not_delivered(monkeypatch):
    merits = iter([1, 0])
    monkeypatch.setattr("fedminimax.tasks.Auc.merit", lambda *_: next(merits))
    train(Config(**with_validation(50, 20), rounds=1, patience=0, out="run"))
    assert (status("run")["best_round"], status("run")["model"]) == (0, "model.safetensors")


@pytest.mark.parametrize(("task", "threshold"), [("auc", None), ("classify", 0.5)])
def test_without_validation_rows_nothing_is_calibrated(task, threshold):
    report = build(dataset=write(customers()), task=task, validation_share=0).evaluator.report()
    assert (report["threshold"], report["calibrated"]) == (threshold, False)


@pytest.mark.parametrize("rows", [99, 100])
def test_the_curves_need_a_hundred_rows(rows):
    assert bool(BinaryScores(np.arange(rows) / 9, np.arange(rows) % 2 == 0).curves(None)) == (rows == 100)


def test_baselines_are_the_default_for_a_folder_without_folds_or_privacy():
    file = write(customers(), "sites/east.csv")
    others = [{"dataset": file}, {"folds": 2}, {"dp": "example", "epsilon": 1}]
    assert Config(dataset="sites").baselines
    assert not any(Config(**{"dataset": "sites"} | settings).baselines for settings in others)


def test_baselines_have_no_attacker_and_a_limited_number_train_alone(monkeypatch):
    monkeypatch.setattr("fedminimax.training.baselines.MOST_CLIENTS_ALONE", 1)
    settings = {"task": "classify", "model": "linear", "clients": 3, "partition": "iid", "byzantine": 1}
    folder = train(Config(**settings, rounds=1, baselines=True, out="run")).folder
    parts = [folder / "pooled", *folder.glob("alone-*")]
    assert [stored_settings(part)["byzantine"] for part in parts] == [0, 0]
