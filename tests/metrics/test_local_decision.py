"""A site's own calibration and threshold, on synthetic scores whose true log-odds are known."""

import numpy as np
import pytest

from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision
from fedminimax.metrics.local_decision import calibrated_here, cut_for_false_alerts, cut_towards
from fedminimax.metrics.reversal import reversal

POOLED = Decision(1, -3).at_cut(1.3)


def rows(count, rng, centre=0.0, hidden=-3.0):
    scores = rng.normal(centre, 1, count)
    return BinaryScores(scores, rng.logistic(size=count) < scores + hidden)


@pytest.mark.parametrize(("centre", "hidden", "prevalence"), [(-0.6, -3.75, 0.02), (0, -3, 0.07), (0.6, -2.85, 0.13)])
def test_false_alerts_and_predicted_cases_are_within_chance_over_20_seeds(centre, hidden, prevalence):
    new, found = rows(100_000, np.random.default_rng(99), centre, hidden), []
    for seed in range(20):
        own = rows(600, np.random.default_rng(seed), centre, hidden)
        decision = calibrated_here(POOLED, own).at_cut(cut_for_false_alerts(POOLED, own, 0.1))
        probabilities = decision.probability(new.logits)
        found.append([(probabilities >= decision.threshold)[~new.positive].mean(), probabilities.mean()])
    false_alerts, predicted = np.mean(found, 0)
    assert new.positive.mean() == pytest.approx(prevalence, abs=0.01)
    # Three binomial standard errors of all the rows that were fitted on.
    assert false_alerts == pytest.approx(0.1, abs=3 * np.sqrt(0.09 / 12_000))
    assert predicted == pytest.approx(new.positive.mean(), abs=3 * np.sqrt(prevalence / 12_000))


def test_few_rows_leave_the_studys_decision_and_many_give_the_sites():
    few, many = (rows(count, np.random.default_rng(0), hidden=-1.5) for count in (3, 50_000))
    assert calibrated_here(POOLED, many)[:2] == pytest.approx((1, -1.5), abs=0.05)
    assert calibrated_here(POOLED, few)[:2] == pytest.approx((1, -3), abs=0.75)
    assert cut_towards(POOLED, many.fitted(), many) == pytest.approx(many.fitted().cut, abs=0.01)
    assert cut_towards(POOLED, few.fitted(), few) == pytest.approx(POOLED.cut, abs=0.1)


def test_a_reversed_label_is_named_and_a_useless_model_is_not():
    own = rows(400, np.random.default_rng(0), hidden=-1)
    assert "seems reversed" in reversal("the label", BinaryScores(own.logits, ~own.positive))
    assert not reversal("the label", own)
    shuffles = (np.random.default_rng(seed).permutation(own.logits) for seed in range(50))
    assert not any(reversal("the label", BinaryScores(each, own.positive)) for each in shuffles)
