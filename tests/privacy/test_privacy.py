import json
import math
from dataclasses import dataclass

import dp_accounting
import numpy as np
import pytest
import torch
from safetensors import safe_open

from fedminimax import Algorithm, Config, InputError, Reply, State, train
from fedminimax.cli import main
from fedminimax.federation.messages import Request
from fedminimax.federation.noise import Noise
from fedminimax.federation.simulation.transport import Simulation
from fedminimax.privacy.accounting import ORDERS, Exposure
from tests.support import NETWORKS, TO_ROUNDING, build, gap, metrics, play, status, write_clients

SMALL = {"epsilon": 4, "delta": 1e-5, "rounds": 5, "local_steps": 3, "clients": 10, "clients_per_round": 10}
# These tests are of the training's own account.
SMALL |= {"statistics_epsilon": 0}
CDMA = SMALL | {"algorithm": "CDMA_ONE"}


def reference_epsilon(events):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for event, count in events:
        accountant.compose(event, count)
    return accountant.get_epsilon(1e-5)


@pytest.fixture
def noiseless(monkeypatch):
    return lambda: monkeypatch.setattr(Noise, "added", lambda self, rows, deviations: rows)


def replies(parts, method, clients, **arguments):
    request = Request(
        method, 0, f"{method} 1", {"start": parts.server.game.read()[0], **arguments}, {}, parts.server.rates
    )
    groups = list(parts.worker.answer(request, np.array(clients)))
    return {name: torch.cat([group.vectors[name] for group in groups]) for name in groups[0].vectors}


@pytest.mark.parametrize(("poisson", "expected"), [(True, 7.05), (False, 14.05)])
def test_epsilon_is_the_reference_for_10_of_100_over_100_rounds(poisson, expected):
    exposure = Exposure(10, 100, poisson)
    assert exposure.epsilon({1: 100}, 1, 1e-5) == pytest.approx(expected, rel=0.005)
    assert exposure.multiplier({1: 100}, expected, 1e-5) == pytest.approx(1, abs=0.004)


@pytest.mark.parametrize(
    ("poisson", "multiplier", "rounds"), [(False, 0.7, 10**6), (False, 8, 100), (False, 2, 3), (True, 0.4, 60)]
)
def test_the_orders_that_are_skipped_could_not_have_given_a_lower_epsilon(poisson, multiplier, rounds):
    gaussian, relations = dp_accounting.GaussianDpEvent(multiplier), dp_accounting.NeighboringRelation
    if poisson:
        relation, event = relations.ADD_OR_REMOVE_ONE, dp_accounting.PoissonSampledDpEvent(0.2, gaussian)
    else:
        relation, event = relations.REPLACE_ONE, dp_accounting.SampledWithoutReplacementDpEvent(100, 20, gaussian)
    expected = dp_accounting.rdp.RdpAccountant(ORDERS, relation).compose(event, rounds).get_epsilon(1e-6)
    assert Exposure(20, 100, poisson).epsilon({1: rounds}, multiplier, 1e-6) == pytest.approx(expected)


def test_a_client_level_run_at_the_reference_gets_a_multiplier_of_one():
    settings = {"dp": "client", "clients": 100, "clients_per_round": 10, "rounds": 100, "epsilon": 14.05, "delta": 1e-5}
    settings |= {"statistics_epsilon": 0}
    for algorithm, vectors in (("FedAvg", 1), ("CDMA_ONE", 2)):
        multiplier = build(**settings, algorithm=algorithm, local_steps=1).server.budget.multiplier(0)
        assert multiplier == pytest.approx(math.sqrt(vectors), abs=0.003)


def test_clients_with_variates_get_no_credit_for_being_sampled(monkeypatch):
    parts, asked, deliver = (
        build(**SMALL | {"clients_per_round": 3}, dp="client", algorithm="CODASCA"),
        [],
        Simulation.deliver,
    )
    monkeypatch.setattr(Simulation, "deliver", lambda *given: asked.extend(given[2]) or deliver(*given))
    play(parts)
    gaussian = dp_accounting.GaussianDpEvent(parts.server.budget.multiplier(0))
    assert reference_epsilon([(gaussian, 2 * int(np.bincount(asked).max()))]) == pytest.approx(4, rel=0.01)


def test_both_of_cdmas_phases_are_counted_for_each_size_of_client():
    settings = SMALL | {"clients": 2, "clients_per_round": 2, "dataset": write_clients((40, 400)), "batch_size": 8}
    parts = build(**settings, dp="example", algorithm="CDMA_ONE")
    play(parts)
    budget, gaussian = parts.server.budget, dp_accounting.GaussianDpEvent
    for client, size in enumerate((40, 400)):
        step = dp_accounting.PoissonSampledDpEvent(8 / size, gaussian(budget.multiplier(client) / math.sqrt(2)))
        collection = gaussian(budget.multiplier(client, all_rows=True))
        assert 3.9 < reference_epsilon([(step, 5 * 3), (collection, 5)]) <= 4
    assert 3.99 < budget.spent() <= 4


