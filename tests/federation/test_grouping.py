"""Clients with unequal step counts step together, and each stops after its own."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedminimax.compute.engine import Engine
from fedminimax.federation import grouping, worker
from tests.support import DISTINCT_ALGORITHMS, build, gap, play, write_clients

SIZES = (1, 2, 5, 9, 12, 20, 31, 40, 70, 71)
COMMON = {"rounds": 3, "batch_size": 8, "clients_per_round": len(SIZES), "drop_ratio": 0, "prox": 0.1}
WITH_OWN_STEPS = [name for name in DISTINCT_ALGORITHMS if "Scaffold_S" not in name]


def plain(input_shape, outputs):
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)).double()


def with_statistics_and_masks(input_shape, outputs):
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, outputs)).double()


def check_equals_a_group_for_each_count(monkeypatch, **settings):
    settings = {**COMMON, "dataset": write_clients(SIZES), "model": plain, **settings}
    mixed, apart = build(**settings), build(**settings)
    start, ours = mixed.server.game.read()[0], vars(play(mixed))
    monkeypatch.setattr(worker, "takes_unequal_steps", lambda *_: False)
    theirs = vars(play(apart))
    assert gap(ours["z"] - start, theirs["z"] - start) < 1e-10
    assert mixed.server.ledger.totals() == apart.server.ledger.totals()
    assert mixed.server.ledger.take_means() == pytest.approx(apart.server.ledger.take_means(), rel=1e-6)
    torch.testing.assert_close(mixed.server.buffers, apart.server.buffers, rtol=1e-9, atol=1e-12)
    assert mixed.server.auto_rate.wanted == pytest.approx(apart.server.auto_rate.wanted, rel=1e-9)


@pytest.mark.parametrize("algorithm", WITH_OWN_STEPS)
def test_every_algorithm_ends_as_it_does_with_a_group_for_each_count(algorithm, monkeypatch):
    check_equals_a_group_for_each_count(monkeypatch, algorithm=algorithm, local_steps="1:7", primal_lr="auto")


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "CODASCA", "local_epochs": 1, "momentum": 0.5, "clip": 0.1, "weight_decay": 0.1, "l2": 0.1},
        {"algorithm": "Extra_Step_Local_SGD", "local_epochs": 2, "optimiser": "adam", "loss": "auc_margin"},
        {"algorithm": "FedSGDA_M", "local_steps": "2:6", "model": with_statistics_and_masks, "fuse": False},
        {"algorithm": "CDMA_ONE", "local_steps": "2:6", "model": with_statistics_and_masks},
        {"task": "robust", "threat": "pgd", "pgd_steps": 1, "local_steps": "1:4", "clip": 1, "step_epsilon": 50},
    ],
    ids=["momentum", "adam", "one by one", "BatchNorm and dropout", "noise"],
)
def test_so_do_step_rules_buffers_and_noise(settings, monkeypatch):
    check_equals_a_group_for_each_count(monkeypatch, **settings, primal_lr="auto")


def test_a_round_takes_as_many_passes_as_its_busiest_client_takes_steps(monkeypatch):
    sizes = (32, 16, 24, 16, 32)
    parts, passes = (
        build(
            algorithm="FedAvg",
            dataset=write_clients(sizes),
            **COMMON | {"rounds": 1, "local_epochs": 1, "clients_per_round": 5},
        ),
        [],
    )
    measure = Engine.measure
    monkeypatch.setattr(Engine, "measure", lambda self, z, *rest: passes.append(len(z)) or measure(self, z, *rest))
    play(parts)
    assert passes == [5, 5, 3, 2]


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(1, 50)), min_size=1), st.booleans(), st.booleans())
def test_each_client_is_in_one_group_and_the_busiest_come_first(clients, pads, mixes):
    sizes, steps = np.array(clients).T
    groups = list(grouping.groups(sizes, steps, lambda size: 7, pads=pads, mixes_steps=mixes))
    assert sorted(np.concatenate(groups)) == list(range(len(clients)))
    for group in groups:
        assert len(group) <= 7
        assert (np.diff(steps[group]) <= 0).all()
        assert mixes or len(set(steps[group])) == 1
        assert pads or len(set(sizes[group])) == 1
