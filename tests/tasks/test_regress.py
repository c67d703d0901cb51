"""Regression on synthetic rows, against least squares."""

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import mean_absolute_error, r2_score

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from tests.datasets import rows
from tests.support import build, gap

X = rows(300)[0]
NOISE = torch.randn(300, 2, generator=torch.Generator().manual_seed(1))
Y = 5e4 + 1e3 * (X @ torch.tensor([[1.0, 0], [-2, 1], [0, 3], [0.5, 0]]) + 0.3 * NOISE).double()
LINEAR = {"task": "regress", "model": "linear", "rounds": 40, "batch_size": 300, "ema": 0, "clients": 4}


@pytest.mark.parametrize("y", [Y, Y[:, 0]], ids=["two targets", "one"])
def test_a_linear_model_on_sorted_clients_ends_at_least_squares_in_any_units(y):
    given = {"x": X[:200], "y": y[:200], "x_test": X[200:], "y_test": y[200:]}
    last = train(Config(**LINEAR, dataset=given, out="run")).metrics[-1]
    design = np.c_[X, np.ones(300)]
    expected = design[200:] @ np.linalg.lstsq(design[:200], y[:200].reshape(200, -1).numpy(), rcond=None)[0]
    estimates = load("run").predict(X[200:]).drop("row").to_numpy()
    assert gap(torch.tensor(estimates - 5e4), torch.tensor(expected - 5e4)) < 1e-3
    assert last["r2"] == pytest.approx(r2_score(y[200:], estimates), rel=1e-5)
    assert last["absolute_error"] == pytest.approx(mean_absolute_error(y[200:], estimates), rel=1e-4)


def test_hubers_loss_withstands_wild_targets():
    given = {"x": X, "y": Y[:, 0] + 1e5 * (torch.arange(300) % 25 == 0), "x_test": X, "y_test": Y[:, 0]}
    errors = [
        train(Config(**LINEAR | {"batch_size": 32, "ema": 0.99}, dataset=given, loss=loss)).metrics[-1]["rms_error"]
        for loss in ("huber", "squared_error")
    ]
    assert errors[0] < errors[1] / 2


def test_a_table_from_the_command_line_to_onnx():
    prices = pl.Series(Y[:, 0].numpy()).scatter(3, None)
    pl.DataFrame({"a": X[:, 0].numpy(), "b": X[:, 1].numpy(), "price": prices}).write_csv("houses.csv")
    assert main(["--task", "regress", "--dataset", "houses.csv", "--rounds", "20", "--out", "run"]) == 0
    assert r2_score(Y[:, 0], load("run").predict("houses.csv")["estimate"]) > 0.85
    assert main(["export", "run"]) == 0


@pytest.mark.parametrize(
    ("dataset", "message"),
    [("digits", "needs numbers"), ((X, ["a"] * 300), "must hold numbers"), ((X, torch.ones(300)), "nothing to learn")],
)
def test_what_is_no_regression_is_refused(dataset, message):
    with pytest.raises(InputError, match=message):
        train(Config(task="regress", dataset=dataset))


def test_a_quantity_is_not_taken_for_classes():
    with pytest.raises(InputError, match="Give --task regress"):
        train(Config(dataset=(X, Y[:, 0].long()), rounds=1))


def test_true_and_false_are_the_numbers_1_and_0():
    x = np.arange(40.0)
    np.savez("truths.npz", x=x, y=x > 9)
    np.savez("numbers.npz", x=x, y=(x > 9).astype(np.float32))
    truths, numbers = (build(task="regress", dataset=f"{name}.npz").task.dataset for name in ("truths", "numbers"))
    assert truths.digest() == numbers.digest()
