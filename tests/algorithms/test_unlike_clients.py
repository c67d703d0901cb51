"""Default runs on synthetic clients that differ as hospitals and banks do, against logistic regression."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from tests.support import build, final_metrics


def by_prevalence(y, rng):
    """A large site with few positives, and small ones with many."""
    return np.where(rng.random(len(y)) < np.where(y, 0.4, 0.97), 0, rng.integers(1, 4, len(y)))


def one_healthy(y, rng):
    return np.where(y, rng.integers(1, 4, len(y)), rng.integers(0, 4, len(y)))


def one_referral_centre(y, rng):
    return np.where(y, 0, rng.integers(1, 20, len(y)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sites", "more"),
    [
        (by_prevalence, {}),
        (by_prevalence, {"weighting": "equal", "loss": "auc_margin"}),
        (one_healthy, {}),
        (one_referral_centre, {}),
        (one_referral_centre, {"algorithm": "CODASCA", "loss": "auc_margin"}),
    ],
)
def test_the_default_is_level_with_pooled_logistic_regression(sites, more):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 4))
    y = x[:, 0] - x[:, 1] + rng.logistic(size=len(x)) > 3
    pl.DataFrame(x).with_columns(site=sites(y, rng), y=y).write_csv("sites.csv")
    settings = {"dataset": "sites.csv", "client_column": "site", "rounds": 50, "local_steps": 6, **more}
    data = build(**settings).task.dataset
    scores = LogisticRegression().fit(data.train.values, data.train.labels).decision_function(data.test.values)
    figures = final_metrics(**settings)
    assert figures["auc"] > roc_auc_score(data.test.labels, scores) - 0.02
    assert abs(figures["test_loss"]) < 1


def test_fifty_local_steps_on_one_class_each():
    assert final_metrics(algorithm="CODASCA", local_steps=50, rounds=50, seed=11)["auc"] > 0.96
