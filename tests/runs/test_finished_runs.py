"""Repeating a finished run's command changes nothing that the run has delivered."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from fedminimax import Config, train
from fedminimax.cli import main
from fedminimax.metrics.accumulators import BinaryScores
from fedminimax.tasks.grouped import Grouped
from fedminimax.training import baselines
from fedminimax.training.trainer import Trainer
from tests.privacy.planted import patients

PRIVATE = {"dp": "example", "epsilon": 30, "privacy_seed": "1"}


def delivered():
    names = ("model.safetensors", "best.safetensors", "report.json")
    return {path: path.read_bytes() for name in names for path in Path("run").rglob(name)}


def threshold():
    return json.loads(Path("run/report.json").read_text())["threshold"]


@pytest.mark.parametrize("privacy", [{}, PRIVATE])
def test_a_model_keeps_the_threshold_of_an_earlier_rule_until_it_trains_on(privacy, monkeypatch, capsys):
    patients(planted=False).write_csv("patients.csv")
    settings = {"dataset": "patients.csv", "label": "ill", "split_column": "part", "task": "fair", **privacy}
    settings |= {"model": "linear", "clients": 2, "charts": False}
    with monkeypatch.context() as earlier:
        earlier.setattr(Grouped, "decision_from", lambda _, scores: BinaryScores.fitted(scores))
        train(Config(**settings, rounds=3, out="run"))
    before, earlier_threshold = delivered(), threshold()
    assert Path("run/model.safetensors") in before

    with monkeypatch.context() as broken:
        broken.setattr(Trainer, "run", Mock(side_effect=MemoryError))
        with pytest.raises(MemoryError):
            train(Config(**settings, rounds=3, out="run"))
    capsys.readouterr()

    train(Config(**settings, rounds=3, out="run"))
    assert delivered() == before
    assert "where the groups are judged" not in capsys.readouterr().out

    train(Config(**settings | ({"epsilon": 60} if privacy else {}), rounds=4, out="run"))
    assert threshold() != earlier_threshold
    assert "where the groups are judged" in capsys.readouterr().out


def test_a_run_that_stopped_in_its_baselines_keeps_its_model(monkeypatch):
    patients(planted=False).write_csv("patients.csv")
    config = Config(
        dataset="patients.csv", label="ill", task="fair", model="linear", clients=2, rounds=3, charts=False, out="run"
    )
    with monkeypatch.context() as earlier:
        earlier.setattr(Grouped, "decision_from", lambda _, scores: BinaryScores.fitted(scores))
        earlier.setattr(baselines, "_baseline", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train(config.replace(baselines=True))
    before = delivered()

    train(config.replace(baselines=False))
    assert delivered() == before


def test_status_does_not_say_that_exact_figures_are_covered(capsys):
    train(Config(**PRIVATE, statistics_epsilon=0, rounds=1, model="linear", charts=False, out="run"))
    capsys.readouterr()
    assert main(["status", "run"]) == 0
    assert "ε covers the weights alone, and not these figures" in capsys.readouterr().out
