import json
from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config, train
from fedminimax.config.starting import facts_of
from fedminimax.errors import InputError
from tests.support import build

GAN = {"dataset": "scans.npz", "task": "gan", "clients": 2, "batch_norm": "group", "dp": "example", "epsilon": 1}


def write_scans(findings):
    """Write synthetic images in MedMNIST's layout. One training row alone has both of the last two findings."""
    rng, arrays = np.random.default_rng(0), {}
    for part, rows in (("train", 60), ("val", 20), ("test", 20)):
        labels = np.eye(3, dtype=int)[np.arange(rows) % 3]
        labels[0, 1:] = part == "train"
        arrays[f"{part}_images"] = rng.integers(256, size=(rows, 8, 8), dtype=np.uint8)
        arrays[f"{part}_labels"] = labels[:, :findings]
    np.savez("scans.npz", **arrays)


def test_a_private_generator_is_not_conditional_on_the_combinations_that_occur():
    """Its model file would have their exact sizes, and its shape would show that one row's combination is there."""
    write_scans(findings=3)
    with pytest.raises(InputError, match=r"combination of several labels.*Name one label"):
        build(**GAN, conditional=True)
    assert build(**GAN).task.medium.sampler.class_sizes == ()
    assert sorted(build(**GAN, conditional=True, statistics_epsilon=0).task.medium.sampler.class_sizes) == [
        1,
        19,
        20,
        20,
    ]

    write_scans(findings=1)
    assert sum(build(**GAN, conditional=True).task.medium.sampler.class_sizes) == 60


def test_such_a_run_that_has_begun_goes_on_and_saves_no_exact_size(monkeypatch, capsys):
    write_scans(findings=3)
    config = Config(**GAN, conditional=True, local_steps=1, score_samples=20, feature_network="random", charts=False)
    config = config.replace(width=8, out="run", rounds=2)
    with monkeypatch.context() as earlier:
        earlier.setattr("fedminimax.training.build._shown_combinations", lambda task: "")
        train(config.replace(time_limit=1e-9))
    assert json.loads(Path("run/status.json").read_text())["state"] != "finished"
    train(config)
    assert "Name one label. That takes a new run" in " ".join(capsys.readouterr().err.split())
    assert facts_of(Path("run/model.safetensors"))["class_sizes"] == [15] * 4
