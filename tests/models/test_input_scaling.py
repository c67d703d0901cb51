"""A built-in network scales arrays and images itself. All the rows are synthetic, and model-3/ never changes."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

from fedminimax import Config, InputError, load, train
from fedminimax.config.starting import facts_of
from fedminimax.models.input_scaling import has_scaling
from fedminimax.tasks import Classify
from fedminimax.training.build import Components
from tests.support import CHECKOUT, TO_ROUNDING, assert_same_run, build, gap, play

pytestmark = pytest.mark.filterwarnings("ignore:.*falls short")

QUICK = {"task": "classify", "clients": 2, "partition": "iid", "local_steps": 2, "rounds": 2, "charts": False}
LINEAR = QUICK | {"model": "linear"}


def awkward_rows(count=300):
    """A large mean, tiny units, a heavy tail, and a sentinel."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(count, 4))
    sentinel = np.where(rng.random(count) < 0.2, -999, 50 + z[:, 3])
    x = np.column_stack([1e4 + 10 * z[:, 0], 1e-6 * z[:, 1], np.exp(2 * z[:, 2]), sentinel])
    return x.astype(np.float32), (z[:, 1] > 0).astype(int)


def as_dataset(x, y):
    return {"x": x, "y": y, "x_test": x[:40], "y_test": y[:40]}


def tinted_images(count=24):
    rng = np.random.default_rng(0)
    pixels = rng.integers([2, 5, 40], size=(count, 8, 8, 3)) + np.array([0, 120, 200])
    return pixels.astype(np.uint8).transpose(0, 3, 1, 2), np.arange(count) % 2


def first_layers_inputs(parts):
    return parts.task.model[0](parts.task.dataset.train.inputs(slice(None)))


def test_flat_rows_get_the_inputs_that_they_would_as_a_table():
    x, y = awkward_rows()
    pl.DataFrame(x.astype(float)).with_columns(split=pl.lit("train"), y=y).vstack(
        pl.DataFrame(x[:40].astype(float) + 1).with_columns(split=pl.lit("test"), y=y[:40])
    ).write_csv("rows.csv")
    table = build(dataset="rows.csv", split_column="split", validation_share=0, **LINEAR).task.dataset
    assert [(bool(each["knee"]), each["spikes"]) for each in table.encoding["columns"][2:]] == [(1, []), (0, [-999])]
    scaled = first_layers_inputs(build(dataset=as_dataset(x, y), **LINEAR))
    torch.testing.assert_close(scaled, table.train.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("rows", "pooled_over"),
    [
        (tinted_images()[0], (0, 2, 3)),
        (np.random.default_rng(0).normal(300, 7, (24, 5, 6)), (0, 1, 2)),
        (np.random.default_rng(0).normal(300, 7, (24, 2049)), (0, 1)),
    ],
    ids=["colour", "two dimensions", "wide"],
)
def test_other_rows_are_standardised_by_their_pooled_moments(rows, pooled_over):
    expected = (rows - rows.mean(pooled_over, keepdims=True)) / rows.std(pooled_over, keepdims=True)
    scaled = first_layers_inputs(build(dataset=as_dataset(rows, np.arange(24) % 2), **LINEAR))
    np.testing.assert_allclose(scaled, expected.reshape(24, -1), atol=1e-4)


def test_an_input_that_does_not_vary_stays_small_and_a_rare_one_still_counts():
    x, y = awkward_rows()
    x[:, 0], x[:, 1] = 1e9, np.arange(len(x)) < 2
    scaled = first_layers_inputs(build(dataset=as_dataset(x, y), **LINEAR))
    np.testing.assert_allclose(scaled[1:3, :2], [[6, np.arcsinh(1) / 2], [6, 0]], rtol=1e-6)


@pytest.mark.parametrize(("rows", "model"), [(awkward_rows(), "linear"), (tinted_images(), "strided-cnn")])
def test_clients_that_step_together_scale_as_one_does(rows, model):
    together, apart = (
        build(dataset=as_dataset(*rows), model=model, primal_lr=0.1, fuse=fuse, **QUICK) for fuse in (True, False)
    )
    assert together.engine.takes_padding  # Only a fused network does.
    assert gap(play(together).z, play(apart).z) < TO_ROUNDING


