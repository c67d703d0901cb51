from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.assessment import assess, estimates
from fedminimax.metrics.binary import Decision, auc_of_counts, has_both
from fedminimax.metrics.clustered import auc_interval
from fedminimax.metrics.predictions import SHARE, Numbers, Range, Ranking, TwoSided

AUC, DIFFERENCE = ("", "auc"), ("", "auc_difference")
RANGES = {"auc": SHARE, "auc_difference": Range()}


def area(roc):
    return auc_of_counts(roc.negatives, roc.positives)


def test_weighted_figures_are_scikit_learns_also_with_ties_and_unknown_rows():
    rng = np.random.default_rng(0)
    positive, known, weights = rng.random(200) < 0.3, rng.random(200) < 0.9, rng.poisson(size=(5, 200)).astype(float)
    scores = (rng.normal(size=200) + positive).round(1)
    roc = Ranking(scores, np.where(known, positive, np.nan)).roc(weights)
    for place, own in enumerate(weights[:, known]):
        given = {"y_true": positive[known], "y_score": scores[known], "sample_weight": own}
        false_rate, true_rate, _ = roc_curve(**given, drop_intermediate=False)
        assert area(roc)[place] == pytest.approx(roc_auc_score(**given))
        assert roc.sensitivity_at(0.8)[place] == pytest.approx(true_rate[false_rate <= 0.2 + 1e-12].max())


def synthetic_patients(rng, shifts):
    """A hundred patients with one to five scans. Scores have variance 1, of which 0.8 is the patient's."""
    groups = np.repeat(np.arange(100), rng.integers(1, 6, 100))
    positive, own = (rng.random(100) < 0.4)[groups], rng.normal(size=100)[groups]
    scores = [shift * positive + 0.8**0.5 * own + 0.2**0.5 * rng.normal(size=len(groups)) for shift in shifts]
    return groups, positive, scores


@pytest.mark.slow
def test_intervals_cover_a_known_auc_and_a_known_difference_on_grouped_rows():
    rng, shifts, trials = np.random.default_rng(0), np.array([1.2, 0.9]), 1000
    first, second = norm.cdf(shifts / 2**0.5)
    covered = np.zeros(3)
    for _ in range(trials):
        groups, positive, scores = synthetic_patients(rng, shifts)
        one, other = (Ranking(each, positive) for each in scores)

        def figures(weights, one=one, other=other):
            auc = area(one.roc(weights))
            return {AUC: auc, DIFFERENCE: auc - area(other.roc(weights))}

        grouped, by_row = (
            estimates(figures, RANGES.get, units, 100, rng) for units in (groups, np.arange(len(groups)))
        )
        truths = ((grouped[AUC], first), (grouped[DIFFERENCE], first - second), (by_row[AUC], first))
        covered += [estimate.low <= truth <= estimate.high for estimate, truth in truths]
    print("coverage of the AUC, of the difference, and of the AUC if rows are resampled:", covered / trials)
    assert covered[:2] / trials == pytest.approx(0.95, abs=0.02)
    assert covered[2] / trials < 0.85


def test_intervals_cover_a_regressions_known_errors_on_grouped_rows():
    """The errors are normal with a deviation of 2, and the labels' variance is 4 + 9."""
    rng, trials = np.random.default_rng(0), 400
    known = {"rms_error": 2, "absolute_error": 2 * (2 / np.pi) ** 0.5, "r2": 9 / 13, "mean_error": 0}
    covered = dict.fromkeys(known, 0)
    for _ in range(trials):
        groups, _, (errors,) = synthetic_patients(rng, [0])
        predicted = 3 * rng.normal(size=(len(groups), 1))
        (record,) = assess(Numbers(["y"], predicted, predicted + 2 * errors[:, None]), None, groups, 100, 0)
        for name, value in known.items():
            covered[name] += record[f"{name}_low"] <= value <= record[f"{name}_high"]
    print("coverage:", {name: count / trials for name, count in covered.items()})
    assert covered == pytest.approx(dict.fromkeys(known, 0.95 * trials), abs=0.07 * trials)


def test_too_few_rows_give_no_interval_and_one_class_no_auc():
    scores = np.arange(12.0)
    labels = {"apart": scores > 5, "single": scores == 7, "none": scores < 0}
    predictions = TwoSided(list(labels), np.stack([scores] * 3, 1), np.stack([*labels.values()], 1) * 1.0, [None] * 3)
    found = assess(predictions, None, np.arange(12), 200, 0)
    assert [record["auc"] for record in found] == pytest.approx([1, 7 / 11, np.nan, 9 / 11], nan_ok=True)
    assert np.isnan([record["auc_low"] for record in found]).all()


@given(
    st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(-3, 3)), min_size=2, max_size=12),
    st.integers(2, 4),
    st.booleans(),
)
def test_every_interval_holds_its_figure(rows, copies, by_copy):
    """Where each group is a copy of the others, all resamples agree, and an interval has no width."""
    scores, positive, rival = np.array(rows * copies, float).T
    groups = np.arange(len(scores)) // (len(rows) if by_copy else 1)
    both = TwoSided(["one", "other"], np.stack([scores, rival], 1), np.stack([positive] * 2, 1), [Decision()] * 2, 0.8)
    for record in assess(both, replace(both, predicted=both.predicted[:, ::-1]), groups, 20, 0):
        for name in (key.removesuffix("_low") for key in record if key.endswith("_low") and not np.isnan(record[key])):
            assert record[f"{name}_low"] <= record[name] <= record[f"{name}_high"], name
    if has_both(positive == 1):
        auc, interval = BinaryScores(scores, positive == 1).roc().auc, auc_interval(scores, positive == 1, None)
        assert interval is None or 0 <= interval[0] <= auc <= interval[1] <= 1
