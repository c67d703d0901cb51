"""A stored sweep's remaining runs have the settings of its finished ones.

The samples are manifests of sweep-1/grid.toml. The first is from 7e5191c, as is the config.toml of its first run.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config
from fedminimax.experiments.entry import planned
from fedminimax.experiments.sweeps.earlier_formats import implied_by_the_rate
from fedminimax.experiments.sweeps.plan import config_of
from fedminimax.experiments.sweeps.trials import read_manifest, write_manifest
from fedminimax.runs.storage.resume import refuse_changes, stored_settings
from tests.support import build

HERE = Path(__file__).parent


def taken_up(format):
    """Return the settings of the first run, once the sweep has been planned and written again."""
    shutil.copytree(HERE / f"sweep-{format}", "sweep")
    stored = read_manifest(Path("sweep"))
    plan = planned(HERE / "sweep-1/grid.toml", {}, "sweep")
    write_manifest(plan.folder, plan.trials)
    assert plan.trials == stored
    assert json.loads(Path("sweep/sweep.json").read_text())["format"] == format
    return plan.settings[stored[0].folder]


def test_a_sweep_of_format_1_keeps_the_rules_that_its_rate_implied():
    parts = build(**taken_up(1))
    refuse_changes(Path("sweep"), stored_settings(HERE / "sweep-1"), parts.stored_settings())
    assert not [warning for warning in parts.warnings() if "is ignored" in warning]


@pytest.mark.parametrize("format", [2, 3])
def test_in_a_later_sweep_a_rate_is_only_a_rate(format):
    config = config_of(taken_up(format))
    assert (config.score, config.ema, config.weighting) == ("logit", 0.99, "pooled")


@pytest.mark.parametrize("format", [1, 2, 3])
def test_only_a_sweep_that_began_with_scaled_arrays_scales_them(format):
    shutil.copytree(HERE / f"sweep-{format}", "sweep")
    np.savez("rows.npz", x=np.eye(2), y=[0, 1])
    plan = planned({"dataset": "rows.npz"}, {}, "sweep")
    assert {config_of(settings).scale_inputs for settings in plan.settings.values()} == {format == 3}


@pytest.mark.parametrize(
    ("format", "model", "rules"), [(1, "table-net", 1), (2, "table-net", 1), (3, "table-ensemble", 2)]
)
def test_a_sweep_of_tables_keeps_its_model_and_its_reading_of_cells(format, model, rules):
    shutil.copytree(HERE / f"sweep-{format}", "sweep")
    Path("table.csv").write_text("x,y\n1,0\n2,1\n")
    plan = planned({"dataset": "table.csv"}, {}, "sweep")
    assert {(each.model, each.cell_rules) for each in map(config_of, plan.settings.values())} == {(model, rules)}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"dataset": "table.csv"}, {"model": "mlp", "batch_size": 32, "positive_share": 0, "ema": 0.9}),
        ({"dataset": "table.csv", "model": "table-net"}, {"batch_size": 32, "l2": 0, "patience": 0}),
        ({"task": "gan", "dataset": "mnist"}, {"r1": 0, "server_beta1": 0.9}),
        ({"task": "saddle", "primal_lr": "auto"}, {"ema": 0.99}),
    ],
    ids=str,
)
def test_the_implied_rules_are_those_of_the_changelog(settings, expected):
    Path("table.csv").touch()
    given = {"primal_lr": 0.1, **settings}
    config = Config(**implied_by_the_rate(Config(**given)) | given)
    assert {name: getattr(config, name) for name in expected} == expected