@pytest.mark.parametrize("more", [{}, {"aggregator": "median", "strata": False}], ids=["shared", "local"])
def test_the_noise_in_clients_replies_has_the_calibrated_deviation(more, noiseless):
    parts = build(**SMALL, **more, dp="client", algorithm="SCAFFOLD", clip=0.05, primal_lr=0.1)
    zero = parts.server.game.per_player(0, 0)
    noisy = replies(parts, "train", range(10), variate=zero)
    noiseless()
    parts.worker.store.discard(range(10))
    exact = replies(parts, "train", range(10), variate=zero)
    for name, bound in {"update": 0.05, "variate": 0.05 / (0.1 * 3)}.items():
        noise = noisy[name] - exact[name]
        seen = noise if more else noise.sum(0)
        assert seen.std().item() == pytest.approx(2 * bound * parts.server.budget.multiplier(0), rel=0.04)
        assert exact[name].norm(dim=1).max().item() == pytest.approx(bound, rel=1e-5)


def test_the_noise_in_fields_has_the_calibrated_deviation_and_is_fresh_for_each_call(noiseless):
    parts = build(**CDMA | {"local_steps": 1}, dp="example", clip=0.5, primal_lr=0.1, dual_lr=0.1, privacy_seed=1)
    budget, zero = parts.server.budget, parts.server.game.per_player(0, 0)
    noisy = replies(parts, "collect", [3])["field"]
    # The two fields of a first step are equal, so the update is nothing but two draws of noise.
    update = replies(parts, "train", [3], mean_field=zero)["update"]
    assert update.std().item() == pytest.approx(0.1 * math.sqrt(2) * 0.5 * budget.multiplier(3) / 10, rel=0.04)
    noiseless()
    noise = (noisy - replies(parts, "collect", [3])["field"]) * len(parts.partition[3])
    assert noise.std().item() == pytest.approx(0.5 * budget.multiplier(3, all_rows=True), rel=0.04)


@pytest.mark.parametrize("task", ["auc", "classify", "robust", "gan"])
@pytest.mark.parametrize("wild", [3, 1e30, math.nan])
def test_replacing_an_example_or_a_client_moves_the_sum_by_at_most_twice_the_clip(task, wild, noiseless):
    noiseless()
    model = {"model": f"{NETWORKS}:plain_gan"} if task == "gan" else {}
    for dp, replaced in (("example", 1), ("client", 100)):
        parts = build(**CDMA, **model, task=task, dp=dp, clip=0.01, primal_lr=1 / 3, privacy_seed=1, partition="iid")
        train_rows, rows = parts.task.dataset.train, parts.partition[0]
        vars(train_rows)["values"] = train_rows.inputs(slice(None))
        before = replies(parts, "collect", [0, 1])["field"]
        train_rows.values[rows[:replaced]], train_rows.labels[rows[:replaced]] = wild, 8
        moved = (replies(parts, "collect", [0, 1])["field"] - before).sum(0) * (len(rows) if dp == "example" else 1)
        assert 1e-4 < moved.norm() <= 2 * 0.01 * (1 + 1e-4)


@pytest.mark.parametrize("fuse", [True, False])
def test_without_noise_or_clipping_the_examples_fields_add_up_to_the_usual_one(fuse, noiseless):
    noiseless()
    settings = {"dataset": write_clients(), "rounds": 3, "local_steps": 2, "batch_size": 20, "l2": 0.1, "fuse": fuse}
    settings |= {"algorithm": "CDMA_ONE", "primal_lr": 0.1, "scale_inputs": False}
    assert (
        gap(
            play(build(**settings, dp="example", epsilon=1, statistics_epsilon=0, clip=1e6)).z,
            play(build(**settings)).z,
        )
        < TO_ROUNDING
    )


def test_batches_are_poisson_samples_and_cohorts_and_noise_are_secret():
    parts = build(**SMALL, dp="example", batch_size=20, privacy_seed=1)
    request, size = Request("train", 0, "train 1", {}, {}, parts.server.rates), len(parts.partition[0])
    clients = parts.worker.clients([0], np.array([1]), request, {})
    counts = [len(set(batch.chosen[0])) for batch in clients.batches(3000)]
    assert (np.mean(counts), np.var(counts)) == pytest.approx((20, 20 * (1 - 20 / size)), rel=0.1)

    assert gap(*(play(build(**SMALL, dp="example")).z for _ in range(2))) > 1e-3
    servers = [build(dp="client", epsilon=1, rounds=0, algorithm="FedAvg").server for _ in range(2)]
    assert len({tuple(server._address(parts.algorithm.train, {})[1].clients) for server in servers}) == 2


