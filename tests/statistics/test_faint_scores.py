"""What is left of noisy counts where the positives are too few, on synthetic scores whose truth is known."""

import numpy as np
import pytest
import torch

from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.privacy.secret import Secret
from fedminimax.statistics.faint_scores import Part, Posterior, Share
from fedminimax.statistics.profile import Profile, Watched
from fedminimax.statistics.scores import Scores
from fedminimax.training.forecast import Needed

DEVIATION = 3


def rows(count, rng, scale, offset):
    risk = rng.normal(size=count)
    return BinaryScores(scale * risk + offset, rng.logistic(size=count) < 1.3 * risk - 3)


def released(scores, rng):
    statistic = Scores(1, lambda outputs: outputs, has_several_labels=False)
    exact = statistic.as_bounded_sum([scores])
    (noisy,) = statistic.from_noisy_sum(exact + rng.normal(0, DEVIATION, exact.shape), DEVIATION)
    assert noisy.is_faint
    return Part(len(scores.logits), noisy)


@pytest.mark.parametrize(("scale", "offset"), [(0.3, 0), (1.5, -3)])
def test_the_estimates_are_near_the_truth_whatever_the_scores_scale(scale, offset):
    new, found = rows(50_000, np.random.default_rng(99), scale, offset), []
    share, auc = new.positive.mean(), new.roc().auc
    for seed in range(15):
        rng = np.random.default_rng(seed)
        parts = [released(rows(count, rng, scale, offset), rng) for count in (400, 160)]
        posterior = Posterior(parts, parts, Share(share + 0.01 * rng.normal(), 0.01))
        decision, (low, high) = posterior.decision(max_fpr=0.1), posterior.auc_range()
        figures = decision.figures(new.logits, new.positive)
        found.append([low < auc < high, high - low, figures["specificity"], figures["brier_score"]])
    coverage, width, specificity, brier = np.mean(found, 0)
    assert coverage > 0.85
    assert width < 0.6
    assert 0.88 < specificity < 0.95
    assert brier < 0.93 * share * (1 - share)


@pytest.mark.parametrize(("scale", "lead", "negatives"), [(2, 0.3, 1), (3, 1, 1), (0.3, 0.7, 5), (1, 2, 2)])
def test_the_rows_that_the_forecast_calls_enough_give_figures_and_fewer_than_its_least_do_not(scale, lead, negatives):
    statistic = Scores(1, lambda outputs: outputs, has_several_labels=False)

    def share_with_figures(count):
        found = []
        for seed in range(10):
            rng, positive = np.random.default_rng(seed), np.arange(count * (1 + negatives)) < count
            exact = statistic.as_bounded_sum(
                [BinaryScores(scale * (rng.normal(size=len(positive)) + lead * positive), positive)]
            )
            found += statistic.from_noisy_sum(exact + rng.normal(0, DEVIATION, exact.shape), DEVIATION)
        return np.mean([not each.is_faint for each in found])

    needed = Needed.at(Mechanism(Secret("1"), DEVIATION), sources=1)
    assert share_with_figures(needed.enough) >= 0.9
    assert share_with_figures(needed.least // 2) <= 0.1


def test_no_count_of_a_few_rows_shows_in_a_profile_even_by_subtraction():
    profile = Profile([Watched("number", slice(0, 2), 6, True), Watched("word", slice(2, 5), 0, True)])
    usual = [[0.5, 0, 1, 0, 0]] * 30 + [[-0.5, 0, 0, 1, 0]] * 10
    told = profile.without_few_rows(profile.of_inputs(torch.tensor([*usual, [6, 0, 0, 0, 0], [0, 1, 0, 0, 1]])), 5)
    assert told.by_column["number"].tolist() == [42, 0, 0, 10]
    assert told.by_column["word"].tolist() == [42, 0, 0, 32, 10]


def test_no_row_has_more_than_its_part_in_a_noisy_profile():
    profile = Profile([Watched("number", slice(0, 2), 6, True), Watched("word", slice(2, 5), 0, True)])
    for number in ([5.9, 0], [-6, 0], [0, 1], [0.1, 0]):
        for word in ([1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]):
            part = profile.as_bounded_sum(profile.of_inputs(torch.tensor([number + word], dtype=torch.float32)))
            assert np.linalg.norm(part) <= 1 + 1e-12
