import numpy as np
import pytest
import torch

from tests.algorithms.naive import Naive
from tests.support import FOR_ANY_TASK, NETWORKS, build, gap, play, write_clients

COMMON = {
    "recipe": "published",
    **{"rounds": 7, "local_steps": 3, "batch_size": 4, "primal_lr": 0.5, "dual_lr": 0.3, "server_lr": 1.1},
    **{"prox": 0.2, "stage_steps": 7, "snapshot_rounds": 3, "step_exp": 0.2, "alpha": 1.4, "dual_alpha": 0.6},
    **{"tracking_rate": 0.7, "server_beta1": 0.8, "server_beta2": 0.9, "server_tau": 0.3},
    # Where a gradient is near zero, Adam multiplies its rounding by the rate over this.
    "adam_epsilon": 0.1,
}
# Their weights must stay below 1 to show.
OWN = {"Momentum_Local_SGDA": {"alpha": 0.8}, "FedSGDA_M": {"alpha": 0.3}}
VARIANTS = {
    "everyone answers": {"clients_per_round": 6},
    "drop-outs": {"clients_per_round": 4, "drop_ratio": 0.6},
    "fresh candidates": {"clients_per_round": 3, "drop_ratio": 0.5, "resample": True, "seed": 5},
    "one by one": {"clients_per_round": 4, "drop_ratio": 0.6, "fuse": False},
    "penalties": {"clients_per_round": 4, "dual_server_lr": 0.6, "l1": 0.01, "l2": 0.05},
    "optimiser": {"clients_per_round": 4, "momentum": 0.6, "dampening": 0.3, "clip": 0.15, "weight_decay": 0.04},
    "schedules": {"clients_per_round": 4, "warmup_rounds": 3, "decay_at": [2, 5], "decay_factor": 0.5, "decay_time": 4},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("algorithm", FOR_ANY_TASK)
def test_agrees_with_a_naive_float64_loop(algorithm, variant):
    assert_agrees(algorithm, VARIANTS[variant])


@pytest.mark.parametrize("algorithm", [name for name in FOR_ANY_TASK if not name.endswith("Scaffold_S")])
def test_so_it_does_when_each_client_draws_its_steps(algorithm):
    assert_agrees(algorithm, {"clients_per_round": 4, "drop_ratio": 0.6, "local_steps": "1:4", "rounds": 4})


@pytest.mark.parametrize("algorithm", ["CODA_Plus", "CODASCA"])
def test_so_do_stages_with_their_authors_anchor_and_clipping(algorithm):
    assert_agrees(algorithm, {"clients_per_round": 4, "stage_anchor": "mean", "clip_value": 0.02})


def assert_agrees(algorithm, variant):
    path = write_clients()
    settings = COMMON | variant | OWN.get(algorithm, {})
    parts = build(algorithm=algorithm, dataset=path, model=f"{NETWORKS}:small_double", **settings)
    data, start = np.load(path), parts.server.game.read()[0]
    x = data["x"].astype(np.float32).astype(np.float64)
    expected = torch.from_numpy(Naive(parts.config, x, data["y"], data["client"], start.numpy()).run())

    assert gap(play(parts).z - start, expected - start) < 1e-10