def test_a_longer_run_keeps_its_noise_and_needs_a_larger_epsilon(monkeypatch):
    config = Config(**SMALL, dp="example", algorithm="CDMA_NC", eval_every=1, out="run")
    spent = [row["epsilon"] for row in train(config).metrics]
    assert spent[0] == 0 < min(np.diff(spent))
    assert all(math.isnan(row["train_loss"]) for row in metrics("run"))

    monkeypatch.setattr(Exposure, "multiplier", lambda *_: pytest.fail("a resumed run calibrated its noise again"))
    with pytest.raises(InputError, match=r"has spent ε = 4, and 9 rounds .* Give --epsilon") as refusal:
        train(Config(out="run", rounds=9))
    assert status("run")["state"] == "finished"
    assert main(["--out", "run", "--rounds", "9", "--dry-run"]) == 2
    with safe_open("run/model.safetensors", "pt") as model:
        assert json.loads(model.metadata()["fedminimax"])["class_sizes"] == []
    needed = float(str(refusal.value).split()[-1].rstrip("."))
    longer = [row["epsilon"] for row in train(Config(out="run", rounds=9, epsilon=needed)).metrics]
    assert longer[:6] == spent
    assert needed - 0.011 < longer[-1] <= needed


@pytest.mark.parametrize(("dp", "leak"), [("example", "row of the 43"), ("client", "client of the 6")])
def test_a_delta_that_lets_a_whole_unit_leak_is_pointed_out(dp, leak):
    warnings = build(dataset=write_clients(), dp=dp, epsilon=1, delta=0.2, rounds=0).warnings()
    assert f"--delta 0.2 allows a whole {leak} to leak. Lower it." in warnings


def test_a_billion_rounds_are_planned_from_a_thousand(monkeypatch):
    settings = {"dp": "example", "epsilon": 3, "dataset": write_clients((40,) * 10), "model": "linear"}
    settings |= {"clients_per_round": 3, "local_steps": 2}
    assert 0.6e9 < build(**settings, rounds=10**9).server.budget._planned[1] < 0.9e9  # A client expects 0.6 billion.

    exact = build(**settings, rounds=600).server.budget._planned[1]
    monkeypatch.setattr("fedminimax.federation.build_server.MOST_DRY_ROUNDS", 100)
    assert exact <= build(**settings, rounds=600).server.budget._planned[1] <= 2 * 600


@pytest.mark.parametrize("dp", ["example", "client"])
def test_spectral_norm_follows_the_weights(dp):
    settings = {"dp": dp, "epsilon": 8, "rounds": 30, "local_steps": 1, "primal_lr": 0.05, "privacy_seed": 1}
    layer = train(Config(**settings, dataset=write_clients((40,) * 4), model=f"{NETWORKS}:spectral")).model[1]
    assert torch.linalg.matrix_norm(layer.weight.detach(), 2).item() == pytest.approx(1, abs=0.03)


@dataclass(frozen=True)
class Curious(Algorithm):
    def round(self, state, server):
        field = server.ask(self.collect, start=state.z)["field"]
        if field.any():
            server.ask(self.collect, start=state.z)
        return State(server.step(state.z, -0.1 * field))

    def collect(self, clients, start):
        return Reply(field=clients.full_field(start))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dp": "none"}, "alone protects nothing"),
        ({"epsilon": 0}, "needs --epsilon"),
        ({"epsilon": 1e-9, "delta": 1e-12}, "no amount of noise"),
        ({"model": f"{NETWORKS}:normalised"}, "Give --batch-norm group"),
        ({"task": "gan", "dp": "client"}, "Give --batch-norm group"),
        ({"quantize": "int8"}, "learns ranges"),
        ({"baselines": True}, "--baselines trains on the same rows again"),
        ({"folds": 3}, "--folds trains on the same rows again"),
        ({"local_epochs": 1}, "there are no epochs"),
        ({"model": f"{NETWORKS}:Centred"}, "network.centre learns from the rows"),
        ({"partition": "shared"}, "gives each row to every client"),
        ({"patience": 2}, "stops by the exact validation figures"),
        ({"imratio": 0.05}, "tells the exact count of negatives"),
        ({"statistics_epsilon": 1}, "leaves none for training"),
        ({"algorithm": f"{__file__}:Curious", "model": "linear"}, "asks for more than its dry run did"),
    ],
)
def test_what_cannot_be_made_private_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        play(build(**{"dp": "example", "epsilon": 1, "rounds": 2} | settings))
