from dataclasses import replace

import numpy as np
import pytest
import torch

from fedminimax import Config, DivergedError, train
from fedminimax.federation.auto_rate import AutoRate
from fedminimax.federation.load import LOAD, Overshoot
from fedminimax.federation.messages import Request
from fedminimax.federation.outcome import Verdict
from tests.support import CHECKOUT, NETWORKS, assert_same_run, build, final_metrics, metrics, play


def write_rows(scale, path="rows.npz"):
    """Synthetic rows whose label follows from two of their columns."""
    x = np.random.default_rng(0).normal(size=(1200, 6))
    np.savez(path, x=scale * x, y=x[:, 0] + x[:, 1] > 1)
    rows = {"dataset": path, "scale_inputs": False}
    return rows | {"partition": "iid", "clients": 8, "algorithm": "CDMA_NC", "local_steps": 5}


def test_the_overshoot_is_that_of_the_formula():
    parts = build(task="classify", model="linear")
    overshoot, field = (
        Overshoot(parts.server.game, rate=0.5, cohort=8, clients=1),
        torch.zeros(1, parts.server.game.size),
    )
    for value in (3, -1, 2):
        field[0, 0] = value  # In place, as an algorithm may.
        overshoot.note_field(field)
        overshoot.note_step(field, field)
    entropy = np.log(10)  # The digits are about equally common.
    assert overshoot.load().item() == pytest.approx(0.5 * (16 + 9 + 4 / 8) / 2 / (entropy * (3 + 3 / 30)), rel=1e-3)


def test_the_rate_settles_where_the_load_meets_its_aim():
    rule = AutoRate.starting(Config())
    for _ in range(301):
        rule.observe(load=rule.rate / 0.2, verdict=Verdict(), schedule=1)
    assert rule.rate == pytest.approx(0.2 / np.sqrt(1 + 300 / 100), rel=0.08)  # It lags an aim that falls.


def test_the_rate_does_not_make_up_for_a_decay():
    rule = AutoRate.starting(Config())
    for round in range(200):
        factor = 1 if round < 50 else 0.1
        rule.observe(load=factor * rule.rate / 0.2, verdict=Verdict(), schedule=factor)
    assert rule.rate < 0.2


def test_inputs_a_hundred_times_as_large_get_a_rate_to_match():
    rates = []
    for scale in (3, 300):
        parts = build(**write_rows(scale), model="linear", rounds=150)
        play(parts)
        assert parts.evaluator.evaluate_all().metrics["auc"] > 0.98
        rates.append(parts.server.rates.primal)
    assert 3e3 < rates[0] / rates[1] < 3e4  # The curvature is 10,000 times as high.


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "CODASCA", "server_momentum": 0.5, "model": f"{NETWORKS}:normalised"},
        {"algorithm": "SCAFFOLD", "aggregator": "centered_clipping", "worker_momentum": 0.5},
        {"algorithm": "SCAFFOLD", "dp": "example", "epsilon": 5, "local_steps": 2, "model": "linear"},
    ],
)
def test_a_round_that_runs_away_leaves_no_trace_but_its_cost(settings):
    parts = build(partition="iid", clients=4, rounds=3, **settings)
    server, algorithm = parts.server, parts.algorithm
    state = server.play(algorithm, algorithm.start(server.game.read()[0]))

    def memory():
        rows = torch.stack([parts.worker.store.read(client) for client in range(4)])
        centres = server.channel.memory
        return rows, dict(server.buffers), server.state_dict()["velocity"], dict(centres), dict(server.ledger.sums)

    before, sent, spent = memory(), server.ledger.bytes_up, server.figures().get("epsilon")
    server.auto_rate.wanted = 1e4
    torch.testing.assert_close(vars(server.play(algorithm, state)), vars(state), rtol=0, atol=0)
    torch.testing.assert_close(memory(), before, rtol=0, atol=0)
    assert (server.round, server.auto_rate.undone, server.ledger.bytes_up) == (2, 1, 2 * sent)
    assert server.rates.primal == pytest.approx(5e3, rel=0.03)
    assert spent is None or server.figures()["epsilon"] > spent


