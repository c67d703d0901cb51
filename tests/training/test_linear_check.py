"""A run says when it ends clearly behind a linear model, or too soon for its rate. All the rows are synthetic."""

import re

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

from fedminimax import Config, train
from fedminimax.tasks.linear_check import logistic, ridge
from tests.support import status

QUICK = {"partition": "iid", "clients": 4, "rounds": 15, "charts": False, "out": "run"}


class TwoColumns(nn.Module):
    """It learns, but from only two of the columns that matter."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.layer = nn.Linear(2, outputs)

    def forward(self, x):
        return self.layer(x[:, :2])


def rows_for(task, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 6)).astype("f")
    signal = x[:, :columns].sum(1) + rng.normal(size=3000)
    return {"x": x, "y": signal if task == "regress" else signal > 0}


# With a signal of variance 6 and noise of variance 1, the best R² is 6/7, and the best accuracy 1/2 + asin(R)/π.
@pytest.mark.parametrize(("task", "metric", "best"), [("regress", "r2", 6 / 7), ("classify", "accuracy", 0.877)])
def test_a_model_that_misses_columns_is_told_what_a_linear_one_reaches(task, metric, best):
    train(Config(dataset=rows_for(task, columns=6), task=task, model=TwoColumns, **QUICK))
    said = re.search(rf"its {metric} of \S+ is clearly behind the (\S+) of a linear .*Try", status("run")["shortfall"])
    assert float(said[1]) == pytest.approx(best, abs=0.05)


@pytest.mark.parametrize(("columns", "is_behind"), [(6, True), (2, False)])
def test_a_model_that_is_as_good_is_not_accused(columns, is_behind):
    train(Config(dataset=rows_for("auc", columns), model=TwoColumns, **QUICK))
    assert ("behind" in (status("run")["shortfall"] or "")) == is_behind


def test_the_linear_model_of_several_classes_is_logistic_and_finds_those_in_the_middle():
    rng = np.random.default_rng(0)
    y = rng.integers(5, size=500)
    x = np.stack([y + rng.normal(0, 0.2, 500), rng.normal(size=500)], 1)
    x = (x - x.mean(0)) / x.std(0)
    weights, offsets = logistic(torch.from_numpy(x), torch.eye(5).double()[y])
    found = (torch.from_numpy(x) @ weights + offsets).softmax(1).numpy()
    np.testing.assert_allclose(found, LogisticRegression(tol=1e-8).fit(x, y).predict_proba(x), atol=0.01)
    assert (found.argmax(1) == y).mean() > 0.95


def test_the_linear_model_is_ridge_regression_at_the_penalty_of_least_generalised_error():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(60, 40))
    y = x[:, :2] + rng.normal(size=(60, 2))
    x, y = x - x.mean(0), y - y.mean(0)

    def error(penalty):
        hat = x @ np.linalg.solve(x.T @ x + penalty * np.eye(40), x.T)
        return np.square(y - hat @ y).sum() / (59 - hat.trace()) ** 2

    expected = Ridge(min(60 * np.logspace(-6, 1, 15), key=error)).fit(x, y).coef_.T
    np.testing.assert_allclose(ridge(torch.from_numpy(x), torch.from_numpy(y)), expected, atol=1e-8)


@pytest.mark.parametrize(("rounds", "is_too_short"), [(3, True), (60, False)])
def test_a_run_says_if_it_was_too_short_for_its_rate(rounds, is_too_short, capsys):
    train(Config(dataset=rows_for("classify", 6), task="classify", model="linear", **QUICK | {"rounds": rounds}))
    assert ("too short" in "".join(capsys.readouterr())) == is_too_short
