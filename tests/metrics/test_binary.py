import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from fedminimax.metrics.binary import Decision, average_precision, has_both, roc_curve
from fedminimax.metrics.clustered import auc_interval

scored_rows = st.lists(st.tuples(st.integers(-4, 4), st.booleans()), min_size=2, max_size=40)


def columns(rows):
    scores, positive = np.array(rows, dtype=float).T
    assume(has_both(positive == 1))
    return scores, positive == 1


@given(scored_rows)
def test_figures_agree_with_scikit_learn(rows):
    scores, positive = columns(rows)
    assert roc_curve(scores, positive).auc == pytest.approx(metrics.roc_auc_score(positive, scores))
    assert average_precision(scores, positive) == pytest.approx(metrics.average_precision_score(positive, scores))
    figures, called = Decision(threshold=0.6).figures(scores, positive), expit(scores) >= 0.6
    assert figures["f1"] == pytest.approx(metrics.f1_score(positive, called))
    assert figures["sensitivity"] == pytest.approx(metrics.recall_score(positive, called))
    assert figures["specificity"] == pytest.approx(metrics.recall_score(~positive, ~called))
    assert figures["precision"] == (pytest.approx(metrics.precision_score(positive, called)) if called.any() else None)
    assert figures["brier_score"] == pytest.approx(metrics.brier_score_loss(positive, expit(scores)))


@given(scored_rows)
def test_no_threshold_has_a_higher_f1(rows):
    scores, positive = columns(rows)
    decision = Decision.fitted(scores, positive)
    assume(abs(decision.slope) > 1e-6)
    probability = decision.probability(scores)
    best = max(metrics.f1_score(positive, probability >= cut) for cut in set(probability))
    assert decision.figures(scores, positive)["f1"] == pytest.approx(best)


def test_calibration_is_a_logistic_regression():
    rng = np.random.default_rng(0)
    scores = rng.normal(40, 9, 50_000)
    positive = rng.random(50_000) < expit(0.3 * scores - 15)
    reference = LogisticRegression(C=1e9, tol=1e-8).fit(scores[:, None], positive)
    decision = Decision.fitted(scores, positive)
    assert [decision.slope, decision.intercept] == pytest.approx(
        [reference.coef_[0, 0], reference.intercept_[0]], rel=3e-3
    )


def test_the_interval_is_delongs_by_its_definition():
    rng = np.random.default_rng(1)
    positive = np.arange(60) < 9
    scores = np.round(rng.normal(size=60) + positive, 1)
    wins = (np.sign(scores[positive, None] - scores[~positive]) + 1) / 2
    auc, deviation = wins.mean(), np.sqrt(wins.mean(1).var(ddof=1) / 9 + wins.mean(0).var(ddof=1) / 51)
    expected = expit(logit(auc) + norm.ppf([0.025, 0.975]) * deviation / (auc * (1 - auc)))
    assert auc_interval(scores, positive, None) == pytest.approx(expected)


def test_with_rare_positives_the_interval_is_as_wide_as_the_auc_varies():
    """The AUC of two normals has a variance in closed form (Hoeffding, 1948), and so has the mean of its estimate."""
    rng, positives, negatives, shift, trials = np.random.default_rng(2), 30, 970, 1.8, 1000
    positive, variances = np.arange(positives + negatives) < positives, []
    for _ in range(trials):
        scores = rng.normal(size=len(positive)) + shift * positive
        auc, (_, high) = roc_curve(scores, positive).auc, auc_interval(scores, positive, None)
        variances.append(((logit(high) - logit(auc)) * auc * (1 - auc) / norm.ppf(0.975)) ** 2)

    truth = norm.cdf(shift / np.sqrt(2))
    # The covariance of two pairs' outcomes if they share one row, and what a single pair adds to that.
    shared = norm.expect(lambda score: norm.cdf(score + shift) ** 2) - truth**2
    own = (truth * (1 - truth) - 2 * shared) / (positives * negatives)
    variance = shared / positives + shared / negatives + own
    # DeLong's estimate counts the last term twice. Chance gives five standard errors once in a million times.
    assert np.mean(variances) == pytest.approx(variance + own, abs=5 * np.std(variances) / np.sqrt(trials))
