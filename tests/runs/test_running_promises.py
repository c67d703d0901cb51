"""What the guides to runs and clusters promise of settings, saving and launching."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from fedminimax import Config, DivergedError, train
from fedminimax.cli import launch, main
from fedminimax.distributed.connect import connect
from fedminimax.runs.storage.resume import stored_settings
from fedminimax.training import checkpoint_policy
from fedminimax.training.checkpoint_policy import CheckpointPolicy, Schedule
from tests.support import CHECKOUT, metrics, write_clients

QUICK = {"rounds": 1, "local_steps": 1, "device": "cpu", "out": "run"}


def test_flags_win_over_a_config_file_which_wins_over_the_recipes():
    Path("own.toml").write_text("algorithm = 'FedGAN'\noptimiser = 'sgd'\nbatch_size = 3\nlocal_steps = 1\n")
    assert Config(algorithm="FedGAN").optimiser == "adam"
    assert main(["--config", "own.toml", "--batch-size", "5", "--rounds", "0", "--out", "run"]) == 0
    assert [stored_settings(Path("run"))[name] for name in ("optimiser", "batch_size")] == ["sgd", 5]


def test_an_overflow_in_fp16_undoes_the_round_or_ends_a_run_whose_rate_is_fixed():
    Path("steep.py").write_text(
        "import torch\n"
        "class Steep(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(1e6 * x) / 1e6\n"  # Its inputs are past fp16's largest number, 65,504.
        "def build(input_shape, outputs):\n"
        "    return Steep(input_shape[0], outputs)\n"
    )
    settings = QUICK | {"dataset": write_clients(), "model": "steep.py:build", "task": "classify", "overwrite": True}
    train(Config(**settings))
    assert metrics("run")[-1]["undone_rounds"] == 0
    train(Config(**settings, precision="fp16"))
    assert metrics("run")[-1]["undone_rounds"] == 1
    with pytest.raises(DivergedError):
        train(Config(**settings, precision="fp16", primal_lr=0.1))


def test_a_checkpoint_holds_only_json_and_safetensors():
    train(Config(**QUICK, algorithm="SCAFFOLD", dataset=write_clients()))
    files = list(Path("run/checkpoint").iterdir())
    assert {path.name.partition("-")[0] for path in files} == {"round", "server", "metrics", "clients"}
    for path in files:
        assert (
            load_file(path) if path.suffix == ".safetensors" else list(map(json.loads, path.read_text().splitlines()))
        )


@pytest.mark.parametrize(("seconds_to_save", "interval"), [(1, 600), (30, 1500)])
def test_a_run_saves_every_ten_minutes_unless_that_takes_over_a_fiftieth_of_its_time(
    seconds_to_save, interval, monkeypatch
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(checkpoint_policy, "time", SimpleNamespace(monotonic=lambda: clock.now))
    schedule = Schedule(seconds=Config().checkpoint_time, may_stretch=True)
    policy = CheckpointPolicy(schedule, SimpleNamespace(received=0), connect("cpu"))
    with policy.saving():
        clock.now += seconds_to_save
    clock.now += interval - 1
    assert not policy.decision(1).save
    clock.now += 2
    assert policy.decision(2).save


@pytest.mark.parametrize(
    ("gpus", "cores", "chosen", "ranks", "threads"),
    [(0, 4, "", 4, 1), (0, 32, "", 8, 4), (2, 32, "", 2, 16), (2, 32, "4", 4, 8)],
)
def test_the_launcher_starts_a_rank_for_each_gpu_or_core_and_shares_the_cores(
    gpus, cores, chosen, ranks, threads, monkeypatch
):
    monkeypatch.setenv("NPROC_PER_NODE", chosen)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(launch, "cores", lambda: cores)
    monkeypatch.setattr(launch.signal, "signal", lambda *_: None)
    monkeypatch.setattr("fedminimax.distributed.devices.visible_gpus", lambda: gpus)
    monkeypatch.setattr("fedminimax.distributed.torchrun.torchrun", lambda count, *_: count)
    assert (launch.main([]), os.environ["OMP_NUM_THREADS"]) == (ranks, str(threads))


@pytest.mark.parametrize(
    ("restarts", "progressed", "is_requeued"), [(0, False, True), (1, True, True), (1, False, False)]
)
def test_a_job_is_not_requeued_again_and_again_without_finishing_a_round(
    restarts, progressed, is_requeued, monkeypatch
):
    commands = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
    recorder = SimpleNamespace(run=lambda words: commands.append(words) or SimpleNamespace(returncode=0))
    monkeypatch.setattr(launch, "subprocess", recorder)
    launch.requeue(progressed)
    assert commands == [["scontrol", "requeue", "7"]] * is_requeued
    assert "#SBATCH --signal=B:USR1@120" in (CHECKOUT / "launch.sh").read_text()
