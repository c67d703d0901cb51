"""Personal layers and fine-tuning under --dp. The shared model is within ε, and the clients' own are kept apart."""

import math
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import norm
from torch.nn.utils import parameters_to_vector

from fedminimax import Config, load, train
from fedminimax.cli import main
from fedminimax.compute.personal import OWN
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.federation.noise import Noise
from fedminimax.federation.simulation.transport import Simulation
from fedminimax.federation.steadying import Steadying
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.training.personalisation import Personalisation
from tests.datasets import rows
from tests.privacy.planted import FLAGS, facts_of, patients, shareable, traces_in
from tests.support import assert_same_run, build, gap, play, weights

# Synthetic clients. Each has fewer rows than a batch, so nothing is sampled and the closed forms are exact.
CLIENTS = {name: rows(100, seed) for seed, name in enumerate(("east", "north", "south", "west"))}
SETTINGS = {"dataset": CLIENTS, "task": "classify", "model_args": {"hidden": 8}, "personal": "head"}
SETTINGS |= {"clients_per_round": 4, "batch_size": 100, "primal_lr": 0.1, "rounds": 3, "local_steps": 2}
PRIVATE = SETTINGS | {"epsilon": 3, "delta": 1e-5, "statistics_epsilon": 0, "privacy_seed": 1}


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(Noise, "added", lambda self, rows, deviations: rows)


def own_layers(parts):
    return parts.worker.state_of([0, 1, 2, 3])[OWN][:, 1:]


def shared_model(parts):
    z = play(parts).z
    return Personalisation(parts, SingleProcess(z.device)).shared(z, {})[0]


def gaussian_delta(epsilon, multiplier):
    """The exact δ of one Gaussian release (Balle and Wang, 2018)."""
    half, shift = 1 / (2 * multiplier), epsilon * multiplier
    return norm.cdf(half - shift) - math.exp(epsilon) * norm.cdf(-half - shift)


@pytest.mark.parametrize("dp", ["example", "client"])
def test_a_planted_row_reaches_the_shared_files_only_through_the_noisy_releases(dp, monkeypatch):
    """With every noisy release made a constant, only what goes round them could differ."""

    def constant(self, purpose, exact):
        return np.full(exact.shape, 20 * self.deviation) if purpose == "labels" or "test" in purpose else 0 * exact

    monkeypatch.setattr(Mechanism, "noisy", constant)
    monkeypatch.setattr(Noise, "added", lambda self, rows, deviations: 0 * rows + 0.1)
    table = patients(rows=300)
    # A healthy patient stands in the planted one's place, so that the sizes are the same.
    other = table[1].with_columns(part=pl.lit("train"), ill=pl.lit("no"))
    flags = ["--dataset", "patients.csv", "--clients", "3", *FLAGS, "--dp", dp, "--personal", "head"]
    for out, own_rows in (("with", table), ("without", pl.concat([other, table[1:]]))):
        own_rows.write_csv("patients.csv")
        assert main([*flags, "--batch-size", "100", "--out", out]) == 0

    names = {path.name.partition(".tfevents")[0] for path in shareable("with") if not path.name.startswith(".")}
    assert names == {"config.toml", "status.json", "model.safetensors", "metrics.csv", "report.json", "events.out"}
    assert not traces_in(shareable("with"))
    for name in ("config.toml", "status.json", "metrics.csv", "report.json"):
        assert Path("with", name).read_text() == Path("without", name).read_text()
    assert facts_of("with") == facts_of("without")
    assert torch.equal(weights("with"), weights("without"))
    own, others = (load_file(f"{out}/private/personal.safetensors") for out in ("with", "without"))
    assert not any(torch.equal(own[name], others[name]) for name in own)


def test_under_dp_example_every_step_of_the_own_layers_is_paid_for():
    parts = build(**PRIVATE, dp="example")
    play(parts)
    # Six releases tell as much as one with 1/√6 of the noise.
    assert gaussian_delta(3, parts.server.budget.multiplier(0) / math.sqrt(3 * 2)) == pytest.approx(1e-5, rel=0.02)
    assert parts.server.budget.spent() == pytest.approx(3, rel=0.002)


def test_under_dp_example_the_own_layers_get_the_calibrated_noise(monkeypatch):
    settings = PRIVATE | {"dp": "example", "clip": 0.5, "rounds": 1, "local_steps": 1, "model_args": {"hidden": 500}}
    noisy, exact = build(**settings), build(**settings)
    play(noisy)
    monkeypatch.setattr(Noise, "added", lambda self, rows, deviations: rows)
    play(exact)
    noise = (own_layers(noisy) - own_layers(exact)) * torch.tensor(noisy.partition.sizes)[:, None] / 0.1
    assert noise.std().item() == pytest.approx(0.5 * noisy.server.budget.multiplier(0), rel=0.06)


def test_under_dp_client_a_cohort_that_own_layers_remember_gets_no_credit(monkeypatch):
    asked, deliver = [], Simulation.deliver
    monkeypatch.setattr(Simulation, "deliver", lambda *given: asked.extend(given[2]) or deliver(*given))
    parts = build(**PRIVATE | {"clients_per_round": 1, "rounds": 8}, dp="client")
    play(parts)
    multiplier = parts.server.budget.multiplier(0) / math.sqrt(np.bincount(asked).max())
    assert gaussian_delta(3, multiplier) == pytest.approx(1e-5, rel=0.02)