def test_a_model_learns_in_any_units_and_takes_raw_rows_wherever_it_is_used():
    onnxruntime = pytest.importorskip("onnxruntime")
    x, y = awkward_rows()
    result = train(Config(dataset=as_dataset(x, y), **LINEAR | {"rounds": 10, "primal_lr": 0.5}))
    logits = result.model(torch.from_numpy(x)).detach().numpy()
    assert (logits.argmax(1) == y).mean() > 0.85  # The label is the sign of the input in tiny units.

    model = load(result.folder)
    model.export("model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(["score"], {"x": x})
    for scores in (model.predict(x)["score"], exported):
        np.testing.assert_allclose(scores, logits[:, 1] - logits[:, 0], atol=1e-4)


def test_the_robust_tasks_radius_is_in_the_rows_own_units_and_swamps_no_input():
    x, y = awkward_rows()
    x[:, 0] -= 1e4
    task = build(dataset=as_dataset(x, y), **LINEAR | {"task": "robust", "threat": "pgd", "radius": 3}).task
    rows = task.dataset.train.inputs(slice(0, 5))
    moved = task.model[0](task.box.perturbed(rows, torch.full_like(rows, task.box.radius))) - task.model[0](rows)
    np.testing.assert_allclose(moved, np.tile(3 / x.astype(float).std(0).clip(min=3), (5, 1)), rtol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": nn.Linear(4, 2)},
        {"recipe": "published"},
        {"dp": "example", "epsilon": 3},
        {"dp": "example", "epsilon": 3, "statistics_epsilon": 0},
    ],
    ids=str,
)
def test_some_runs_get_their_inputs_as_given_and_are_warned(settings):
    parts = build(dataset=as_dataset(*awkward_rows()), **LINEAR | settings)
    assert not parts.task.dataset.input_scaling
    assert not has_scaling(parts.task.model)
    assert any("is used as given" in warning for warning in parts.warnings())


def test_a_model_that_starts_trained_keeps_its_scaling_or_has_none():
    x, y = awkward_rows()
    for recipe in ("tuned", "published"):
        first = train(Config(dataset=as_dataset(x / 1e4, y), recipe=recipe, out=recipe, **LINEAR))
        second = build(dataset=as_dataset(x, y), init=recipe, **LINEAR)
        assert second.task.model(torch.from_numpy(x)).equal(first.model(torch.from_numpy(x)))
        assert any("is used as given" in each for each in second.warnings()) == (recipe == "published")
    with pytest.raises(InputError, match=r"scales 4 inputs or channels, and a row has shape \(3,\)"):
        build(dataset=as_dataset(x[:, :3], y), init="tuned", **LINEAR)


class Wrapped(Classify):
    def classifier(self, outputs, are_logits=True):
        return nn.Sequential(super().classifier(outputs, are_logits), nn.Identity())


def test_a_tasks_model_around_a_built_in_network_opens_with_its_scaling():
    x, y = awkward_rows()
    result = train(Config(dataset=as_dataset(x, y), **LINEAR | {"task": Wrapped}))
    rows = torch.from_numpy(x)
    assert load(result.folder, task=Wrapped).network(rows).equal(result.model(rows))
    with pytest.raises(InputError, match="Give load its task"):
        load(result.folder, task=Wrapped, model=nn.Sequential(nn.Sequential(nn.Flatten(), nn.Linear(5, 2))))


def test_a_run_that_began_without_scaling_goes_on_without(monkeypatch, capsys):
    x, y = awkward_rows()
    np.savez("rows.npz", **as_dataset(x / 1e4, y))
    config = Config(dataset="rows.npz", eval_every=1, **LINEAR)
    train(config.replace(scale_inputs=False, out="unbroken"))
    stored = Components.stored_settings
    with monkeypatch.context() as patch:
        patch.setattr(
            Components,
            "stored_settings",
            lambda self: {name: value for name, value in stored(self).items() if name != "scale_inputs"},
        )
        train(config.replace(scale_inputs=False, rounds=1, out="run"))
    train(config.replace(out="run"))
    assert_same_run("run", "unbroken")
    assert "input_scaling" not in facts_of(Path("run/model.safetensors"))
    assert "is ignored" not in capsys.readouterr().err


def test_a_stored_model_of_format_3_scales_as_its_file_says():
    folder = CHECKOUT / "tests/runs/model-3"
    network, x = load(folder).network, awkward_rows(20)[0].astype(float)
    scales = facts_of(folder / "model.safetensors")["input_scaling"]
    mean, scale = ([each[name] for each in scales] for name in ("mean", "scale"))
    x[:, 2] = np.arcsinh(x[:, 2] / scales[2]["knee"])
    inputs = np.column_stack([((x - mean) / scale).clip(-6, 6) * (x != -999), x[:, 3] == -999])
    expected = network[1](torch.from_numpy(inputs).float())
    torch.testing.assert_close(network(torch.from_numpy(awkward_rows(20)[0])), expected, atol=1e-4, rtol=0)


def test_an_offset_that_float32_cannot_hold_is_refused_but_not_a_rounded_constant():
    rng = np.random.default_rng(0)
    shares = rng.dirichlet(np.ones(7), 300)
    x = np.column_stack([shares.sum(1), 1.7e9 + 3e7 * rng.random(300), 1.7e9 + 60 * rng.random(300)])
    y = np.arange(300) % 2
    assert x[:, 0].std() > 0
    assert has_scaling(build(dataset=as_dataset(x[:, :2], y), **LINEAR).task.model)
    with pytest.raises(InputError, match=r"input 2 of x varies by .* around 1\.7e\+09.* Subtract the offset"):
        build(dataset=as_dataset(x, y), **LINEAR)
