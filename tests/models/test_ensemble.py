"""A table's ensemble: who learns which rows, and which rows validate.

All the tables are synthetic, and tests/runs/ensemble never changes.
"""

import numpy as np
import polars as pl
import pytest
import torch
from safetensors.numpy import load_file
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from torch.nn.functional import cross_entropy

from fedminimax import Config, InputError, load, train
from fedminimax.tasks import Batch
from fedminimax.tasks.cross_fitting import FOLD
from tests.support import CHECKOUT, build

QUIET = {"quiet": True, "charts": False, "label": "y"}
SMALL = {"model_args": {"hidden": 16, "folds": 3, "knots": 0}, "clients": 2, "local_steps": 4}
PENALTIES = {"linear": 0.03, "shallow": 1, "gated": 0.05, "embedded": 0.1}


def table(rows=400, columns=4, share=0.5, signal=1.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    risk = signal * x[:, 0] + rng.normal(size=rows)
    return pl.DataFrame(x).with_columns(y=(risk > np.quantile(risk, 1 - share)).astype(int))


def gain_of(key):
    """Only the last layers of the deep members have over eight inputs."""
    return (8 / 16) ** 0.5 if ".4" in key else 1


def plain_member(weights, kind, fold, x):
    """One member as an ordinary network, on tensors or arrays."""
    layers = sorted({key.split(".")[2] for key in weights if key.startswith(f"members.{kind}.")})
    if kind == "gated":
        x = x * (1 + 3 * weights["members.gated.0.gates"][fold])
    for layer in layers:
        key = f"members.{kind}.{layer}"
        x = gain_of(key) * x @ weights[f"{key}.weight"][fold].T + weights[f"{key}.bias"][fold]
        x = x if layer == layers[-1] else x * (x > 0)
    return x


@pytest.mark.parametrize("fuse", [True, False])
def test_a_member_descends_its_own_loss_outside_its_fold_and_the_blend_within(fuse):
    parts = build(dataset=table(), task="classify", fuse=fuse, l2=0.01, **SMALL, **QUIET)
    game, rows, network = parts.engine.game, parts.task.dataset.train, parts.task.model
    assert parts.engine.steps_together == fuse
    z = game.read()[0] + 0.1 * torch.randn(game.size, generator=torch.Generator().manual_seed(0))
    places = torch.arange(60)[None]
    batch = Batch.of(rows, rows.inputs(places), places, [0], 0, (0, "train", 0))
    field = parts.engine.measure(z[None], batch, {}).field[0]

    weights = dict(zip(dict(network.named_parameters()), game.views(z.requires_grad_()), strict=True))
    x, y, folds = batch.inputs[0], parts.task.target_of[batch.labels[0]], batch.fields[FOLD][0]
    shares = (2 * weights["blend.shares"]).softmax(0) * (0.3 * weights["blend.log_scale"]).exp()
    total = 0
    for fold in range(3):
        members, left_out = [plain_member(weights, kind, fold, x) for kind in PENALTIES], folds == fold
        total += sum(cross_entropy(each[~left_out], y[~left_out], reduction="sum") / 40 for each in members)
        blend = sum(share * each.detach() for share, each in zip(shares, members, strict=True))
        total += cross_entropy(blend[left_out], y[left_out], reduction="sum") / 60
    for key, weight in weights.items():
        total += 0.01 * PENALTIES.get(key.split(".")[1], 0) * (gain_of(key) * weight).square().sum() / 2
    torch.testing.assert_close(field, torch.autograd.grad(total, z)[0], atol=1e-5, rtol=1e-4)


def test_a_stored_ensemble_gives_the_mean_of_its_folds_blends():
    folder = CHECKOUT / "tests/runs/ensemble"
    weights, x = load_file(folder / "best.safetensors"), np.random.default_rng(1).normal(size=(5, 4))
    shares = softmax(2 * weights["blend.shares"]) * np.exp(0.3 * weights["blend.log_scale"])
    members = [[plain_member(weights, kind, fold, x) for fold in range(3)] for kind in PENALTIES]
    outputs = load(folder).network(torch.from_numpy(x).float()).detach()
    np.testing.assert_allclose(outputs, np.einsum("k,kfro->ro", shares, members) / 3, atol=1e-5)


def test_rows_that_the_members_know_by_heart_do_not_flatter_the_validation():
    settings = {"dataset": table(columns=60, signal=0), "task": "classify", **SMALL, **QUIET}
    result = train(Config(**settings, rounds=20, l2=0, primal_lr=0.3))
    rows, last = build(**settings).task.dataset.train, load(result.folder / "model.safetensors").network
    assert (last(rows.values).argmax(1) == rows.labels).double().mean() > 0.75
    assert result.metrics[-1]["val_accuracy"] == pytest.approx(0.5, abs=0.1)


def test_rare_positives_all_count_in_choosing_a_model():
    settings = {"dataset": table(2000, share=0.03), **QUIET}
    task = build(**settings).task
    assert task.dataset.validation.labels.sum() < 10
    assert task.validation_rows.labels.sum() == 60 - task.dataset.test.labels.sum()
    assert task.can_choose()
    assert not build(**settings, model="table-net").task.can_choose()


@pytest.mark.parametrize(
    "settings", [{"time_column": "column_3"}, {"split_column": "split"}, {"init": "first"}], ids=str
)
def test_only_held_out_rows_validate_where_the_training_rows_cannot_stand_for_them(settings):
    table().with_columns(split=np.resize(["train", "train", "validation", "test"], 400)).write_csv("rows.csv")
    if "init" in settings:
        train(Config(dataset="rows.csv", rounds=1, out="first", **SMALL, **QUIET))
    task = build(dataset="rows.csv", **settings, **QUIET).task
    assert task.config.model == "table-ensemble"
    assert task.validation_rows is task.dataset.validation


def test_a_patients_rows_are_in_one_fold_at_every_client():
    rows = table().with_columns(patient=np.arange(400) // 4, ward=np.resize(["a", "b"], 400))
    train_rows = build(dataset=rows, group_column="patient", client_column="ward", **QUIET).task.dataset.train
    pairs = set(zip(train_rows.groups.tolist(), train_rows.fields[FOLD].tolist(), strict=True))
    assert len(pairs) == len(set(train_rows.groups))
    assert {fold for _, fold in pairs} == set(range(5))


def test_a_large_table_has_one_fold_which_leaves_out_a_tenth():
    task = build(dataset=table(10_000), **QUIET).task
    assert task.config.model_args["folds"] == 1
    assert (task.dataset.train.fields[FOLD] == 0).double().mean() == pytest.approx(0.1, abs=0.001)
    assert task.validation_rows is task.dataset.validation


@pytest.mark.slow
def test_twenty_classes_are_learnt_with_the_probabilities_of_a_linear_model():
    rng = np.random.default_rng(1)
    product = rng.integers(60, size=2400)
    y = np.where(rng.random(2400) < 0.9, product % 20, rng.integers(20, size=2400))
    rows = pl.DataFrame({"product": [f"P{each}" for each in product], "y": [f"D{each}" for each in y]})
    quick = {"clients": 4, "rounds": 60, "model_args": {"hidden": 8, "folds": 3}}
    result = train(Config(dataset={"train": rows[:1600], "test": rows[1600:]}, task="classify", **quick, **QUIET))
    x = np.eye(60)[product]
    linear = LogisticRegression().fit(x[:1600], y[:1600])
    assert result.metrics[-1]["accuracy"] >= linear.score(x[1600:], y[1600:]) - 0.01
    assert result.metrics[-1]["test_loss"] <= log_loss(y[1600:], linear.predict_proba(x[1600:]))


def test_the_head_is_every_members_last_layer_and_the_blend():
    network = build(dataset=table(), freeze="backbone", model_args={"hidden": [8, 4, 4]}, **QUIET).task.model
    layers = {key.rpartition(".")[0] for key, weight in network.named_parameters() if weight.requires_grad}
    assert layers == {"members.linear.0", "members.shallow.2", "members.gated.6", "members.embedded.6", "blend"}


@pytest.mark.parametrize(("arguments", "said"), [({"hidden": []}, "--model linear"), ({"folds": 0}, "from 1 up")])
def test_impossible_arguments_are_refused(arguments, said):
    with pytest.raises(InputError, match=said):
        build(dataset=table(), model_args=arguments, **QUIET)


def test_a_rate_that_suits_a_plain_network_suits_the_ensemble():
    x = np.random.default_rng(0).normal(size=1500)
    rows = pl.DataFrame({"x": x, "y": x + np.sin(3 * x)})
    result = train(Config(dataset=rows, task="regress", primal_lr=0.05, rounds=3, **QUIET))
    assert result.metrics[-1]["r2"] > 0.5
