"""Hostile clients in whole runs."""

import csv
import functools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedminimax import Config, DivergedError, InputError, train
from fedminimax.config.catalog import ATTACKS
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.aggregators.robust import observed
from fedminimax.federation.sampling import Sampling, hostile_clients
from tests.support import (
    DISTINCT_ALGORITHMS,
    NETWORKS,
    SHARED,
    TO_ROUNDING,
    build,
    final_metrics,
    gap,
    needs_shared,
    play,
    write_clients,
)

TWENTY = {"clients": 20, "clients_per_round": 20, "partition": "iid", "rounds": 40, "study": False}
TWENTY |= {"primal_lr": 0.3, "dual_lr": 0.3}
SEVEN = {"clients": 7, "clients_per_round": 7, "partition": "iid", "rounds": 3, "local_steps": 2}
RULES = ("median", "trimmed_mean", "multi_krum")


@functools.cache
def clean_auc(algorithm):
    return final_metrics(**TWENTY, algorithm=algorithm)["auc"]


@pytest.mark.slow
@pytest.mark.parametrize(("turn", "algorithm"), list(enumerate(["CDMA_NC", "CDMA_ONE", "CODASCA"])))
def test_robust_rules_hold_where_the_mean_fails(turn, algorithm):
    attacked = {**TWENTY, "algorithm": algorithm, "byzantine": 4}
    try:
        assert (
            train(Config(**attacked, attack="sign_flip", attack_factor=10)).metrics[-1]["auc"]
            < clean_auc(algorithm) - 0.1
        )
    except DivergedError:
        assert clean_auc(algorithm) > 0.95
    # Each algorithm pairs rules and attacks in another way. benchmarks/attacks.py runs them all.
    for rule, attack in zip(np.roll(RULES, turn), ("sign_flip", "nan", "label_flip"), strict=True):
        auc = final_metrics(**attacked, aggregator=rule, attack=attack)["auc"]
        assert auc > clean_auc(algorithm) - 0.03, (rule, attack)


@pytest.mark.parametrize("algorithm", DISTINCT_ALGORITHMS)
def test_looking_at_the_replies_changes_nothing(algorithm):
    clients = write_clients(sizes=(6, 9, 12, 5, 4, 9), shape=(1, 8, 8))
    settings = {"dataset": clients, "model": f"{NETWORKS}:normalised", "algorithm": algorithm}
    settings |= {"rounds": 3, "local_steps": 2, "clients_per_round": 4, "drop_ratio": 0.5, "batch_size": 6}
    settings["primal_lr"] = None if algorithm == "FedGAN" else 0.1
    settings["l2"] = 0.1  # Adam would magnify the rounding errors of a bias that BatchNorm cancels.
    streamed, gathered = build(**settings), build(**settings, study=True)
    assert gap(play(gathered).z, play(streamed).z) < TO_ROUNDING
    torch.testing.assert_close(gathered.server.buffers, streamed.server.buffers)
    assert gathered.server.ledger.totals() == streamed.server.ledger.totals()
    assert gathered.server.ledger.take_means() == pytest.approx(streamed.server.ledger.take_means(), rel=1e-3, abs=2e-5)


@pytest.mark.parametrize("algorithm", ["CDMA_ADA", "CODASCA", "FedAvg"])
def test_fields_variates_buffers_and_sample_counts_are_guarded(algorithm):
    sizes = np.full(7, 8)
    sizes[hostile_clients(Sampling.of(Config(clients=7, byzantine=2)))] = 500
    settings = {"dataset": write_clients(sizes, shape=(1, 8, 8)), "model": f"{NETWORKS}:normalised", "rounds": 3}
    settings |= {"algorithm": algorithm, "clients_per_round": 7, "local_steps": 2, "weighting": "samples"}
    parts = build(**settings, byzantine=2, attack="gaussian", attack_factor=1e20, aggregator="trimmed_mean")
    held = [*vars(play(parts)).values(), *parts.server.buffers.values()]
    assert max(tensor.abs().max() for tensor in held) < 100
    assert {int(buffer) for buffer in parts.server.buffers.values() if not buffer.is_floating_point()} == {6}
    assert parts.server.weighting.in_cohort.tolist() == [1] * 7
    assert any("lie about its sample count" in warning for warning in parts.warnings())


