"""One objective: the pooled rows' by default, and a loss that follows the weights where they are equal."""

import numpy as np
import pytest
import torch

from fedminimax import Config
from fedminimax.algorithms import FedAvg
from fedminimax.config import migrations
from fedminimax.federation.build_server import weighting_of
from fedminimax.federation.sampling import draw_by_inclusion, weighting_for
from fedminimax.federation.simulation.transport import Simulation
from tests.support import build, gap, play, write_clients

SIZES = np.array([400, 90, 30, 12, 5, 2, 1])


@pytest.mark.parametrize("cohort", [1, 3, 6])
def test_a_cohorts_mean_is_unbiased_for_the_pooled_rows(cohort):
    weighting, rng = weighting_for("pooled", SIZES, cohort), np.random.default_rng(0)
    say = np.zeros(len(SIZES))
    for _ in range(4000):
        drawn = draw_by_inclusion(weighting.inclusion, rng)
        assert len(set(drawn)) == cohort
        say[drawn] += weighting.in_cohort[drawn] / weighting.in_cohort[drawn].sum() / 4000
    assert say == pytest.approx(SIZES / SIZES.sum(), abs=0.015 / cohort)


@pytest.mark.parametrize("task", ["auc", "classify", "robust", "fair"])
def test_a_step_by_unequal_clients_is_a_step_on_the_pooled_rows(task):
    common = {"dataset": write_clients(), "task": task, "algorithm": "AFL", "batch_size": 100, "rounds": 3}
    # A mean of projected steps is no projected mean, so the perturbation and the AUC's variables have no bound here.
    common |= {"model": "linear", "primal_lr": 0.3, "radius": 0, "score": "sigmoid"}
    assert gap(play(build(**common)).z, play(build(**common, partition="iid", clients=1)).z) < 1e-6


@pytest.mark.parametrize(
    ("settings", "is_pooled"),
    [
        ({}, True),
        ({"recipe": "published"}, True),
        ({"weighting": "equal"}, False),
        ({"aggregator": "median", "strata": False}, False),
        ({"dp": "client", "epsilon": 3, "statistics_epsilon": 0}, False),
        ({"weighting": "samples", "clients_per_round": 1}, False),
    ],
)
def test_the_positive_share_follows_the_weights(settings, is_pooled):
    client, y = np.repeat([0, 1, 2], [10, 20, 70]), np.arange(100) < 15
    np.savez("a.npz", x=np.zeros((100, 2)), y=y, client=client, x_test=np.zeros((100, 2)), y_test=y)
    assert build(dataset="a.npz", rounds=1, **settings).task.p == pytest.approx(0.15 if is_pooled else (1 + 0.25) / 3)


def test_under_equal_weights_no_shift_of_all_scores_lowers_the_loss():
    parts = build(dataset=write_clients(sizes=(2, 4, 40)), model="linear", weighting="equal", algorithm="CDMA_ONE")
    field = parts.server.ask(parts.algorithm.collect, start=torch.zeros(parts.server.game.size))["field"]
    biases = parts.server.game.views(field)[1]
    assert biases.abs().max() < 1e-7


def test_dealt_clients_within_5_percent_weigh_alike_and_the_datas_own_by_their_rows():
    def weights(sizes, **settings):
        return weighting_of(Config(**settings), FedAvg, np.array(sizes), 3).in_cohort.tolist()

    assert weights([100, 105, 102], partition="iid") == [1, 1, 1]
    assert weights([100, 106, 102], partition="iid") == [100, 106, 102]
    assert weights([100, 105, 102], partition="natural") == [100, 105, 102]
    stored = migrations.completed({"dataset": "digits", "partition": "natural", "weighting": "pooled"})
    assert weights([100, 105, 102], **stored) == [1, 1, 1]


@pytest.mark.parametrize("settings", [{"algorithm": "SCAFFOLD"}, {"weighting": "samples"}], ids=str)
def test_stored_variates_and_samples_draw_evenly_and_weigh_by_size(settings):
    weighting = build(dataset=write_clients((6, 9, 30)), clients_per_round=2, **settings).server.weighting
    assert (weighting.inclusion, weighting.in_cohort.tolist()) == (None, [6, 9, 30])


def test_algorithms_that_draw_alike_train_on_the_same_cohorts(monkeypatch):
    deliver, cohorts = Simulation.deliver, []

    def noting(self, request, cohort):
        if request.method == "train":
            cohorts[-1].append(cohort.tolist())
        return deliver(self, request, cohort)

    monkeypatch.setattr(Simulation, "deliver", noting)
    for algorithm in ("Local_SGDA", "CDMA_ONE", "CODASCA"):
        cohorts.append([])
        play(build(algorithm=algorithm, model="linear", rounds=3, local_steps=1, drop_ratio=0.5, weighting="equal"))
    assert cohorts[0] == cohorts[1] == cohorts[2]
    assert cohorts[0][0] != cohorts[0][1]
