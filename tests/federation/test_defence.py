"""The steps between the clients' replies and a robust rule, and what an attacker sees of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedminimax import Config, DivergedError, train
from fedminimax.federation.aggregators import rules
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.load import winsorised
from fedminimax.federation.simulation.transport import Simulation
from tests.federation.aggregators.test_rules import aggregated, updates
from tests.federation.test_strata import write_sites
from tests.support import build, play

NUMBERS = st.floats(-1e30, 1e30)


def test_a_reply_that_is_not_finite_takes_one_off_f():
    rows = torch.tensor([[0.0], [1], [2], [6], [100], [torch.nan]])
    # Of the five that are left, one is trimmed at each end.
    assert aggregated(rows, aggregator="trimmed_mean", tolerate=2).item() == pytest.approx((1 + 2 + 6) / 3)


def test_with_no_rule_such_a_reply_ends_a_run_at_a_fixed_rate_and_undoes_a_round_at_an_automatic_one(monkeypatch):
    deliver = Simulation.deliver

    def spoilt_in_the_first_round(self, request, cohort):
        for replies in deliver(self, request, cohort):
            updates = replies.vectors["update"].clone()
            updates[0] *= 1 if request.round else torch.nan
            yield replace(replies, vectors={"update": updates})

    monkeypatch.setattr(Simulation, "deliver", spoilt_in_the_first_round)
    monkeypatch.setattr("fedminimax.federation.server.Server.peek", lambda *_, **__: {})
    settings = {"algorithm": "Local_SGDA", "model": "linear", "rounds": 2, "local_steps": 1}
    with pytest.raises(DivergedError, match="non-finite in round 1"):
        train(Config(**settings, primal_lr=0.1))
    assert train(Config(**settings)).metrics[-1]["undone_rounds"] == 1


def test_pre_aggregators_run_first_and_in_the_order_given():
    rows, results = updates(7), []
    for first, second in (("nnm", "arc"), ("arc", "nnm")):
        defence = Defence.of(Config(aggregator="median", pre_aggregator=[first, second]))
        results.append(defence.aggregate(rows, 2, None, (0, "train 1")))
        prepared = getattr(rules, second)(getattr(rules, first)(rows, 2), 2)
        torch.testing.assert_close(results[-1], prepared.median(0).values)
    assert not torch.equal(*results)


def test_an_attacker_sees_the_honest_replies_of_its_own_stratum_alone(monkeypatch):
    monkeypatch.setattr("fedminimax.federation.sampling.hostile_clients", lambda _: np.array([0]))
    seen = []

    def attack(honest, own, factor, rng):
        seen.append(len(honest))
        return own

    sites = write_sites([20, 20, 20, 0, 0, 0, 0, 0])
    play(build(**sites, algorithm="Local_SGDA", rounds=1, byzantine=1, attack=attack))
    assert seen == [2]


@given(st.lists(NUMBERS, min_size=4, max_size=8), st.lists(NUMBERS, max_size=3))
def test_a_rule_holds_each_report_of_the_load_within_the_honest_range(honest, hostile):
    held = winsorised(torch.tensor(honest + hostile, dtype=torch.float64), f=3 if len(hostile) == 3 else 2)
    assert min(honest) <= held.min() <= held.max() <= max(honest)
