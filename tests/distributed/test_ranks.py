"""Real ranks under torchrun."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config, train
from tests.scans import write_scans
from tests.support import (
    DISTINCT_ALGORITHMS,
    NETWORKS,
    ON_THE_STANDIN,
    TO_ROUNDING,
    assert_same_run,
    execute,
    forking_torchrun,
    gap,
    needs_gpus,
    torchrun,
    weights,
    without_seconds,
    write_clients,
)
from tests.threats import THREATS

pytestmark = pytest.mark.usefixtures("shared_cache")
SCRIPT = Path(__file__).with_name("train_all.py")
# For a setting, what the runs that have it import.
SLOW_IMPORTS = {"score_samples": "torch_fidelity", "dp": "dp_accounting"}
SCORED_IMAGES = 20
# A pixel that rounds the other way moves the scores of so few images, and may move one image across a border.
IMAGE_TOLERANCES = {
    **{name: {"rel": 1e-3} for name in ("fid", "inception_score", "kid")},
    **{name: {"abs": 1.01 / SCORED_IMAGES} for name in ("precision", "recall")},
    "classes_covered": {"abs": 1},
}
FEW = ("CDMA_ADA", "500 clients", "large", "2 clients", "2 test rows", "buffers", "lenet", "saddle", "zeno++")
# An algorithm sees only z, so a few stand for all on a GAN: two phases, client state, and Adam.
ON_A_GAN = ("CDMA_ONE", "CODASCA", "FedGAN")
# Between them, these have every kind of state that ranks share out or keep apart.
STATEFUL = ("500 clients", "buffers", "robust", "gan CODASCA", "rand-k", "low rank", "personal", "lazy", *THREATS)
STATEFUL += ("limits",)
# The stand-in for a GPU would take minutes over all the runs. These are for each number of ranks.
FOR_THE_STANDIN = {1: ("private clients", "zeno++"), 2: ("buffers", "strata"), 3: ("low rank",)}


def all_runs(device):
    np.savez("few.npz", x=np.arange(12.0).reshape(6, 2) / 6, y=[0, 1] * 3, x_test=np.eye(2), y_test=[0, 1])
    write_scans(60)
    staged = {"clients": 12, "drop_ratio": 0.5, "prox": 0.1, "stage_steps": 8, "snapshot_rounds": 2}
    runs = {name: {"algorithm": name, **staged} for name in DISTINCT_ALGORITHMS} | {
        # Adam turns a rounding error in a near-zero gradient into a whole step, so its steps must be small.
        "FedGAN": {"algorithm": "FedGAN", "primal_lr": 2e-4, "dual_lr": 2e-4},
        "500 clients": {"algorithm": "CODASCA", "clients": 500, "clients_per_round": 100},
        "large": {"model_args": {"hidden": 8000}, "primal_lr": 0.003, "clients_per_round": 2},
        "2 clients": {"algorithm": "CODASCA", "clients": 2},
        "2 test rows": {"dataset": "few.npz"},
        "buffers": {"algorithm": "SCAFFOLD", "model": f"{NETWORKS}:normalised", "clients": 5, "client_memory": 0},
        "lenet": {"model": "lenet", "dataset": write_clients(shape=(1, 16, 16)), "task": "classify", "momentum": 0.5},
        "robust": {"task": "robust", "clients": 5, "augment": True, "ema": 0.5},
        "scans": {
            **{"dataset": "scans.csv", "image_column": "path", "label": "mass,fluid level", "clients": 5},
            **{"loss": "auc_margin", "model": f"{NETWORKS}:normalised", "freeze": "backbone"},
            "strict": False,
            "model_args": {"dropout": 0},
        },
        "fair": {"task": "fair", "algorithm": "Fed_Norm_SGDA", "dual_lr": 0.01, "local_steps": "1:6"},
        "limits": {"task": "constrained", "constraint": "false_positive_rate", "positive": "3", "slack": 0.1},
        "rand-k": {"algorithm": "CODASCA", "compress": "randk:0.3", "clients": 6, "clients_per_round": 4},
        "low rank": {"compress": "lowrank:2", "clients": 5, "clients_per_round": 5},
        "personal": {
            "personal": "head",
            "task": "classify",
            "algorithm": "SCAFFOLD",
            "clients": 12,
            "partition": "iid",
        },
        "lazy": {"dataset": f"{NETWORKS.with_name('datasets.py')}:jittered_clients", "batch_size": 4},
        "saddle": {"task": "saddle", "algorithm": "CODASCA", "clients_per_round": 3},
    }
    runs |= THREATS
    gan = {"task": "gan", "model": "small-gan", "width": 8, "primal_lr": 2e-3, "dual_lr": 2e-3}
    gan["score_samples"] = SCORED_IMAGES
    runs |= {f"gan {name}": {**gan, **runs[name]} for name in ON_A_GAN}
    common = {"rounds": 5, "local_steps": 4, "eval_every": 4, "device": device}
    return {name: {**common, **settings} for name, settings in runs.items()}


def into(out, runs, **changes):
    return [{**settings, **changes, "out": f"{out}/{name}"} for name, settings in runs.items()]


def train_all(ranks, *batches, forked=False):
    runs = [settings for batch in batches for settings in batch]
    Path("runs.json").write_text(json.dumps(runs))
    if ranks == 1:
        result = execute(sys.executable, SCRIPT, "runs.json")
    elif forked:
        imports = [name for setting, name in SLOW_IMPORTS.items() if any(setting in settings for settings in runs)]
        result = forking_torchrun(ranks, SCRIPT, "runs.json", imports=imports)
    else:
        result = torchrun(ranks, SCRIPT, "runs.json")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Run folder:") == len(runs)


def train_here(runs):
    """On one rank, without waiting for another Python to start."""
    for settings in runs:
        train(Config(**settings, charts=False))


def only(names, runs):
    return {name: runs[name] for name in names}


def exact_rows(folder):
    """The noise on a private run's released figures goes by its model's bits, so its exact figures are compared."""
    private = Path(folder, "private")
    return without_seconds(private if (private / "metrics.csv").exists() else folder)


def assert_same_to_rounding(runs, actual, expected):
    for name in runs:
        assert gap(weights(f"{actual}/{name}"), weights(f"{expected}/{name}")) < TO_ROUNDING, name
        for row, reference in zip(*(exact_rows(f"{out}/{name}") for out in (actual, expected)), strict=True):
            counts = ("bytes_up", "bytes_down", "gradients")
            assert [row[count] for count in counts] == [reference[count] for count in counts], name
            assert row.keys() == reference.keys(), name
            tolerances = IMAGE_TOLERANCES if "fid" in row else {}
            for column, value in reference.items():
                tolerance = tolerances.get(column, {"abs": 2e-4})
                assert row[column] == pytest.approx(value, nan_ok=True, **tolerance), (name, column)


def assert_identical(runs, first, second):
    for name in runs:
        assert_same_run(f"{first}/{name}", f"{second}/{name}")


@pytest.mark.slow
def test_any_number_of_ranks_gives_one_model_and_carries_on_anothers_run():
    runs = all_runs("cpu")
    stateful = only(STATEFUL, runs)
    train_here(into("1", runs))
    stopped = into("2 then 3", runs, stop_after=3)
    resumed = [
        {**settings, "copy_of": f"2 then 3/{name}", "out": f"resumed/{name}"} for name, settings in stateful.items()
    ]
    train_all(2, stopped, resumed, into("2", stateful))
    train_all(3, into("2 then 3", runs), forked=True)
    assert_identical(stateful, "resumed", "2")
    assert_same_to_rounding(stateful, "2", "1")
    assert_same_to_rounding(runs, "2 then 3", "1")


@pytest.mark.slow
def test_more_ranks_than_clients():
    runs = only(FEW, all_runs("cpu"))
    repeated = only(("500 clients", "large"), runs)
    train_here(into("1", runs))
    train_all(8, into("8", runs), into("8 again", repeated), forked=True)
    assert_same_to_rounding(runs, "8", "1")
    assert_identical(repeated, "8 again", "8")


@pytest.mark.slow
def test_two_threads_repeat_themselves(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # A thread that spins takes the core of the one it waits for.
    runs = only(FEW, all_runs("cpu"))
    train_all(1, into("first", runs), into("second", runs))
    assert_identical(runs, "first", "second")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [pytest.param(ranks, marks=needs_gpus(1)) for ranks in (1, 2, 3)])
def test_gpus_agree_with_the_processor_and_resume_to_the_bit(ranks):
    runs = {name: settings | {"cuda_graphs": True} for name, settings in all_runs("cuda").items() if name != "scans"}
    if ON_THE_STANDIN:
        runs = only(FOR_THE_STANDIN[ranks], runs)
    else:
        pytest.importorskip("dp_accounting")
        pytest.importorskip("torch_fidelity")
    train_here(into("cpu", runs, device="cpu"))
    batches = into("first", runs), into("second", runs, stop_after=3), into("second", runs)
    train_all(ranks, *batches, forked=ON_THE_STANDIN)
    assert_identical(runs, "first", "second")
    runs.pop("buffers", None)  # A GPU draws other dropout masks.
    assert_same_to_rounding(runs, "first", "cpu")
