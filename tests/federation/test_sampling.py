from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedminimax import Config
from fedminimax.federation.sampling import LARGE_CLIENT, batch_rows, cohort
from fedminimax.federation.simulation.transport import balanced


def test_drop_outs_follow_the_papers_rule():
    config = Config(clients=20, clients_per_round=8, drop_ratio=0.5)
    cohorts = [cohort(config, round, "train 1") for round in range(2000)]
    sizes = Counter(len(set(members)) for members in cohorts)
    assert {size: count / 2000 for size, count in sizes.items()} == pytest.approx(
        dict.fromkeys((5, 6, 7, 8), 0.25), abs=0.04
    )
    assert np.bincount(np.concatenate(cohorts)) / 2000 == pytest.approx([6.5 / 20] * 20, abs=0.04)


def test_someone_always_answers():
    config = Config(clients_per_round=2, drop_ratio=1)
    assert {len(cohort(config, round, "train 1")) for round in range(200)} == {1, 2}


@pytest.mark.parametrize("resample", [False, True])
def test_phases_share_their_candidates_unless_resampled(resample):
    config = Config(clients=1000, clients_per_round=8, drop_ratio=0.5, resample=resample)
    phases = [[set(cohort(config, round, phase)) for phase in ("collect 1", "train 1")] for round in range(20)]
    assert all((len(first | second) > 8) == resample for first, second in phases)
    assert any(first != second for first, second in phases)


@given(st.integers(1, 40) | st.just(LARGE_CLIENT + 1), st.integers(1, 30), st.integers(1, 12))
def test_a_pass_holds_no_row_twice(count, steps, batch_size):
    rows, batch_size = np.arange(100, 100 + count), min(batch_size, count)
    plan = batch_rows(rows, steps, batch_size, 0, (0, "train 1", 0))
    assert plan.shape == (steps, batch_size)
    assert np.isin(plan, rows).all()
    for start in range(0, steps, count // batch_size):
        one_pass = plan[start : start + count // batch_size]
        assert len(np.unique(one_pass)) == one_pass.size


def test_every_pass_round_client_and_seed_has_its_own_order():
    places = [(0, (0, "train 1", 0)), (1, (0, "train 1", 0)), (0, (1, "train 1", 0)), (0, (0, "train 1", 1))]
    passes = np.concatenate([batch_rows(np.arange(20), 4, 10, seed, place).reshape(2, 20) for seed, place in places])
    assert len(np.unique(passes, axis=0)) == 8


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.integers(1, 9))
def test_a_cohort_is_spread_evenly_and_moves_as_little_as_it_can(clients, ranks):
    owners, quota = np.array(clients) % ranks, -(-len(clients) // ranks)
    computers = balanced(owners, ranks)
    assert np.bincount(computers).max() == quota
    assert (computers != owners).sum() == np.maximum(np.bincount(owners) - quota, 0).sum()
