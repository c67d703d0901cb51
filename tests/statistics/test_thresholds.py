"""Counts above thresholds, and of groups' right answers: a row's part in them, and what their noise does."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedminimax.statistics.groups import GroupAccuracies, Standing
from fedminimax.statistics.thresholds import GRID, CountsAbove, Ranked


def counted(scores, members, overlap):
    ranked = Ranked(np.array(scores), np.array(members, int), kinds=np.arange(len(scores)))
    statistic = CountsAbove(GRID.edges, np.eye(len(members), dtype=int), overlap, lambda _: ranked)
    return statistic, statistic.as_bounded_sum(statistic.of(None))


@given(st.floats(), st.integers(1, 3))
def test_a_rows_part_is_no_longer_than_1_whatever_its_score(score, overlap):
    _, part = counted([score], [[True]] * overlap + [[False]], overlap)
    assert 0 < np.linalg.norm(part) <= 1 + 1e-12


def test_the_counts_come_back_with_no_more_noise_than_is_stated():
    rng = np.random.default_rng(0)
    scores, members = rng.normal(0, 6, 50_000), rng.random((2, 50_000)) < 0.5
    statistic, total = counted(scores, members, overlap=2)
    expected = members.astype(float) @ (scores[:, None] > GRID.edges)
    assert np.array_equal(statistic.of(None).above, expected)
    assert np.array_equal(statistic.from_noisy_sum(total, 0).above, expected)

    spreads = [statistic.from_noisy_sum(total + rng.normal(0, 3, total.shape), 3) for _ in range(300)]
    deviations = np.std([spread.above - expected for spread in spreads], axis=0)
    # Fichtenberger, Henzinger and Upadhyay bound the factor by about 1 + ln(buckets)/π.
    assert spreads[0].noise[0] == pytest.approx(3 * math.sqrt(2) * (1 + math.log(GRID.buckets) / math.pi), rel=0.05)
    assert deviations[:, :10].mean() == pytest.approx(spreads[0].noise[0], rel=0.1)
    assert deviations.max() < 1.2 * spreads[0].noise[0]


def test_a_row_in_two_groups_has_a_part_of_length_1_and_a_hidden_group_is_unclear():
    statistic = GroupAccuracies(["all", "a", "b"], dict, overlap=2)
    assert np.linalg.norm(statistic.as_bounded_sum({"all": Standing(0, 1), "a": Standing(0, 1)})) == pytest.approx(1)
    total = statistic.as_bounded_sum({"all": Standing(0.75, 400), "a": Standing(0.75, 400)})
    standings = statistic.from_noisy_sum(total, deviation=2)
    assert standings["a"] == (0.75, 400, pytest.approx(2 * math.sqrt(2)))
    assert [standing.is_clear for standing in standings.values()] == [True, True, False]