def test_a_dropped_reply_is_counted_and_its_client_keeps_no_state():
    parts = build(**SEVEN, algorithm="SCAFFOLD", byzantine=2, attack="nan")
    state = play(parts)
    variates = torch.stack([parts.worker.store.read(client)[0] for client in range(7)])
    assert set(np.flatnonzero(variates.norm(dim=1) == 0)) == set(hostile_clients(parts.worker.sampling))
    assert gap(state.variate, variates.mean(0)) < TO_ROUNDING
    assert parts.server.figures() == {"dropped_replies": 6}


def test_honest_replies_that_are_all_dropped_mean_divergence():
    with pytest.raises(DivergedError):
        train(Config(task="saddle", aggregator="median", dual_lr=1e30, primal_lr=1e30))


def test_variates_still_reach_the_saddle_under_a_robust_rule():
    assert (
        final_metrics(task="saddle", algorithm="SCAFFOLD", aggregator="trimmed_mean", tolerate=0, rounds=150)[
            "distance"
        ]
        < 1e-6
    )


@pytest.mark.parametrize("attack", ATTACKS.names)
def test_every_attack_has_an_effect_and_a_search_has_no_less(attack):
    settings = {**SEVEN, "rounds": 1, "algorithm": "CDMA_NC", "tolerate": 2, "aggregator": "centered_clipping"}
    clean = play(build(**settings)).z
    fixed = build(**settings, byzantine=2, attack=attack)
    assert gap(play(fixed).z, clean) > 1e-6
    searching = build(**settings, byzantine=2, attack=attack, attack_factor="search", search_probes=17)
    play(searching)
    assert harm(searching.server.aggregator.study) >= 0.999 * harm(fixed.server.aggregator.study)


def harm(study):
    honest, result = study["honest_norm"], study["aggregate_norm"]
    return math.sqrt(max(0, honest**2 + result**2 - 2 * honest * result * study["honest_aggregate_cosine"]))


def test_a_search_leaves_a_stateful_rule_as_the_chosen_factor_would():
    # The harm of `empire` grows with the factor until it is clipped, which this radius never does.
    settings = {**SEVEN, "byzantine": 1, "attack": "empire", "aggregator": "centered_clipping", "clip_radius": 1e3}
    searched = play(build(**settings, attack_factor="search", search_probes=3))
    assert gap(searched.z, play(build(**settings, attack_factor=1.1 * 16)).z) < TO_ROUNDING


@pytest.mark.parametrize(("attack", "most_harmful"), [("sign_flip", 160), ("mimic", 0)])
def test_attackers_who_are_alone_in_a_cohort_go_by_their_own_replies(attack, most_harmful, monkeypatch):
    monkeypatch.setattr("fedminimax.federation.sampling.hostile_clients", lambda _: np.arange(7))
    settings = {**SEVEN, "algorithm": "CDMA_NC", "rounds": 1, "byzantine": 1, "attack": attack}
    searching = build(**settings, attack_factor="search", search_probes=3)
    assert torch.equal(play(searching).z, play(build(**settings, attack_factor=most_harmful)).z)


@pytest.mark.parametrize(("task", "flipped"), [("auc", [8, 8, 0, 8]), ("classify", [9, 8, 1, 0])])
def test_flipped_labels(task, flipped):
    assert build(task=task).task.flipped(torch.tensor([0, 1, 8, 9])).tolist() == flipped


@pytest.mark.parametrize("momentum", ["server_momentum", "worker_momentum"])
def test_momentum_on_single_steps_is_torchs(momentum):
    parts = build(task="saddle", algorithm="CDMA_NC", local_steps=1, rounds=5, **{momentum: 0.9})
    z, game = torch.zeros(10, dtype=torch.float64), parts.task.mean_game
    optimiser = torch.optim.SGD([z], lr=0.02, momentum=0.9)
    for _ in range(5):
        z.grad = (game[:, :-1] @ z + game[:, -1]) * torch.tensor([1] * 5 + [-1] * 5)
        optimiser.step()
    assert gap(play(parts).z, z) < 1e-12


