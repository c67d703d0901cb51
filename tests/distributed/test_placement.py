"""Which device a rank takes, and how the ranks then talk."""

import os
import sys
from pathlib import Path

import pytest
import torch

from fedminimax import Config, InputError, train
from fedminimax.distributed import devices
from fedminimax.distributed.connect import Placement, backend_for
from fedminimax.utils.randomness import exact_kernels
from tests.support import CHECKOUT, needs_gpus, status, torchrun, torchrun_on_gpus

OWN, SHARED, NONE = Placement(True, True), Placement(True, False), Placement(False, False)


def test_all_ranks_take_nccl_or_none_does():
    assert backend_for([OWN] * 4) == "nccl"
    # Five tasks on two nodes of two GPUs.
    assert backend_for([SHARED, SHARED, SHARED, OWN, OWN]) == backend_for([NONE, NONE]) == "gloo"
    with pytest.raises(InputError, match="rank 0 has a GPU and rank 1 has none"):
        backend_for([OWN, NONE])


@pytest.fixture
def driver_shows(monkeypatch):
    """A GPU that the driver lists, and PyTorch does not."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")

    def show(line):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        Path("nvidia-smi").chmod(0o755)

    return show


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("Tesla V100-SXM2-32GB, 7.0, 580.95.05", "pip install .*/whl/cu126"),
        ("NVIDIA A100-SXM4-80GB, 8.0, 535.183.01", "pip install .*/whl/cu126"),
        ("NVIDIA B200, 10.0, 570.86.10", "driver to version 580"),
        ("Tesla T4, 7.5, 515.65.01", "driver to version 525"),
        ("Tesla K80, 3.7, 535.1", "No build"),
        ("NVIDIA H100 80GB HBM3, 9.0, 580.95.05", "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_run_with_what_fits(line, remedy, driver_shows):
    driver_shows(line)
    with pytest.raises(InputError, match=f"{line.partition(',')[0]}.*{remedy}"):
        train(Config(rounds=1))
    assert not Path("runs").exists()


def test_a_build_for_the_processor_is_told_the_newest_that_fits(driver_shows, monkeypatch):
    driver_shows("NVIDIA H100 80GB HBM3, 9.0, 580.95.05")
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(InputError, match="/whl/cu130"):
        devices.local_device("auto")


def test_a_gpu_that_is_not_wanted_stops_nothing(driver_shows, monkeypatch):
    driver_shows("Tesla V100-SXM2-32GB, 7.0, 580.95.05")
    train(Config(device="cpu", rounds=1, out="run"))
    assert train(Config(rounds=2, out="run")).config.device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.local_device("auto").type == "cpu"
    with pytest.raises(InputError, match="sees no GPU"):
        devices.local_device("cuda")


def test_a_programs_own_precision_settings_are_handed_back():
    cudnn = torch.backends.cudnn
    with exact_kernels():  # It takes this test's change back too.
        cudnn.rnn.fp32_precision = "tf32"
        with exact_kernels():
            assert (cudnn.rnn.fp32_precision, cudnn.allow_tf32) == ("ieee", False)
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
        cudnn.allow_tf32 = True
        with exact_kernels():
            assert not cudnn.allow_tf32
        assert cudnn.allow_tf32


@needs_gpus(1)
def test_ranks_resume_a_run_of_the_processor_beside_a_gpu():
    train(Config(device="cpu", rounds=2, out="run", charts=False))
    result = torchrun_on_gpus(2, CHECKOUT / "fedminimax/__main__.py", "--out", "run", "--rounds", 4)
    assert result.returncode == 0, result.stderr
    assert status("run")["round"] == 4


THROUGH_NCCL = """
import os, torch
from fedminimax.distributed.devices import local_device
from fedminimax.distributed.connect import Distributed

ranks = Distributed(lambda: (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), 60)
torch.cuda.set_device(device := local_device("cuda"))
ranks.move_to(device, "nccl")
size = ranks.world_size
with ranks.waiting_at_most(30):
    assert ranks.sum(torch.ones(3, device=device)).tolist() == ranks.sum(torch.ones(3)).tolist() == [size] * 3
    assert ranks.gather_json(ranks.rank) == list(range(size))
    after, before, got = (ranks.rank + 1) % size, (ranks.rank - 1) % size, torch.tensor([-1])
    ranks.exchange({after: torch.tensor([ranks.rank])}, {before: got})
    assert got.item() == before
"""


@pytest.mark.parametrize("ranks", [pytest.param(ranks, marks=needs_gpus(ranks, real=True)) for ranks in (1, 2)])
def test_nccl_carries_tensors_of_the_gpu_and_of_the_processor(ranks):
    result = torchrun(ranks, "--no-python", sys.executable, "-c", THROUGH_NCCL)
    assert result.returncode == 0, result.stderr
