"""Robust rules on clients whose labels differ."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedminimax import Config, InputError
from fedminimax.config.catalog import AGGREGATORS
from fedminimax.data.schema import SitePartition
from fedminimax.federation.aggregators.robust import RobustAggregator
from fedminimax.federation.aggregators.strata import Strata, StrataSpec, stratify
from fedminimax.federation.sampling import cohort
from fedminimax.federation.simulation.transport import Simulation
from fedminimax.sites.coordinator.coordination import check_quorum
from fedminimax.training.description import describe_run
from tests.support import TO_ROUNDING, build, final_metrics, gap, play

QUICK = {"model": "linear", "rounds": 25, "local_steps": 4, "primal_lr": 0.1, "dual_lr": 0.1, "study": False}
RULES = [{"aggregator": name} for name in AGGREGATORS.names if name not in ("mean", "brute")]
RULES += [{"aggregator": "trimmed_mean", "pre_aggregator": name} for name in ("nnm", "bucketing", "arc")]


def write_sites(positives, rows=20):
    """Each site has so many positives among its rows."""
    y = np.concatenate([np.arange(rows) < count for count in positives])
    x = np.random.default_rng(0).normal(size=(len(y), 3)) + y[:, None]
    np.savez("sites.npz", x=x, y=y.astype(int), client=np.arange(len(y)) // rows, x_test=x, y_test=y.astype(int))
    return {"dataset": "sites.npz", "positive": [1], "model": "linear", "aggregator": "median"}


def members(parts):
    return [each.tolist() for each in parts.server.strata.members]


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: " ".join(rule.values()))
def test_every_rule_learns_on_clients_sorted_by_label(rule):
    assert final_metrics(**QUICK, **rule)["auc"] > 0.85


@pytest.mark.parametrize(("strata", "heard"), [(True, 3 / 8), (False, 0)])
def test_without_strata_a_rule_overlooks_the_few_holders_of_a_label(strata, heard, monkeypatch):
    deliver = Simulation.deliver

    def ones_from_the_holders(*given):
        for replies in deliver(*given):
            sent = (torch.tensor(replies.clients)[:, None] < 3) + 0 * replies.vectors["update"]
            yield replace(replies, vectors={"update": sent})

    monkeypatch.setattr(Simulation, "deliver", ones_from_the_holders)
    sites = write_sites([20, 20, 20, 0, 0, 0, 0, 0])
    parts = build(**sites, strata=strata, algorithm="Local_SGDA", rounds=1, primal_lr=0.1, score="sigmoid")
    start = parts.server.game.read()[0]
    torch.testing.assert_close(play(parts).z - start, torch.full_like(start, heard))


@pytest.mark.parametrize("algorithm", ["CDMA_ONE", "CODASCA", "Local_SGDA"])
def test_attackers_who_are_all_among_the_few_holders_are_withstood(algorithm, monkeypatch):
    holders = members(build(aggregator="median"))[0]
    monkeypatch.setattr("fedminimax.federation.sampling.hostile_clients", lambda _: np.array(holders[1:3]))
    attacked = {**QUICK, "algorithm": algorithm, "byzantine": 2, "attack_factor": 1000, "rounds": 5}
    parts = build(**attacked, aggregator="median", clients_per_round=20)
    strata, judge, judged = parts.server.strata, RobustAggregator._judge, []

    def noting(self, request, replies, finite):
        results, accepted = judge(self, request, replies, finite)
        judged.extend((replies, replies.rows[name].clone(), result.clone()) for name, result in results.items())
        return results, accepted

    monkeypatch.setattr(RobustAggregator, "_judge", noting)
    play(parts)
    assert len(judged) >= 5
    for replies, rows, result in judged:
        # Where attackers are a minority, each coordinate's median lies between two honest values.
        honest = [rows[inside & ~replies.hostile] for inside in strata.among(replies.clients)]
        lowest = sum(share * own.amin(0) for share, own in zip(strata.shares, honest, strict=True))
        highest = sum(share * own.amax(0) for share, own in zip(strata.shares, honest, strict=True))
        assert replies.hostile.sum() == 2
        assert gap(result.clamp(lowest, highest), result) < TO_ROUNDING
        assert gap(rows.mean(0).clamp(lowest, highest), rows.mean(0)) > TO_ROUNDING


def test_each_class_has_a_stratum_and_a_default_cohort_grows_to_fit():
    parts = build(task="classify", aggregator="median")
    labels = parts.task.dataset.train.labels.numpy()
    commonest = [np.bincount(labels[parts.partition[client]]).argmax() for client in range(50)]
    assert parts.server.strata.of_client.tolist() == commonest
    assert parts.stored_settings()["clients_per_round"] == 30
    assert "; 30 a round" in describe_run(parts.engine, parts.partition, 1)


@pytest.mark.parametrize(
    ("positives", "expected"),
    [
        ([20, 0, 0, 20, 0, 18, 0, 1], [[0, 3, 5], [1, 2, 4, 6, 7]]),
        ([20, 2, 0, 20, 0, 0, 0, 1], [[0, 1, 3], [2, 4, 5, 6, 7]]),  # The next richest makes up the number.
        ([0, 20, 20, 0, 20, 20, 0], [[0, 3, 6], [1, 2, 4, 5]]),  # The negatives can be the few.
        ([9, 7, 19, 15], [[0, 1, 2, 3]]),
        ([1, 1, 1, 12], [[0, 1, 2, 3]]),
        ([2, 3, 2, 5, 2, 4, 1, 3], [[0, 1, 2, 3, 4, 5, 6, 7]]),
    ],
)
def test_who_is_in_which_stratum(positives, expected):
    assert members(build(**write_sites(positives))) == expected


def test_each_of_several_labels_may_need_a_stratum():
    rows = [
        f"{row % 7},{row // 20},{int(row // 20 in (0, 1, 2))},{int(row // 20 in (3, 4, 5))},{row % 2}"
        for row in range(200)
    ]
    np.savetxt("labels.csv", ["x,site,A,B,C", *rows], fmt="%s")
    parts = build(dataset="labels.csv", label="A,B,C", client_column="site", aggregator="median")
    assert members(parts) == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9]]


def test_a_class_that_is_merely_rare_needs_no_stratum():
    y = np.arange(120) % 2
    y[[0, 50]] = 2
    np.savez("rare.npz", x=y[:, None] + 0.5, y=y, client=np.arange(120) // 20, x_test=y[:, None] + 0.5, y_test=y)
    assert len(members(build(task="classify", dataset="rare.npz", aggregator="median"))) == 1


@pytest.mark.parametrize("task", ["auc", "classify"])
def test_clients_that_are_alike_train_as_without_strata(task):
    settings = QUICK | {"task": task, "partition": "iid", "aggregator": "centered_clipping", "rounds": 3}
    assert torch.equal(play(build(**settings)).z, play(build(**settings, strata=False)).z)


def test_the_result_is_each_stratums_median_by_its_share(monkeypatch):
    deliver = Simulation.deliver

    def squares(*given):
        for replies in deliver(*given):
            sent = torch.tensor(replies.clients)[:, None] ** 2 + 0 * replies.vectors["update"]
            yield replace(replies, vectors={"update": sent})

    monkeypatch.setattr(Simulation, "deliver", squares)
    sites = write_sites([20, 20, 20, 0, 0, 0, 0, 0])
    parts = build(**sites, algorithm="Local_SGDA", rounds=1, primal_lr=0.1, score="sigmoid")
    start = parts.server.game.read()[0]
    assert gap(play(parts).z - start, torch.full_like(start, 3 / 8 * 1**2 + 5 / 8 * 5**2)) < TO_ROUNDING


def test_every_stratum_keeps_enough_replies_after_drop_outs_and_all_its_clients_take_turns():
    parts = build(aggregator="median", drop_ratio=0.5)
    strata = parts.server.strata
    cohorts = [cohort(parts.config, round, "train 1", strata=strata) for round in range(200)]
    assert {count for each in cohorts for count in np.bincount(strata.of_client[each])} == {3, 4}
    assert set(np.concatenate(cohorts)) == set(range(50))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "fixes"),
    [
        ({"clients": 20}, 2),
        ({"clients_per_round": 5}, 1),
        ({"tolerate": 4}, 3),
        ({"tolerate": 4, "clients_per_round": 6}, 3),
        ({"aggregator": "krum", "drop_ratio": 0.5}, 3),
    ],
    ids=str,
)
def test_every_fix_that_a_refusal_names_leads_to_a_run_that_learns(settings, fixes):
    settings = QUICK | {"aggregator": "median"} | settings
    with pytest.raises(InputError) as refusal:
        build(**settings)
    advice = str(refusal.value).partition("Give ")[2].split(", or ")
    assert len(advice) == fixes
    for flags in advice:
        changes = {name.replace("-", "_"): value for name, value in re.findall(r"--([\w-]+) (\w+)", flags)}
        assert final_metrics(**settings | changes)["auc"] > 0.85, flags


def test_one_site_with_all_the_positives_is_refused():
    with pytest.raises(InputError, match=r"only 1 can be found for the positive rows\. Give --aggregator mean,"):
        build(**write_sites([15, 0, 0, 0, 0, 0]))


def test_a_private_run_never_looks_at_the_labels_for_strata():
    private = {"dp": "example", "epsilon": 4, "rounds": 1}
    for positives in ([20, 20, 20, 0, 0, 0, 0], [5] * 7):
        with pytest.raises(InputError, match="give the labels away"):
            build(**write_sites(positives), **private)
    assert len(members(build(**write_sites([20, 20, 20, 0, 0, 0, 0]), **private, strata=False))) == 1
    sparse = {"aggregator": "median", "partition": "iid", "clients": 400}
    assert (len(members(build(**sparse))), len(members(build(**sparse, **private)))) == (2, 1)


def test_a_site_that_has_not_told_its_labels_goes_with_the_others():
    parts = build(**write_sites([20, 20, 20, 0, 0, 0, 0]))
    told = np.array([[0, 20]] * 3 + [[20, 0]] * 4 + [[0, 0]])
    with_late = SitePartition(np.arange(0), np.zeros(8, int), np.full(8, 20), told=told)
    strata = stratify(parts.task, with_late, StrataSpec.of(parts.config))
    assert strata.of_client.tolist() == [0, 0, 0, 1, 1, 1, 1, 1]


def test_a_run_stops_rather_than_go_on_without_a_stratum(monkeypatch):
    deliver = Simulation.deliver
    monkeypatch.setattr(Simulation, "deliver", lambda self, request, cohort: deliver(self, request, cohort[1:]))
    with pytest.raises(InputError, match="needs 3 replies from the stratum 'positive', and only 2 came"):
        play(build(**write_sites([20, 20, 20, 0, 0, 0, 0, 0])))


def test_a_quorum_must_leave_every_stratum_enough_replies():
    config = Config(aggregator="median", clients=10, clients_per_round=10)
    strata = Strata(["positive", "others"], np.repeat([0, 1], [4, 6]), [4, 6])
    check_quorum(config, strata, 9)
    with pytest.raises(InputError, match="Give --quorum 9"):
        check_quorum(config, strata, 8)


@pytest.mark.parametrize(
    ("settings", "tolerate"),
    [
        ({}, 0),
        ({"aggregator": "median"}, 1),
        ({"aggregator": "median", "byzantine": 2}, 2),
        ({"pre_aggregator": "nnm"}, 1),
        ({"max_delay": 2, "filter": "kardam"}, 1),
        ({"aggregator": "median", "recipe": "published"}, 0),
    ],
)
def test_a_defence_tolerates_one_by_default(settings, tolerate):
    assert Config(**settings).tolerate == tolerate


def test_the_opening_lines_name_the_strata():
    parts = build(**write_sites([20, 20, 20, 0, 0, 0, 0, 0, 0]))
    lines = describe_run(parts.engine, parts.partition, 1)
    assert "median; tolerates 1\nstrata   positive: 3 a round of 3 clients; others: 5 a round of 6 clients" in lines