def test_the_study_figures():
    figures = observed(torch.tensor([[2.0, 4], [4, 4]]), torch.tensor([[-6.0, -8], [-6, -8]]), torch.tensor([0.0, -2]))
    expected = {"honest_norm": 5, "attack_norm": 10, "aggregate_norm": 2, "honest_max": 4, "attack_max": 8}
    expected |= {"aggregate_max": 2, "honest_attack_cosine": -1, "honest_aggregate_cosine": -0.8}
    assert figures == pytest.approx(
        expected | {"attack_aggregate_cosine": 0.8, "honest_spread": 2**0.5, "attack_spread": 0}
    )


@needs_shared
def test_guerraouis_recipe_learns_logs_each_step_and_promises_nothing(capsys):
    config = Config(recipe="guerraoui", dataset=SHARED / "tables/phishing.libsvm", rounds=150, batch_size=500)
    assert train(config.replace(out="run")).metrics[-1]["accuracy"] > 0.85
    said = capsys.readouterr()
    assert "gives no privacy guarantee" in said.err
    assert "8,400 training and 2,655 test rows" in said.out
    rows = list(csv.DictReader(Path("run/study.csv").read_text().splitlines()))
    events = EventAccumulator("run").Reload()
    for name in set(rows[0]) - {"round"}:
        logged = [event.value for event in events.Scalars(f"study/{name}")]
        assert logged == pytest.approx([float(row[name]) for row in rows], rel=1e-5), name
    # Clipped gradients are at most 0.01 long, so the honest spread is nearly all noise: η·σ·√parameters.
    noise = 2 * (2 * 0.01 / 500) * math.sqrt(2 * math.log(1.25e6)) / 0.2 * math.sqrt(69)
    assert 1 < np.mean([float(row["honest_spread"]) for row in rows]) / noise < 1.5
    assert min(float(row["noise_seconds"]) for row in rows) > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregator": "median", "byzantine": 4}, "median needs 9 replies to tolerate 4 .* --tolerate 3 or less"),
        ({"aggregator": "krum", "tolerate": 3}, "krum needs 9 replies"),
        ({"aggregator": "median", "tolerate": 3, "drop_ratio": 0.5}, "may have 5 replies after drop-outs"),
        ({"aggregator": "median", "tolerate": 2, "pre_aggregator": "bucketing"}, "needs 5 buckets of 2"),
        ({"pre_aggregator": "nnm", "tolerate": 4}, "nnm needs 9 replies"),
        ({"aggregator": "brute", "tolerate": 10, "clients_per_round": 50}, "more than 200,000 subsets"),
        ({"byzantine": 50}, "leaves none of the 50 clients honest"),
        ({"byzantine": 1, "attack": "label_flip", "task": "saddle"}, "does not learn from labels"),
        ({"byzantine": 1, "attack_factor": "serch"}, "a positive number, or search"),
        ({"step_epsilon": 1}, "Give a --clip"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(settings, message):
    with pytest.raises(InputError, match=message):
        build(**settings, strata=False)


@pytest.mark.parametrize(
    ("rules", "needed"),
    [({}, 1), ({"aggregator": "krum"}, 7), ({"aggregator": "median", "pre_aggregator": "bucketing"}, 9)],
)
def test_the_replies_that_a_rule_needs(rules, needed):
    assert Defence.of(Config(tolerate=2, **rules)).replies_needed(20) == needed


def test_the_baselines_face_no_attack():
    train(
        Config(
            **SEVEN | {"clients": 3, "clients_per_round": 3},
            byzantine=1,
            aggregator="median",
            baselines=True,
            out="run",
        )
    )
    assert Config.from_file("run/pooled/config.toml").byzantine == 0
    train(Config(clients=2, rounds=2, partition="iid", max_delay=2, baselines=True, out="late"))
    pooled = Config.from_file("late/pooled/config.toml")
    assert (pooled.algorithm, pooled.local_steps, pooled.max_delay) == ("Local_SGDA", 1, 0)
