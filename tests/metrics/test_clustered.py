"""Intervals over groups of rows, on synthetic patients."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit

from fedminimax.metrics.clustered import auc_interval, effective_rows, rate_interval
from tests.metrics.test_resampling import synthetic_patients


def test_the_aucs_interval_is_obuchowskis():
    rng = np.random.default_rng(0)
    groups, positive = rng.integers(12, size=40), rng.random(40) < 0.4
    scores, names = (rng.normal(size=40) + positive).round(1), np.unique(groups)
    wins = (np.sign(scores[positive, None] - scores[~positive]) + 1) / 2
    auc, (m, n) = wins.mean(), wins.shape
    of_positives = np.array([(wins.mean(1) - auc)[groups[positive] == name].sum() for name in names])
    of_negatives = np.array([(wins.mean(0) - auc)[groups[~positive] == name].sum() for name in names])
    i, i10, i01 = len(names), len(set(groups[positive])), len(set(groups[~positive]))
    s10 = i10 / ((i10 - 1) * m) * of_positives @ of_positives
    s01 = i01 / ((i01 - 1) * n) * of_negatives @ of_negatives
    s11 = i / (i - 1) * of_positives @ of_negatives
    half = stats.t.ppf(0.975, i - 1) * np.sqrt(s10 / m + s01 / n + 2 * s11 / (m * n)) / (auc * (1 - auc))
    assert auc_interval(scores, positive, groups) == pytest.approx(expit(logit(auc) + np.array([-half, half])))


def test_the_intervals_cover_a_known_auc_and_a_known_rate():
    rng, trials, covered = np.random.default_rng(0), 600, np.zeros(4)
    auc, recall = stats.norm.cdf(1.2 / 2**0.5), stats.norm.cdf(1.2 - 0.5)
    for _ in range(trials):
        groups, positive, (scores,) = synthetic_patients(rng, [1.2])
        called = scores[positive] > 0.5
        found = [
            (auc_interval(scores, positive, groups), auc),
            (rate_interval(called, groups[positive]), recall),
            (auc_interval(scores, positive, None), auc),
            (rate_interval(called, None), recall),
        ]
        covered += [low <= truth <= high for (low, high), truth in found]
    assert covered[:2] / trials == pytest.approx(0.95, abs=3 * (0.95 * 0.05 / trials) ** 0.5)
    assert (covered[2:] / trials < 0.9).all()


def test_rows_that_share_no_group_get_the_usual_intervals():
    rng = np.random.default_rng(0)
    positive = np.arange(263) < 81
    scores, groups = rng.normal(size=263) + positive, np.arange(263)
    assert auc_interval(scores, positive, groups) == auc_interval(scores, positive, None)
    # Newcombe (1998), table I.
    assert rate_interval(positive, groups) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_copies_of_a_row_add_nothing():
    groups = np.arange(10).repeat(7)
    assert effective_rows(groups < 4, groups) == pytest.approx(9)
    assert effective_rows(groups < 10, groups) == pytest.approx(10)


def test_one_group_gives_no_interval():
    scores, groups = np.array([1.0, 3, 2, 0, 4]), np.array([0, 0, 1, 2, 3])
    assert auc_interval(scores, groups == 0, groups) is None
    assert rate_interval(scores > 1, np.zeros(5, int)) is None
