"""Generators of points and of signals."""

from pathlib import Path

import numpy as np
import pytest

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from tests.generators.tables import QUICK
from tests.support import build, play, status

ANGLES = np.arange(8) * np.pi / 4
CENTRES = 2 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def write_ring(rows=800, deviation=0.05, scale=1, offset=0):
    modes = np.arange(rows) % 8
    points = CENTRES[modes] + np.random.default_rng(0).normal(0, deviation, (rows, 2))
    np.savez("ring.npz", x=scale * points + offset, y=modes)
    return "ring.npz"


def write_signals(rows=300, length=25):
    rng = np.random.default_rng(0)
    waves = np.sin(np.linspace(0, 9, length) + rng.uniform(0, 6, (rows, 1)))
    np.savez("signals.npz", x=np.stack([waves, 500 + 40 * waves], 1), y=np.arange(rows) % 2)
    return "signals.npz"


@pytest.mark.slow
def test_a_ring_with_one_mode_at_each_client_is_covered_in_its_own_units():
    settings = QUICK | {"rounds": 600, "eval_every": 600, "clients": 8}
    result = train(Config(dataset=write_ring(scale=100, offset=5000), out="run", **settings))
    distances = np.linalg.norm((load("run").sample(4000)[:, None] - 5000) / 100 - CENTRES, axis=2)
    is_near = distances.min(1) < 3 * 0.05
    assert is_near.mean() > 0.8
    assert np.sqrt(np.mean(distances.min(1)[is_near] ** 2) / 2) == pytest.approx(0.05, rel=0.4)
    assert np.bincount(distances.argmin(1)[is_near], minlength=8).min() > 4000 / 8 / 4
    assert result.metrics[-1]["pair_distance"] < result.metrics[0]["pair_distance"]
    assert not status("run")["shortfall"]


@pytest.mark.charts
def test_signals_are_drawn_in_each_channels_units_and_real_ones_only_in_private():
    result = train(Config(dataset=write_signals(), out="run", conditional=True, **QUICK | {"charts": True}))
    assert result.config.model == "dense-gan"
    assert "utility_auc" in result.metrics[-1]
    assert main(["sample", "run", "--count", "6"]) == 0
    drawn = np.load("samples.npz")
    assert (drawn["x"].shape, drawn["y"].tolist()) == ((6, 2, 25), [0, 1] * 3)
    assert drawn["x"].mean((0, 2)) == pytest.approx([0, 500], abs=25)
    assert np.array_equal(load("run").sample(6), drawn["x"])
    pictures = {str(path.relative_to("run")) for path in Path("run").rglob("*.png")}
    assert {"samples-000004.png", "columns.png", "pairs.png", "private/beside.png"} <= pictures
    assert main(["sample", "run", "--out", "grid.png"]) == main(["sample", "run", "--hold", "x=1"]) == 2


@pytest.mark.parametrize("settings", [{}, {"conditional": True}, {"loss": "wgan_gp"}, {"model": "dense-gan"}], ids=str)
def test_clients_that_step_together_take_the_steps_of_single_ones(settings):
    common = {"task": "gan", "dataset": write_ring(160), "clients": 4, "rounds": 2, "primal_lr": 0.01} | settings
    together, apart = build(**common), build(**common, fuse=False)
    assert together.engine.steps_together
    assert (play(together).z - play(apart).z).abs().max() < 1e-3


def test_unlabelled_points_of_one_dimension_train_under_privacy_and_from_another_run():
    np.savez("line.npz", x=np.random.default_rng(0).normal(size=(400, 1)))
    train(Config(dataset="line.npz", out="private", dp="example", epsilon=3, **QUICK))
    assert load("private").sample(7).shape == (7, 1)
    train(Config(dataset=write_ring(offset=50), out="run", **QUICK))
    train(Config(dataset=write_ring(offset=-9), out="later", init="run", **QUICK | {"rounds": 0}))
    assert np.array_equal(load("later").sample(5), load("run").sample(5))


def test_a_model_for_other_data_is_refused():
    with pytest.raises(InputError, match=r"point-gan cannot generate signals\. Leave it out, or give dense-gan"):
        build(task="gan", dataset=write_signals(), model="point-gan")
    with pytest.raises(InputError, match="dense-gan cannot generate images"):
        build(task="gan", model="dense-gan")