def test_a_run_with_undone_rounds_logs_its_rate_and_resumes_to_the_bit():
    settings = write_rows(1000) | {"algorithm": "CODASCA", "eval_every": 2}
    train(Config(**settings, rounds=12, out="unbroken"))
    for rounds in (2, 6, 12):
        train(Config(**settings, rounds=rounds, out="broken"))
    assert_same_run("broken", "unbroken")
    last = metrics("unbroken")[-1]
    assert last["undone_rounds"] > 0
    assert last["primal_lr"] < 1e-3


def test_a_run_that_cannot_recover_says_so():
    with pytest.raises(DivergedError, match="20 rounds up to round 20 all ran away"):
        train(Config(**write_rows(1e15), rounds=50))


@pytest.mark.slow
@pytest.mark.parametrize("lie", [0, -1e30, 1e30])
def test_hostile_clients_cannot_steer_the_rate(lie):
    def final_rate(liars):
        parts = build(**write_rows(1), aggregator="median", tolerate=2, rounds=30)
        honest = parts.worker.answer

        def answer(request, clients):
            for replies in honest(request, clients):
                told = torch.where(torch.tensor(replies.clients) < liars, lie, replies.reports[LOAD])
                yield replace(replies, reports=replies.reports | {LOAD: told})

        parts.worker.answer = answer
        play(parts)
        assert not parts.server.auto_rate.undone
        return parts.server.rates.primal

    assert 0.5 < final_rate(liars=2) / final_rate(liars=0) < 2


def test_a_private_clients_load_shares_the_bound_of_its_update():
    parts = build(dp="client", epsilon=3, clip=0.01, partition="iid", rounds=2)
    parts.server.budget.multipliers = [0]
    request = Request("train", 0, "train 1", {"start": parts.server.game.read()[0]}, {}, parts.server.rates_at(1))
    (replies,) = parts.worker.answer(request, np.arange(4))
    # Each update is far longer than the clip, so each tells the highest load, 2, as a quarter of the bound.
    assert replies.reports[LOAD].tolist() == pytest.approx([2] * 4)
    assert replies.vectors["update"].norm(dim=1).tolist() == pytest.approx([0.01 * np.sqrt(1 - 1 / 16)] * 4)


def test_private_examples_report_nothing_for_the_rate():
    parts = build(dp="example", epsilon=3, model="linear", local_steps=2, rounds=2)
    request = Request("train", 0, "train 1", {"start": parts.server.game.read()[0]}, {}, parts.server.rates)
    assert [replies.reports for replies in parts.worker.answer(request, np.arange(2))] == [{}]


def test_a_users_algorithm_needs_no_rate():
    assert final_metrics(algorithm=f"{CHECKOUT}/examples/algorithm.py:ServerMomentum", rounds=100)["auc"] > 0.95


def test_rates_that_are_given_are_the_servers():
    assert build(primal_lr=0.3, dual_lr=0.2).server.rates == (0.3, 0.2)
    assert (Config().primal_lr, Config().dual_lr) == ("auto", "auto")


def test_the_rate_does_not_grow_unless_that_helps_but_still_falls():
    rule = AutoRate.starting(Config())
    first = rule.rate
    rule.observe(load=1e-9, verdict=Verdict(help=0), schedule=1)
    assert (rule.rate, rule.is_rising) == (first, False)
    rule.observe(load=4, verdict=Verdict(help=0), schedule=1)
    assert rule.rate < first / 2


def test_half_a_harmful_rate_is_a_ceiling_that_stays_once_the_loss_has_settled():
    rule = AutoRate(wanted=1, highest=100, ceiling=100, last=1, rounds=10)
    rule.back_off()
    for has_settled, ceiling in ((True, 0.5), (False, 0.5 * 1.02**100)):
        for _ in range(100):
            rule.observe(load=1e-9, verdict=Verdict(has_settled=has_settled), schedule=1)
        assert rule.rate == pytest.approx(ceiling, rel=0.03)


def test_the_rate_stays_positive_however_high_the_loads():
    rule = AutoRate.starting(Config())
    for _ in range(2000):
        rule.observe(load=29, verdict=Verdict(), schedule=1)
    assert rule.rate > 0
