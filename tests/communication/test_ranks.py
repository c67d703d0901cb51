"""Real ranks under torchrun."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fedminimax import InputError
from fedminimax.communication.connect import placement
from fedminimax.config.catalog import ALGORITHMS
from tests.support import NETWORKS, TO_ROUNDING, execute, gap, metrics, needs_gpus, torchrun, weights, write_clients

SCRIPT = Path(__file__).with_name("train_all.py")


def write_runs(device):
    np.savez("few.npz", x=np.arange(12.0).reshape(6, 2) / 6, y=[0, 1] * 3, x_test=np.eye(2), y_test=[0, 1])
    staged = {"clients": 12, "drop_ratio": 0.5, "prox": 0.1, "stage_steps": 8, "snapshot_rounds": 2}
    runs = {name: {"algorithm": name, **staged} for name in ALGORITHMS.names} | {
        # Adam turns a rounding error in a near-zero gradient into a whole step, so its steps must be small.
        "FedGAN": {"algorithm": "FedGAN", "primal_lr": 2e-4, "dual_lr": 2e-4},
        "500 clients": {"algorithm": "CODASCA", "clients": 500, "clients_per_round": 100},
        "2 clients": {"algorithm": "CODASCA", "clients": 2},
        "2 test rows": {"dataset": "few.npz"},
        "buffers": {"algorithm": "SCAFFOLD", "model": f"{NETWORKS}:normalised", "clients": 5, "client_memory": 0},
        "lenet": {"model": "lenet", "dataset": write_clients(shape=(1, 16, 16)), "task": "classify", "momentum": 0.5},
        "robust": {"task": "robust", "clients": 5, "augment": True, "ema": 0.5},
        "saddle": {"task": "saddle", "algorithm": "CODASCA", "clients_per_round": 3},
    }
    runs = {name: {**settings, "rounds": 5, "local_steps": 4, "device": device} for name, settings in runs.items()}
    Path("runs.json").write_text(json.dumps(runs))
    return runs


def train_all(ranks, out):
    program = (SCRIPT, "runs.json", out)
    result = torchrun(ranks, *program) if ranks > 1 else execute(sys.executable, *program)
    assert result.returncode == 0, result.stderr
    return result.stdout


def without_seconds(folder):
    return [{**row, "seconds": 0} for row in metrics(folder)]


def assert_same_to_rounding(runs, actual, expected):
    for name in runs:
        assert gap(weights(f"{actual}/{name}"), weights(f"{expected}/{name}")) < TO_ROUNDING, name
        for row, reference in zip(*(without_seconds(f"{out}/{name}") for out in (actual, expected)), strict=True):
            counts = ("bytes_up", "bytes_down", "gradients")
            assert [row[count] for count in counts] == [reference[count] for count in counts], name
            assert row == pytest.approx(reference, abs=2e-4), name


def assert_identical(runs, first, second):
    for name in runs:
        assert torch.equal(weights(f"{first}/{name}"), weights(f"{second}/{name}")), name
        assert without_seconds(f"{first}/{name}") == without_seconds(f"{second}/{name}"), name


def test_the_same_model_on_any_number_of_ranks():
    runs = write_runs("cpu")
    train_all(1, "1")
    for ranks in (2, 3, 8):
        output = train_all(ranks, ranks)
        assert output.count("Run folder:") == len(runs)
        assert_same_to_rounding(runs, ranks, "1")


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_same_seed_gives_the_same_bits(ranks, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2" if ranks == 1 else "1")
    runs = write_runs("cpu")
    train_all(ranks, "first")
    train_all(ranks, "second")
    assert_identical(runs, "first", "second")


@pytest.mark.parametrize("ranks", [pytest.param(ranks, marks=needs_gpus(1)) for ranks in (1, 2, 3)])
def test_gpus_agree_with_the_processor_and_repeat_themselves(ranks):
    write_runs("cpu")
    train_all(1, "cpu")
    runs = write_runs("cuda")
    train_all(ranks, "first")
    train_all(ranks, "second")
    assert_identical(runs, "first", "second")
    del runs["buffers"]  # A GPU draws other dropout masks.
    assert_same_to_rounding(runs, "first", "cpu")


@pytest.mark.parametrize(
    ("setting", "gpus", "expected"),
    [
        ("auto", 0, ("cpu", "gloo")),
        ("cpu", 4, ("cpu", "gloo")),
        ("auto", 4, ("cuda:3", "nccl")),
        ("cuda", 2, ("cuda:1", "gloo")),
    ],
)
def test_nccl_only_when_each_rank_has_its_own_gpu(setting, gpus, expected):
    device, backend = placement(setting, gpus, local_rank=3, local_ranks=4)
    assert (str(device), backend) == expected


def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(InputError, match="sees no GPU"):
        placement("cuda", gpus=0, local_rank=0, local_ranks=1)
