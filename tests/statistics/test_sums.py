"""Statistics of synthetic rows: their sums add up to the pooled figures, and no row's part is longer than 1."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn import metrics

from fedminimax import InputError, Mean
from fedminimax.data import Samples
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.metrics.binary import Decision
from fedminimax.statistics.groups import GroupAccuracies, standings_of
from fedminimax.statistics.scores import Scores
from fedminimax.statistics.statistic import HeldOut, LocalValues, Measured, Scored
from fedminimax.statistics.sums import ExactSums, NoisySums, added_up, held_out_from

ERROR = Mean(lambda outputs, targets: (outputs[:, 0] - targets).abs(), bounds=(0, 2))
SCORES = Scores(1, lambda outputs: outputs, has_several_labels=False)
SHIFTS = GroupAccuracies(
    ["day", "night"],
    lambda rows: standings_of(
        ["day", "night"], rows.samples.labels.numpy(), ((rows.outputs[:, 0] > 0) == rows.targets).numpy()
    ),
)


def held_out(statistics, outputs, targets, groups=None):
    outputs, targets = torch.as_tensor(outputs, dtype=torch.float64), torch.as_tensor(targets)
    labels = torch.zeros(len(outputs), dtype=torch.int64) if groups is None else torch.as_tensor(groups)
    rows = Scored(outputs, targets, Samples(outputs, labels))
    return HeldOut(Measured(len(outputs), LocalValues(statistics, lambda: rows)))


@pytest.mark.parametrize("scale", [0.1, 1, 50])
def test_the_sums_of_unlike_sites_give_the_figures_of_their_pooled_rows(scale):
    rng, statistics = np.random.default_rng(0), {"error": ERROR, "scores": SCORES, "shifts": SHIFTS}
    positive, shift = (rng.random(3000) < 0.2).astype(int), rng.integers(2, size=3000)
    logits = scale * (rng.normal(size=3000) + positive + np.repeat([-1, 0, 1], 1000))
    form, sites = ExactSums(statistics), np.split(np.arange(3000), [200, 1700])
    sums = added_up(
        form, (form.of(held_out(statistics, logits[own, None], positive[own], shift[own])) for own in sites)
    )
    sizes = {"test": 3000, "validation": 0}
    values = held_out_from(form, sums, sizes).test.values
    assert values["error"].mean == pytest.approx(metrics.mean_absolute_error(positive, logits))
    assert values["scores"][0].roc().auc == pytest.approx(metrics.roc_auc_score(positive, logits), abs=2e-4)
    night = shift == 1
    assert values["shifts"]["night"][:2] == (metrics.accuracy_score(positive[night], logits[night] > 0), night.sum())
    assert form.can_be(sums, sizes)
    assert not form.can_be(sums, sizes | {"test": 2999})


def test_what_rests_on_few_rows_is_left_out():
    statistics = {"scores": Scores(2, lambda outputs: outputs, has_several_labels=True), "shifts": SHIFTS}
    marks = np.stack([np.arange(20) < 10, np.arange(20) < 4], axis=1).astype(int)
    scores = held_out(statistics, np.ones((20, 2)), marks).test.values["scores"]
    assert [len(each.logits) for each in statistics["scores"].without_few_rows(scores, 5)] == [20, 0]
    shifts = held_out(statistics, np.ones((20, 1)), marks[:, 0], marks[:, 1]).test.values["shifts"]
    assert list(SHIFTS.without_few_rows(shifts, 5)) == ["day"]


@given(st.lists(st.floats(), min_size=3, max_size=3), st.lists(st.sampled_from([-1, 0, 1]), min_size=3, max_size=3))
def test_no_row_has_a_part_longer_than_one(outputs, marks):
    statistics = {
        "scores": Scores(3, lambda outputs: outputs, has_several_labels=True),
        "outputs": Mean(lambda outputs, _: outputs, bounds=(-5, 1), columns=3),
        "first": Mean(lambda outputs, _: outputs[:, 0], bounds=(0, 1)),
        "unbounded": Mean(lambda outputs, _: outputs[:, 0]),
    }
    with np.errstate(all="ignore"):
        part = NoisySums(statistics).before_noise(held_out(statistics, [outputs], [marks]))["test"]
    assert len(part) == 3 * 2 * 48 + 2 * 3 + 2
    assert np.linalg.norm(part) <= 1 + 1e-12


def test_a_noisy_mean_is_that_of_the_capped_numbers_and_states_its_noise():
    rng, statistics = np.random.default_rng(0), {"error": ERROR, "again": ERROR}
    errors, form = rng.exponential(size=2000), NoisySums(statistics)
    exact = form.before_noise(held_out(statistics, errors[:, None], np.zeros(2000)))["test"]
    noisy = [{"test": exact + rng.normal(0, 3, 4), "variance": np.array([9.0])} for _ in range(400)]
    found = [form.values(sums, "test")["error"] for sums in noisy]
    # Two statistics share the budget, and the bounds are 2 apart.
    noise, means = 2 * 3 * math.sqrt(2) / 2000, np.array([each.mean for each in found])
    assert found[0].noise == pytest.approx(noise, rel=0.02)
    assert means.mean() == pytest.approx(errors.clip(max=2).mean(), abs=4 * noise / 20)
    assert noise / 2 < means.std() < noise


def test_a_mean_that_the_noise_would_swamp_is_undefined():
    assert math.isnan(ERROR.from_noisy_sum(np.array([20.0, 20.0]), deviation=3).mean)
    assert math.isnan(ERROR.from_noisy_sum(np.array([200.0, 5.0]), deviation=3).mean)
    assert ERROR.from_noisy_sum(np.array([995.0, 5.0]), deviation=3).mean == pytest.approx(0.01)


@pytest.mark.parametrize("function", [lambda x, y: (x - y).abs(), lambda x, y: (x[:, 0] - y).abs().mean()])
def test_a_function_that_gives_no_number_for_each_row_is_refused(function):
    with pytest.raises(InputError, match="Return one number for each row"):
        Mean(function)(torch.zeros(4, 1), torch.zeros(4))


@pytest.mark.parametrize("bounds", [(1, 0), (0, math.inf), (1,)])
def test_impossible_bounds_are_refused(bounds):
    with pytest.raises(InputError, match="Give a lower and a higher one"):
        Mean(torch.sub, bounds=bounds)


def test_a_mean_of_several_columns_says_how_to_read_it():
    pair = Mean(lambda outputs, targets: outputs, columns=2).from_sum(np.array([4.0, 2, 6]))
    with pytest.raises(InputError, match=r"means\[0\]"):
        _ = pair.mean
    assert pair.means.tolist() == [0.5, 1.5]


def noisy_scores(counts, deviation, draws=20):
    noises = np.random.default_rng(0).normal(0, deviation, (draws, counts.size))
    return [SCORES.from_noisy_sum(counts.flatten() + noise, deviation)[0] for noise in noises]


@pytest.mark.parametrize("is_high", [True, False])
def test_rows_that_lie_too_thinly_for_any_one_bucket_to_show_are_counted(is_high):
    counts = np.zeros((2, 48))
    counts[0, 4:14], counts[1, 8:18], counts[1, 18:42] = 600, 80, 10
    counts = counts if is_high else np.flip(counts)
    beyond_zero = [((each.logits > 0) == is_high)[each.positive == is_high].sum() for each in noisy_scores(counts, 6)]
    # The sum over the 24 buckets of that side has a deviation of 29, and the mean of 20 such sums one of 6.6.
    assert np.mean(beyond_zero) == pytest.approx(180, abs=3 * 6.6)


def test_noise_in_empty_buckets_seldom_passes_for_extreme_scores():
    counts = np.zeros((2, 48))
    counts[0, 21:25], counts[1, 23:27] = 800, 200
    assert np.median([np.abs(each.logits).max() for each in noisy_scores(counts, 6)]) < 0.5


def test_a_noisy_sensitivity_is_within_its_margin_or_undefined():
    """The called rows are so few that the noise often hides them."""
    counts = np.zeros((2, 48))
    counts[0, 4:14], counts[1, 8:18], counts[1, 24:36] = 600, 80, 5
    figures = [each.compute(Decision(threshold=0.5)) for each in noisy_scores(counts, 6, draws=60)]
    defined = [each for each in figures if each["sensitivity"] is not None]
    assert 0 < len(defined) < len(figures)
    assert np.mean([abs(each["sensitivity"] - 60 / 860) <= each["noise"]["sensitivity"] for each in defined]) >= 0.85


def test_figures_of_the_ranking_are_not_rounded_down_to_the_edge_of_a_bucket():
    """The scores are normal, and so close together that a bucket holds a quarter of a side."""
    quantiles, positive = norm.ppf((np.arange(20_000) + 0.5) / 20_000), np.repeat([False, True], 20_000)
    logits = np.concatenate([quantiles, quantiles + 1]) / 8
    (noisy,) = SCORES.from_noisy_sum(SCORES.as_bounded_sum([BinaryScores(logits, positive)]), deviation=1e-6)
    for max_fpr in (0.05, 0.15, 0.4):
        assert noisy.recall_at(max_fpr) == pytest.approx(norm.cdf(1 + norm.ppf(max_fpr)), abs=0.03)
    expected = metrics.average_precision_score(positive, logits)
    assert noisy.compute()["average_precision"] == pytest.approx(expected, abs=0.015)
