from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedminimax.algorithms.scaffold import train_with_variates
from fedminimax.config.catalog import TASKS
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.federation.aggregators.mean import Mean
from fedminimax.federation.local_optimiser import LocalOptimiser, clip
from fedminimax.federation.messages import Replies
from fedminimax.tasks import Losses
from fedminimax.tasks.saddle import Saddle
from tests.support import NETWORKS, build, play, write_clients

SIZES = (6, 9, 12, 2)
PARAMETERS = 26 + 3
# Two steps on batches of four, or of two for the smallest client.
LOCAL, FULL = 2 * (4 + 4 + 4 + 2), sum(SIZES)


@pytest.mark.parametrize(
    ("algorithm", "vectors_up", "vectors_down", "gradients", "collectives"),
    [
        ("CDMA_NC", 1, 1, LOCAL, 1),
        ("Local_SGDA_Plus", 1, 1, 2 * LOCAL, 1),
        ("Extra_Step_Local_SGD", 1, 1, 2 * LOCAL, 1),
        ("CODASCA", 2, 2, LOCAL, 1),
        ("CDMA_ONE", 2, 3, FULL + 2 * LOCAL, 2),
    ],
)
def test_costs_of_a_round(algorithm, vectors_up, vectors_down, gradients, collectives):
    sums = []
    settings = {"model": f"{NETWORKS}:small", "rounds": 3, "local_steps": 2, "batch_size": 4}
    parts = build(algorithm=algorithm, dataset=write_clients(SIZES), **settings)
    parts.server.channel.communicator = SimpleNamespace(world_size=2, sum=lambda tensor: sums.append(tensor) or tensor)
    play(parts)
    vector = 3 * len(SIZES) * PARAMETERS * 4
    expected = {"bytes_up": vectors_up * vector, "bytes_down": vectors_down * vector, "gradients": 3 * gradients}
    assert parts.server.ledger.totals() == expected
    assert len(sums) == 3 * collectives


def test_counts_past_float32s_precision_stay_exact():
    mean = Mean(np.array([0]), np.array([1]), torch.empty(0), torch.float32)
    mean.add(Replies([0], {}, {}, {}, gradients=2**30 + 1))
    assert mean.reduce(SingleProcess(torch.device("cpu")))[1] == 2**30 + 1


def test_drift_and_field_norm_have_their_closed_forms():
    parts = build(task="saddle", algorithm="Local_SGDA", rounds=1, local_steps=1)
    fields = parts.task.dataset.train.values[:, :, -1] * torch.tensor([1] * 5 + [-1] * 5)
    play(parts)
    assert parts.server.ledger.take_means() == pytest.approx(
        {
            "train_loss": 0,
            "field_norm": fields.norm(dim=1).mean().item(),
            "update_norm": 0.02 * fields.mean(0).norm().item(),
            "client_drift": 0.02 * fields.var(0, correction=0).sum().sqrt().item(),
        }
    )


def test_the_server_variate_is_the_weighted_mean_of_the_clients():
    parts = build(
        algorithm="SCAFFOLD", dataset=write_clients(SIZES), weighting="samples", clients_per_round=2, rounds=6
    )
    state = play(parts)
    expected = sum(size * parts.worker.store.read(client)[0] for client, size in enumerate(SIZES)) / sum(SIZES)
    torch.testing.assert_close(state.variate, expected)


@pytest.mark.slow
def test_scaffold_reaches_the_saddle_when_clients_take_unequal_numbers_of_steps(monkeypatch):
    def train(self, clients, start, variate):
        return train_with_variates(clients, start, variate, 1 + 2 * clients.ids[0], clients.field)

    parts = build(task="saddle", algorithm="SCAFFOLD", rounds=200)
    monkeypatch.setattr(parts.engine, "group_size", lambda batch_size: 1)
    monkeypatch.setattr(type(parts.algorithm), "train", train)
    torch.testing.assert_close(play(parts).z, parts.task.solution, atol=1e-10, rtol=0)


def test_variates_stay_finite_when_the_stages_rate_underflows():
    state = play(build(task="saddle", algorithm="CODASCA", stage_steps=1, local_steps=1, rounds=700))
    assert state.variate.isfinite().all()


def test_clipping_leaves_a_zero_direction_at_zero_and_bounds_a_huge_one():
    parts = build(model="linear", score="sigmoid")
    game = parts.server.game
    directions = torch.stack([game.per_player(0, 0), game.per_player(1e30, 1e30)])
    moved = LocalOptimiser([clip(2)], game, (1, 1)).step(0 * directions, directions, remember=True)
    assert moved.norm(dim=1).tolist() == pytest.approx([0, 2])


class Boxed(Saddle):
    """Not zero-sum: x wants to be 1 + y, and y wants to be x, but may not pass 0.5."""

    def losses(self, point, batch):
        x, y = point["x"], point["y"]
        return Losses((x - 1 - y).square().sum(1, keepdim=True), (y - x).square().sum(1, keepdim=True))

    def project(self, variables):
        variables["y"].clamp_(max=0.5)


@pytest.mark.parametrize("algorithm", ["CDMA_ONE", "CODASCA", "Extra_Step_Local_SGD"])
def test_each_player_descends_its_own_loss_within_its_constraint(algorithm, monkeypatch):
    monkeypatch.setattr(TASKS, "load", lambda name: Boxed)
    z = play(build(task="saddle", algorithm=algorithm, rounds=60, server_lr=1.5)).z
    assert z.tolist() == pytest.approx([1.5] * 5 + [0.5] * 5)