@pytest.mark.usefixtures("noiseless")
@pytest.mark.parametrize("wild", [100, math.nan])
def test_under_dp_client_one_client_moves_the_whole_shared_model_by_at_most_its_share_of_twice_the_clip(wild):
    usual, changed = (build(**PRIVATE | {"rounds": 1}, dp="client", clip=0.01) for _ in range(2))
    train_rows = changed.task.dataset.train
    vars(train_rows)["values"] = train_rows.inputs(slice(None)).clone()
    train_rows.values[changed.partition[0]] = wild
    assert 0 < (shared_model(changed) - shared_model(usual)).norm() <= 2 * 0.01 / 4 * (1 + 1e-4)
    moved = (own_layers(changed) - own_layers(usual))[0].norm()
    assert (0 if math.isnan(wild) else 1) < moved < math.inf


@pytest.mark.usefixtures("noiseless")
@pytest.mark.parametrize("algorithm", ["Local_SGDA", "CDMA_ONE", "Extra_Step_Local_SGD"])
@pytest.mark.parametrize("dp", ["example", "client"])
def test_without_noise_or_clipping_the_own_layers_are_those_of_a_run_without_privacy(dp, algorithm):
    common = {"algorithm": algorithm, "weighting": "equal", "scale_inputs": False}
    private, plain = build(**PRIVATE, **common, dp=dp, clip=1e6), build(**SETTINGS, **common)
    shared = plain.worker.personal.shared_places
    assert gap(play(private).z[shared], play(plain).z[shared]) < 1e-5
    assert gap(own_layers(private), own_layers(plain)) < 1e-5


@pytest.mark.usefixtures("noiseless")
def test_under_dp_client_the_servers_copy_steps_along_its_own_gradient_by_half_the_rest():
    parts = build(**PRIVATE | {"dataset": {"east": CLIENTS["east"]}, "clients_per_round": 1, "rounds": 1}, dp="client")
    data, model, layers = parts.task.dataset.train, parts.task.model, parts.worker.personal
    loss = torch.nn.functional.cross_entropy(model(data.inputs(slice(None))), data.labels)
    gradient = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters())[2:])])
    start = parts.server.game.read()[0]
    move = shared_model(parts) - start
    assert gap(move[layers.places], -move[layers.shared_places].norm() / 2 * gradient / gradient.norm()) < 1e-4


@pytest.mark.parametrize("dp", ["example", "client"])
def test_a_run_resumes_to_the_bit_and_keeps_the_own_models_apart_though_statistics_are_public(dp):
    config = Config(**PRIVATE, dp=dp, eval_every=1, compress="lowrank:1")
    train(config.replace(out="whole"))
    with pytest.raises(ZeroDivisionError):
        train(config.replace(out="resumed"), [lambda event: 1 / (event.round - 2)])
    train(config.replace(out="resumed"))
    assert_same_run("resumed", "whole")
    assert {path.parent.name for path in Path("resumed").rglob("personal.*")} == {"private"}

    heads = load_file("whole/private/personal.safetensors")
    model = load("resumed", client="north")
    assert all(torch.equal(model.network.state_dict()[name], own[1]) for name, own in heads.items())
    with pytest.warns(UserWarning, match="ε does not cover the model of client north"):
        model.predict(CLIENTS["north"][0])


def test_fine_tuning_steps_along_the_mean_of_the_clipped_rows_without_noise():
    settings = PRIVATE | {"personal": (), "model": "linear", "model_args": {}, "fine_tune_steps": 1, "clip": 0.5}
    settings |= {"dataset": {"train": list(CLIENTS.values()), "test": rows(100, 9)}, "validation_share": 0}
    train(Config(**settings, dp="example", algorithm="FedAvg", ema=0, out="run"))
    with warnings.catch_warnings(action="ignore"):
        shared, own = load("run").network, load("run", client="0").network

    def clipped(x, y):
        loss = torch.nn.functional.cross_entropy(shared(x[None]), y[None])
        gradient = parameters_to_vector(torch.autograd.grad(loss, list(shared.parameters())))
        return gradient * (0.5 / gradient.norm()).clamp(max=1)

    shared.requires_grad_()
    step = 0.1 * torch.stack([clipped(*row) for row in zip(*CLIENTS["east"], strict=True)]).mean(0)
    before, after = (parameters_to_vector(each.parameters()) for each in (shared, own))
    torch.testing.assert_close(before - after, step)


@pytest.mark.parametrize("rate", [0.5, 3, 1000])
def test_steadied_steps_reach_the_minimum_of_a_quadratic_at_any_rate(rate):
    """The curvatures are 1 and 0.1, so the second client overshoots only at the highest rate."""
    curvatures, steadying = torch.tensor([[1.0], [0.1]], dtype=torch.float64), Steadying()
    points = torch.ones_like(curvatures)
    for _ in range(5):
        points = points - rate * steadying(curvatures * points)
    plain = (1 - rate * curvatures) ** 5
    torch.testing.assert_close(points, plain.where(rate * curvatures < 2, 0))


def test_under_client_privacy_a_rate_that_is_too_high_leaves_the_own_layers_sound(noiseless):
    clients = {name: (x, x[:, 0] + 3 * place) for place, (name, (x, _)) in enumerate(CLIENTS.items())}
    settings = PRIVATE | {"dataset": clients, "task": "regress", "primal_lr": 3, "local_steps": 8, "clip": 0.1}
    train(Config(**settings, dp="client", out="run"))
    # The targets have a deviation of 3.5.
    assert pl.read_csv("run/private/personal.csv")["personal_rms_error"].max() < 10


def test_own_models_whose_figure_is_lost_fall_short():
    parts = build(**SETTINGS)
    personalisation = Personalisation(parts, SingleProcess(parts.task.device))
    first = {"accuracy": 0.5, "personal_accuracy": 0.5}
    assert "no longer a number" in personalisation.shortfall(first, {"personal_accuracy": math.nan})
