"""Clients of unequal size step together, on batches that are filled up with rows of no weight."""

import pytest
from torch import nn

from fedminimax.compute import engine
from fedminimax.compute.engine import Engine
from fedminimax.models.classifiers import mlp
from tests.networks import normalised, plain_gan
from tests.support import DISTINCT_ALGORITHMS, build, gap, play, write_clients

SIZES = (1, 2, 5, 9, 31, 40, 70, 71, 130, 150)
COMMON = {"rounds": 2, "local_steps": 2, "batch_size": 40, "clients_per_round": len(SIZES), "primal_lr": 0.05}


def double_mlp(input_shape, outputs):
    return mlp(input_shape, outputs, hidden=5).double()


def check_equals_one_by_one(**settings):
    together, alone = (build(**COMMON | settings, fuse=fuse) for fuse in (True, False))
    assert together.engine.takes_padding
    start = together.server.game.read()[0]
    assert gap(play(together).z - start, play(alone).z - start) < 1e-10
    ours, theirs = together.server.ledger, alone.server.ledger
    assert ours.totals() == theirs.totals()
    assert ours.take_means() == pytest.approx(theirs.take_means(), rel=1e-6)


@pytest.mark.parametrize("algorithm", DISTINCT_ALGORITHMS)
def test_every_algorithm_ends_as_it_does_one_by_one(algorithm, monkeypatch):
    monkeypatch.setattr(engine, "INPUT_VALUES_PER_PIECE", 1)  # The larger clients' rows then come in pieces.
    check_equals_one_by_one(algorithm=algorithm, model=double_mlp, dataset=write_clients(SIZES))


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "fair", "fair_groups": "clients", "model": double_mlp},
        {"task": "robust", "threat": "pgd", "pgd_steps": 2, "model": double_mlp},
        {"task": "robust", "dual_lr": 0.5, "model": double_mlp},
        {"task": "classify", "primal_lr": "auto", "byzantine": 3, "attack": "label_flip", "model": double_mlp},
    ],
    ids=["fair", "pgd", "shared", "flipped labels"],
)
def test_so_does_every_task(settings):
    check_equals_one_by_one(**settings, dataset=write_clients(SIZES))


def test_a_gans_noise_does_not_depend_on_the_padding():
    def model(input_shape, outputs, latent_size):
        return plain_gan(input_shape, outputs, latent_size).double()

    check_equals_one_by_one(
        task="gan", model=model, partition="quantity", clients=10, loss="wgan_gp", diff_augment=True
    )


def test_small_clients_take_one_pass_for_each_step(monkeypatch):
    parts, passes = build(**COMMON, algorithm="FedAvg", dataset=write_clients(range(2, 12))), []
    measure = Engine.measure
    monkeypatch.setattr(Engine, "measure", lambda self, z, *rest: passes.append(len(z)) or measure(self, z, *rest))
    play(parts)
    assert passes == [10] * 4


def with_dropout(input_shape, outputs):
    return nn.Sequential(nn.Dropout(), nn.Linear(3, outputs))


@pytest.mark.parametrize("model", [normalised, with_dropout])
def test_batch_statistics_and_dropout_rule_it_out(model):
    parts = build(model=model, dataset=write_clients())
    assert (parts.engine.steps_together, parts.engine.takes_padding) == (True, False)
