from collections import Counter

import pytest
import torch

from fedminimax import Config, DivergedError, InputError, train
from fedminimax.federation.aggregators.filters import Arrival, FilterSpec, Verdict, Zeno, filter_for
from fedminimax.federation.simulation.transport import Simulation
from tests.support import NETWORKS, TO_ROUNDING, build, gap, play

MAJORITY = {"max_delay": 10, "byzantine": 12, "rounds": 1500, "eval_every": 1500}
PAPER = {"filter_rule": "paper", "primal_lr": 0.1}


@pytest.mark.slow
@pytest.mark.parametrize(("task", "metric", "least"), [("classify", "accuracy", 0.85), ("auc", "auc", 0.9)])
def test_zeno_learns_against_a_hostile_majority_and_no_filter_does_not(task, metric, least):
    last = train(Config(**MAJORITY, task=task, filter="zeno++")).metrics[-1]
    assert last[metric] > least
    assert last["false_negatives"] < 1 - last["false_positives"]
    try:
        last = train(Config(**MAJORITY | {"rounds": 300}, task=task)).metrics[-1]
    except DivergedError:
        return
    assert last[metric] < least - 0.25


def test_a_worker_starts_from_one_of_the_last_versions_and_its_update_is_added_to_the_newest(monkeypatch):
    starts, deliver = [], Simulation.deliver
    monkeypatch.setattr(Simulation, "deliver", lambda *given: starts.append(given[1].arguments) or deliver(*given))
    parts = build(task="saddle", max_delay=4, clients=1, partition="natural")
    versions, game, delays = [parts.algorithm.start(parts.server.game.read()[0])], parts.task.mean_game, Counter()
    for _ in range(200):
        state = parts.algorithm.round(versions[-1], parts.server)
        parts.server.end_round(state.z)
        start = starts[-1]["start"]
        delays[[torch.equal(start, version.z) for version in reversed(versions)].index(True)] += 1
        field = (game[:, :-1] @ start + game[:, -1]) * torch.tensor([1] * 5 + [-1] * 5)
        assert gap(state.z, versions[-1].z - 0.02 * field) < 1e-12
        versions.append(state)
    assert sorted(delays) == [0, 1, 2, 3]
    assert min(delays.values()) > 30


def test_no_delay_is_a_round_of_one_client():
    settings = {"algorithm": "Local_SGDA", "clients": 20, "partition": "iid", "local_steps": 2, "batch_size": 8}
    settings |= {"rounds": 6, "clients_per_round": 1, "model": f"{NETWORKS}:normalised"}
    settings |= {"primal_lr": 0.3, "dual_lr": 0.3}
    late, plain = build(**settings, max_delay=1), build(**settings)
    assert gap(play(late).z, play(plain).z) < TO_ROUNDING
    torch.testing.assert_close(late.server.buffers, plain.server.buffers)


def arrival(z, gradient, client=0, start=None, delay=0):
    return Arrival(client, 0, (0.1, 0.1), 1, -0.1 * gradient, z if start is None else start, delay, z, {}, None, None)


def filter_of(parts):
    return filter_for(FilterSpec.of(parts.config), parts.engine)


def servers_field(parts):
    rows = parts.task.dataset.validation
    loss = torch.nn.functional.cross_entropy(parts.task.model(rows.inputs(slice(None))), rows.labels)
    return torch.cat([slope.flatten() for slope in torch.autograd.grad(loss, list(parts.task.model.parameters()))])


@pytest.mark.parametrize("rate", [0.1, 1e-4])
def test_zenos_code_charges_for_the_length_that_was_sent(rate):
    parts = build(task="classify", model="linear", max_delay=2, filter="zeno++", primal_lr=0.5)
    zeno, z, v = filter_of(parts), parts.server.game.read()[0], servers_field(parts)
    # For g = a·v, 0.1·‖v‖² − 0.001·a²·‖v‖² ≥ 0 up to a = 10.
    for length, taken in ((9.9, True), (10.1, False), (0.01, True), (-0.01, False)):
        verdict = zeno.judge(arrival(z, v)._replace(rates=(rate, rate), update=-rate * length * v))
        assert verdict.accepted == taken
        torch.testing.assert_close(verdict.update / rate, -v * taken)


@pytest.mark.parametrize(("rule", "delays"), [("code", {0, 1, 2}), ("paper", {0, 1})])
def test_zenos_code_counts_delays_up_to_the_largest(rule, delays, monkeypatch):
    seen = set()
    monkeypatch.setattr(Zeno, "judge", lambda _, late: seen.add(late.delay) or Verdict(True, late.update, None))
    play(build(model="linear", max_delay=2, filter="zeno++", filter_rule=rule, rounds=40))
    assert seen == delays


@pytest.mark.parametrize(
    ("settings", "rho", "slack"),
    [
        ({"task": "classify"}, 0.001, 0),
        ({"task": "classify", "filter_rule": "paper"}, 0.004, 0.1),
        ({"task": "classify", "recipe": "published"}, 0.004, 0.1),
        ({"task": "auc", "recipe": "published"}, 0.004, 0),
    ],
)
def test_zenos_defaults_follow_its_rule(settings, rho, slack):
    config = Config(**settings, max_delay=2, filter="zeno++", primal_lr=0.2)
    assert (config.zeno_rho, config.zeno_slack) == (rho, slack)


