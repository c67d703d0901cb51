"""The fine curves of a large table's ensemble.

All the tables are synthetic, and tests/runs/ensemble-with-curves never changes.
"""

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.metrics import r2_score

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from fedminimax.inference.explaining import reasons
from fedminimax.inference.scores import scores_of
from fedminimax.models.curves import Curves
from tests.support import CHECKOUT, build

QUIET = {"quiet": True, "charts": False, "label": "y", "task": "regress"}


def fees(rows, seed=0):
    """Each of 60 amounts has an effect of its own, which explains nine tenths of the variance."""
    effects, rng = np.random.default_rng(60).normal(size=60), np.random.default_rng(seed)
    amount = rng.integers(60, size=rows)
    y = effects[amount] + rng.normal(scale=effects.std() / 3, size=rows)
    return pl.DataFrame({"amount": 1.5 * amount, "other": rng.normal(size=rows), "y": y})


def test_the_output_is_a_sum_of_interpolations_through_zero():
    curves, rng = Curves([0, 2], pieces=64, folds=3, outputs=2, penalty=1).double(), np.random.default_rng(0)
    weights, x = rng.normal(size=(2, 65, 3, 2)), np.r_[2 * rng.normal(size=(200, 3)), [[0, 1, 3], [-3, 1, 0]]]
    curves.weight.data.copy_(torch.from_numpy(weights))
    weights[:, 32] = 0
    knots = np.linspace(-3, 3, 65)
    expected = 2 * (np.interp(x[:, 0], knots, weights[0, :, 1, 0]) + np.interp(x[:, 2], knots, weights[1, :, 1, 0]))
    np.testing.assert_allclose(curves(torch.from_numpy(x))[:, 1, 0].detach(), expected, atol=1e-9)


def test_a_stored_ensemble_has_its_curves_and_its_scaled_knots():
    folder = CHECKOUT / "tests/runs/ensemble-with-curves"
    weights, x = load_file(folder / "best.safetensors"), 2 * np.random.default_rng(0).normal(size=(50, 2))

    def member(kind, x):
        layers = sorted({key.rpartition(".")[0] for key in weights if key.startswith(f"members.{kind}.")})
        for layer in layers:
            x = x @ weights[f"{layer}.weight"][0].T + weights[f"{layer}.bias"][0]
            x = x if layer == layers[-1] else x.clip(min=0)
        return x[:, 0]

    def interpolated(number, heights):
        return np.interp(x[:, number], np.linspace(-3, 3, len(heights)), heights)

    heights = np.where(np.arange(33) == 16, 0, weights["curves.weight"][..., 0, 0])
    curves = 2**0.5 * sum(interpolated(number, heights[number]) for number in range(2))
    knots = 2**0.5 * np.column_stack([interpolated(number, unit) for number in range(2) for unit in np.eye(6)])
    gated = member("gated", x * (1 + 3 * weights["members.gated.0.gates"])) + curves
    members = [member("linear", x), member("shallow", x), gated, member("embedded", np.c_[x, knots])]
    shares = softmax(2 * weights["blend.shares"]) * np.exp(0.3 * weights["blend.log_scale"])
    outputs = load(folder).network(torch.from_numpy(x).float()).detach()
    np.testing.assert_allclose(outputs[:, 0], shares @ members, atol=1e-4)


@pytest.mark.parametrize(("rows", "pieces"), [(3000, 0), (10_000, 72), (40_000, 256)])
def test_a_large_table_gets_a_piece_for_every_hundred_rows(rows, pieces):
    parts = build(dataset=fees(rows), **QUIET)
    assert parts.config.model_args["pieces"] == pieces
    assert parts.engine.steps_together


def test_rare_positives_get_no_curves_to_learn_by_heart():
    rows = fees(40_000).with_columns(y=pl.col("y") > pl.col("y").quantile(0.985))
    arguments = build(dataset=rows, **QUIET | {"task": "auc"}).config.model_args
    assert (arguments["folds"], arguments["pieces"]) == (1, 0)


@pytest.mark.slow
def test_effects_at_single_amounts_are_learnt_exported_and_explained():
    arguments = {"hidden": 8, "folds": 1, "knots": 0, "pieces": 256}
    train(Config(dataset=fees(5000), model_args=arguments, clients=4, rounds=60, out="run", **QUIET))
    new = fees(500, seed=1)
    assert r2_score(new["y"], load("run").predict(new.drop("y"))["estimate"]) > 0.8
    assert main(["export", "run"]) == 0

    new.write_csv("new.csv")
    assert main(["predict", "run", "new.csv", "--reasons", "2"]) == 0
    scores = pl.read_csv("scores.csv")
    # The effects add up to the estimate, less that of the path's start.
    assert (scores["estimate"] - scores["effect_1"] - scores["effect_2"]).std() < 0.01


def test_the_effects_of_a_rough_model_add_up_row_by_row():
    train(Config(dataset=fees(500), model_args={"folds": 1, "knots": 24}, clients=2, rounds=1, out="run", **QUIET))
    model, draws = load("run")._saved, torch.Generator().manual_seed(0)
    model.network.members["embedded"][0].weight.data.normal_(generator=draws)
    inputs = torch.randn(100, 2, generator=draws)
    with torch.no_grad():
        outputs, at_the_start = model.network(inputs), model.network(0 * inputs)
    change = (scores_of(model, outputs) - scores_of(model, at_the_start)).flatten().numpy()
    effects = reasons(model, inputs, outputs, 2).select("effect_1", "effect_2").to_numpy()
    assert (np.abs(effects.sum(1) - change) <= 0.011 * np.abs(effects).sum(1)).mean() > 0.95


def test_an_odd_number_of_pieces_is_refused():
    with pytest.raises(InputError, match="an even number"):
        build(dataset=fees(100), model_args={"pieces": 7}, **QUIET)
