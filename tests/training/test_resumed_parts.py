"""Folds and baselines have other rows than their run, and are the same whether or not it was stopped."""

import json
import tomllib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest

from fedminimax import Config, train
from fedminimax.training import baselines, folds

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

SETTINGS = {"dataset": "table.csv", "task": "classify", "client_column": "site", "rounds": 2, "local_steps": 2}
SETTINGS |= {"charts": False, "quiet": True}
KINDS = {"baselines": {"baselines": True}, "folds": {"folds": "clients"}}


@pytest.fixture(autouse=True)
def table(monkeypatch):
    """Synthetic sites, large enough for a penalty below its cap, and of unlike sizes."""
    rng, site = np.random.default_rng(0), np.repeat(["a", "b", "c"], [1600, 2400, 3200])
    x = rng.normal(size=len(site))
    y = (x + rng.logistic(size=len(x)) > 0).astype(int)
    # Two sites have a ward of their own, so the folds' inputs differ too.
    ward = np.where(np.arange(len(x)) % 2, np.where(site == "a", "general", np.char.add(site, " ward")), "general")
    pl.DataFrame({"site": site, "ward": ward, "x": x, "y": y}).write_csv("table.csv")
    monkeypatch.setattr(baselines, "_publish_references", Mock())


def settings_of_parts(run):
    return {path.parent.name: tomllib.loads(path.read_text()) for path in Path(run).glob("*/config.toml")}


def table_of(run, kind):
    return Path(run, f"{kind}.csv").read_text()


def forget_origins(run):
    """An earlier release kept no record of them."""
    path = Path(run, "status.json")
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "origins"}))


@pytest.mark.parametrize(
    ("kind", "more", "has_record"),
    [
        ("baselines", {}, False),
        ("baselines", {"model_args": {"hidden": 8}, "aggregator": "median"}, True),
        ("folds", {}, False),
        ("folds", {"model_args": {"hidden": 8}}, True),
    ],
)
def test_parts_that_begin_after_a_stop_are_those_of_an_unbroken_run(kind, more, has_record, monkeypatch):
    config = Config(**SETTINGS, **KINDS[kind], **more)
    train(config.replace(out="whole"))
    with monkeypatch.context() as stopping:
        stopping.setattr(baselines, "_baseline", Mock(side_effect=KeyboardInterrupt))
        stopping.setattr(folds, "run_with_baselines", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            train(config.replace(out="stopped"))
    if not has_record:
        forget_origins("stopped")
    train(Config(out="stopped", quiet=True))

    assert len({part["l2"] for part in settings_of_parts("whole").values()}) > 2
    assert settings_of_parts("stopped") == settings_of_parts("whole")
    assert table_of("stopped", kind) == table_of("whole", kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("has_record", [True, False])
def test_a_finished_run_is_repeated_and_extended_with_its_parts(kind, has_record):
    config = Config(**SETTINGS, **KINDS[kind], model_args={"hidden": 8}, out="run")
    train(config)
    before, figures = settings_of_parts("run"), table_of("run", kind)
    if not has_record:
        forget_origins("run")

    train(config)
    assert table_of("run", kind) == figures

    train(Config.from_file("run/config.toml", out="run", rounds=3, quiet=True))
    assert settings_of_parts("run") == {name: part | {"rounds": 3} for name, part in before.items()}


@pytest.mark.parametrize("has_record", [True, False])
def test_what_was_given_holds_for_parts_that_begin_later(has_record):
    train(Config(**SETTINGS, l2=0.003, model_args={"knots": 3}, out="run"))
    if not has_record:
        forget_origins("run")
    train(Config(out="run", baselines=True, quiet=True))
    assert {(part["l2"], part["model_args"]["knots"]) for part in settings_of_parts("run").values()} == {(0.003, 3)}