def test_zenos_test_is_the_papers():
    parts = build(task="classify", model="linear", max_delay=2, filter="zeno++", zeno_slack=0.01, **PAPER)
    zeno, z, v = filter_of(parts), parts.server.game.read()[0], servers_field(parts)
    across = v.flip(0) - v * (v.flip(0) @ v) / (v @ v)
    edge = (0.002 - 0.1 * 0.01 / (v @ v).item()) / 0.1  # the cosine at which η⟨v, g⟩ − ρ‖g‖² = −ηε
    for cosine, taken in ((edge + 0.005, True), (edge - 0.005, False), (1, True), (-1, False)):
        direction = cosine * v / v.norm() + (1 - cosine**2) ** 0.5 * across / across.norm()
        verdict = zeno.judge(arrival(z, 1e25 * direction))
        assert verdict.accepted == taken
        torch.testing.assert_close(verdict.update, -0.1 * v.norm() * direction * taken)


def test_kardam_damps_and_refuses_frequent_and_rough_workers():
    parts = build(task="saddle", max_delay=2, filter="kardam", clients=4, tolerate=1, partition="natural", **PAPER)
    kardam, one = filter_of(parts), torch.ones(10, dtype=torch.float64)
    assert [kardam.judge(arrival(one, one, client)).accepted for client in (2, 3)] == [0, 0]  # Too few to go by.
    torch.testing.assert_close(kardam.judge(arrival(one, one, delay=3)).update, -0.1 * one / 4)
    assert [kardam.judge(arrival(one, one, client)).accepted for client in (1, 0, 2, 1, 3)] == [1, 0, 1, 0, 1]
    # Workers 2 and 3 show a coefficient of 2, and the last move was 0.1·‖1‖: a gradient may be 0.2·‖1‖ from the last.
    assert [kardam.judge(arrival(2 * one, 3 * one, client)).accepted for client in (2, 3)] == [0, 0]
    assert [kardam.judge(arrival(one, g * one, client)).accepted for client, g in ((0, 1.21), (0, 1.19))] == [0, 1]


def test_kardams_code_cuts_at_two_thirds_of_the_workers_largest_recent_ratios():
    parts = build(task="saddle", max_delay=2, filter="kardam", clients=6, tolerate=0, partition="natural")
    kardam, one = filter_of(parts), torch.ones(10, dtype=torch.float64)

    def takes(client, ratio):
        """The last accepted gradient is 1, and the last move 0.1·‖1‖."""
        kardam.memory |= {"gradient": one, "move": 0.1 * 10**0.5, "refusals": 0}
        return kardam.judge(arrival(one, (1 + ratio / 10) * one, client)).accepted

    for client, ratio in enumerate((1, 2, 3, 4, 5, 6)):
        takes(client, ratio)
    assert [takes(5, 4.1), takes(5, 3.9), takes(5, 3.9)] == [False, True, True]
    # Worker 3's ratio of 4 sets the cut until 25 newer ones have pushed it out. Then worker 2's does.
    for _ in range(24):
        takes(3, 0.5)
    assert takes(5, 3.9)
    takes(3, 0.5)
    assert [takes(5, 3.1), takes(5, 2.9)] == [False, True]
    rough = [kardam.judge(arrival(one, 100 * one, 5)).accepted for _ in range(7)]
    assert rough == [False] * 6 + [True]


def test_kardam_takes_most_honest_updates_and_no_flipped_one():
    settings = {"task": "classify", "model": "linear", "max_delay": 10, "primal_lr": 0.3, "rounds": 400}
    last = train(Config(**settings, filter="kardam", byzantine=2, charts=False)).metrics[-1]
    assert last["false_positives"] < 0.25
    assert last["false_negatives"] == 0
    assert last["accuracy"] > 0.85


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "rule"), [(1, "code"), (3, "paper")])
def test_kardam_neither_stalls_nor_lets_a_huge_update_through(seed, rule):
    settings = {"task": "classify", "max_delay": 10, "byzantine": 2, "attack": "gaussian", "attack_factor": 1e6}
    first, *_, last = train(Config(**settings, filter="kardam", filter_rule=rule, rounds=400, seed=seed)).metrics
    assert last["false_negatives"] == 0
    assert last["accepted_share"] > 0.04
    assert last["test_loss"] < first["test_loss"]


@pytest.mark.parametrize("name", ["zeno++", "kardam", "server_only"])
def test_filters_keep_attackers_from_the_buffers(name):
    settings = {"model": "four-conv", "task": "classify", "max_delay": 3, "batch_size": 4, "rounds": 25, "clients": 7}
    parts = build(**settings, filter=name, byzantine=2, attack="gaussian", attack_factor=1e6, primal_lr=1e-12)
    before = parts.server.buffers
    play(parts)
    for key in (key for key in before if "running" in key):
        assert 0 < (parts.server.buffers[key] - before[key]).abs().max() < 10


def test_the_server_alone_steps_once_for_each_refresh():
    alone = {"task": "classify", "max_delay": 5, "filter": "server_only"}
    first, tenth, eleventh = (play(build(**alone, rounds=rounds, byzantine=rounds)).z for rounds in (1, 10, 11))
    assert torch.equal(first, tenth)
    assert not torch.equal(tenth, eleventh)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filter": "kardam", "max_delay": 0}, "Add --max-delay"),
        ({"clients_per_round": 4}, "one by one"),
        ({"aggregator": "median"}, "Use --filter"),
        ({"byzantine": 1, "attack": "little"}, "sees no honest reply"),
        ({"filter": "kardam", "byzantine": 7}, "more than 21 clients"),
        ({"filter": "zeno++", "optimiser": "adam"}, "Give --optimiser sgd"),
        ({"filter": "zeno++", "validation_share": 0}, "needs rows at the server"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build(**{"max_delay": 5} | settings)
