import csv
import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given, strategies
from scipy.optimize import brentq, minimize
from scipy.special import expit

from fedminimax import Config, InputError, load, train
from fedminimax.cli import main
from fedminimax.config.catalog import ALGORITHMS
from fedminimax.federation.messages import Request
from fedminimax.tasks.fair import project_onto_simplex
from tests.support import (
    assert_same_run,
    build,
    final_metrics,
    gap,
    metrics,
    needs_fashion,
    play,
    status,
    write_clients,
)

LOGISTIC = {"task": "fair", "model": "linear", "model_args": {"outputs": 1}}
QUICK = {"task": "fair", "rounds": 2, "local_steps": 2}
TABLE = QUICK | {"dataset": "wards.csv", "label": "ill", "fair_groups": "ward", "client_column": "site"}


def logistic_losses(w, x, positive):
    return np.logaddexp(0, np.where(positive, -1, 1) * (x @ w[:-1] + w[-1]))


def logistic_gradient(w, x, positive):
    errors = expit(x @ w[:-1] + w[-1]) - positive
    return np.append(errors @ x, errors.sum()) / len(x)


def nearest_on_simplex(v):
    return np.maximum(v - brentq(lambda t: np.maximum(v - t, 0).sum() - 1, v.max() - 2, v.max(), xtol=1e-14), 0)


def rows_of(path):
    data = np.load(path)
    return data["x"], data["y"], data["client"]


def write_wards(rows=240):
    """Ward c is small, and there a high dose means the opposite."""
    rng = np.random.default_rng(3)
    dose, ward = rng.normal(size=rows), rng.choice(["a", "b", "c"], rows, p=[0.5, 0.35, 0.15])
    site, split = rng.choice(["north", "south"], rows, p=[0.8, 0.2]), np.where(np.arange(rows) % 3, "train", "test")
    table = {"dose": dose, "ward": ward, "site": site, "split": split, "ill": ((dose > 0) != (ward == "c")) * 1}
    with Path("wards.csv").open("w") as file:
        csv.writer(file).writerows([table, *zip(*table.values(), strict=True)])
    return table


def groups_in(folder):
    return json.loads(Path(folder, "report.json").read_text())["groups"]


@given(strategies.lists(strategies.floats(-50, 50), min_size=1, max_size=12))
def test_the_projection_is_the_root_of_its_optimality_condition(values):
    rows = torch.tensor([values, values[::-1]], dtype=torch.float64)
    project_onto_simplex(rows)
    expected = nearest_on_simplex(np.array(values))
    np.testing.assert_allclose(rows, [expected, expected[::-1]], atol=1e-10)


def test_a_huge_entry_is_projected_to_its_corner():
    project_onto_simplex(rows := torch.tensor([[0.3, 1e30, -1e30]]))
    assert rows.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("groups", ["classes", "clients", "ward"])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"weighting": "samples"},
        {"weighting": "samples", "fuse": False},
        {"partition": "label", "clients": 7},
        {"partition": "shared", "clients": 3},
    ],
    ids=str,
)
def test_the_federations_field_is_that_of_the_weighted_group_means(groups, more):
    table = write_wards()
    parts = build(**TABLE | LOGISTIC | {"fair_groups": groups}, **more, split_column="split", validation_share=0)
    game, training = parts.server.game, table["split"] == "train"
    x, ill = parts.task.dataset.train.values.double().numpy(), table["ill"][training]
    column = ill if groups == "classes" else table["ward"][training]
    members = [np.flatnonzero(column == value) for value in np.unique(column)]
    members = list(map(parts.partition.__getitem__, range(len(parts.partition)))) if groups == "clients" else members
    w, y = game.x(game.read()[0]), torch.arange(len(members)).float().softmax(0)

    field = parts.server.ask(parts.algorithm.collect, start=game.join(w, y))["field"]

    slopes = [logistic_gradient(w.numpy(), x[rows], ill[rows]) for rows in members]
    losses = [logistic_losses(w.numpy(), x[rows], ill[rows]).mean() for rows in members]
    np.testing.assert_allclose(field, [*y.numpy() @ slopes, *np.negative(losses)], atol=1e-6)


def test_batches_of_one_row_add_up_to_the_full_field():
    parts = build(
        **LOGISTIC,
        dataset=write_clients(),
        algorithm="SCAFFOLD",
        batch_size=1,
        local_epochs=1,
        primal_lr=1e-9,
        weighting="equal",
        dual_lr=0,
    )
    start, zero = parts.server.game.read()[0], parts.server.game.per_player(0, 0)
    request = Request("train", 0, "train 1", {"start": start, "variate": zero}, {}, parts.server.rates)
    # A first variate is the mean of the fields along the path.
    of_rows = torch.cat([each.vectors["variate"] for each in parts.worker.answer(request, np.arange(6))]).mean(0)
    full = build(**LOGISTIC, dataset="clients.npz")
    assert gap(of_rows, full.server.ask(full.algorithm.collect, start=start)["field"]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"algorithm": "CDMA_ONE", "local_steps": 2, "rounds": 80, "primal_lr": 0.3, "dual_lr": 0.15}, 1e-4),
        ({"algorithm": "AFL", "rounds": 150, "primal_lr": 0.5, "dual_lr": 0.2, "decay_time": 20}, 1e-2),
        (
            {"algorithm": "DRFA", "local_steps": 2, "rounds": 200, "primal_lr": 0.3, "dual_lr": 0.2, "decay_time": 10},
            2e-2,
        ),
    ],
    ids=["CDMA_ONE", "AFL", "DRFA"],
)
def test_a_convex_game_ends_where_an_independent_solver_does(settings, tolerance):
    rng, l2, owners = np.random.default_rng(0), 0.2, np.repeat(range(3), [30, 12, 12])
    x = rng.normal(size=(len(owners), 2)) * np.array([2, 1, 3])[owners, None]
    positive = (x * np.array([[1, 0], [0, 1], [1, 0]])[owners]).sum(1) > 0
    np.savez("convex.npz", x=x, y=positive, client=owners, x_test=x, y_test=positive)

    def objectives(w):
        return np.bincount(owners, logistic_losses(w, x, positive)) / np.bincount(owners) + l2 / 2 * w @ w

    below = {"type": "ineq", "fun": lambda v: v[-1] - objectives(v[:-1])}
    best = minimize(lambda v: v[-1], np.ones(4), constraints=below, method="SLSQP", tol=1e-12).fun
    on_average = minimize(lambda w: objectives(w).mean(), np.zeros(3)).x
    data = {"dataset": "convex.npz", "scale_inputs": False}
    parts = build(**LOGISTIC, **settings, **data, fair_groups="clients", l2=l2, batch_size=30)
    z = play(parts).z.double().numpy()
    assert objectives(z[:3]).max() == pytest.approx(best, abs=tolerance)
    assert objectives(on_average).max() > best + 0.05


@pytest.mark.slow
@needs_fashion
def test_it_lifts_the_worst_class_of_fashion_mnist_above_fedavgs():
    settings = {"dataset": "fashion-mnist", "model": "linear", "algorithm": "FedAvg", "rounds": 60, "local_steps": 4}
    settings |= {"partition": "iid", "primal_lr": 0.02}
    plain, fair = (final_metrics(task="fair", **settings, **more) for more in ({"dual_lr": 0}, {"dual_lr": 0.01}))
    assert fair["worst_accuracy"] > plain["worst_accuracy"] + 0.1


@pytest.mark.parametrize("algorithm", ALGORITHMS.names)
def test_every_algorithm_moves_the_weights_within_the_simplex(algorithm):
    parts = build(**QUICK, algorithm=algorithm, dataset=write_clients(), dual_lr=0.3, server_lr=3, model="linear")
    y = parts.server.game.y(play(parts).z)
    assert (y.sum().item(), y.min() >= 0, y.std() > 0) == (pytest.approx(1), True, True)


def test_a_columns_groups_are_reported_and_the_model_serves(capsys):
    table = write_wards()
    config = Config(**TABLE, split_column="split", drop_columns="ward", eval_every=2)
    train(config.replace(out="run"))
    train(config.replace(out="run", rounds=6))
    train(config.replace(out="unbroken", rounds=6))
    assert_same_run("run", "unbroken")
    assert "worst first" in capsys.readouterr().out
    assert list(metrics("run")[0])[6:10] == ["worst_accuracy", "accuracy", "test_loss", "val_worst_accuracy"]

    for words in (
        ["predict", "run", "wards.csv", "--out", "scores.csv"],
        ["evaluate", "run", "wards.csv", "--resamples", "100"],
    ):
        assert main(words) == 0
    scores = np.array([float(row["score"]) for row in csv.DictReader(Path("scores.csv").read_text().splitlines())])
    positive = int(Config.from_file("run/config.toml").positive[0])
    right, groups = (scores > 0) == (table["ill"] == positive), groups_in("run")
    for ward, own in groups.items():
        rows = (table["ward"] == ward) & (table["split"] == "test")
        assert (own["rows"], own["accuracy"]) == (rows.sum(), pytest.approx(right[rows].mean()))
    assert metrics("run")[-1]["worst_accuracy"] == min(own["accuracy"] for own in groups.values())
    assert sum(own["weight"] for own in groups.values()) == pytest.approx(1)


def test_clients_without_test_rows_are_judged_in_their_mix_of_classes():
    settings = QUICK | {"dataset": write_clients(), "dual_lr": 0, "primal_lr": 1e-9}
    for groups in ("classes", "clients"):
        train(Config(**settings, fair_groups=groups, out=groups))
    _, positive, owners = rows_of("clients.npz")
    by_class = np.array([own["accuracy"] for own in groups_in("classes").values()])
    expected = [by_class[positive[owners == client] * 1].mean() for client in range(6)]
    assert [own["accuracy"] for own in groups_in("clients").values()] == pytest.approx(expected)
    assert by_class[0] != by_class[1]
    assert "mix of classes" in status("clients")["warnings"][0]


@pytest.mark.slow
def test_baselines_compare_the_worst_client_and_each_clients_own_accuracy():
    write_wards()
    train(Config(**TABLE | {"fair_groups": "clients"}, baselines=True, out="run"))
    rows = {row["client"]: row for row in csv.DictReader(Path("run/baselines.csv").read_text().splitlines())}
    for column, folder in (("federated", "run"), ("pooled", "run/pooled")):
        accuracies = {name: groups_in(folder)[name]["accuracy"] for name in ("north", "south")}
        expected = accuracies | {"(all)": min(accuracies.values())}
        assert {name: float(row[column]) for name, row in rows.items()} == pytest.approx(expected, abs=1e-3)


def test_a_group_without_training_rows_is_judged_but_has_no_weight():
    write_wards()
    train(Config(**TABLE | {"fair_groups": "site"}, folds="clients", fold=1, out="run"))
    north, south = (groups_in("run")[name] for name in ("north", "south"))
    assert (north["weight"], south["weight"], south["accuracy"]) == (None, 1, None)
    assert metrics("run")[-1]["worst_accuracy"] == north["accuracy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "threat",
    [
        {"dp": "example", "epsilon": 8, "statistics_epsilon": 0},
        {"max_delay": 2, "filter": "zeno++", "batch_size": 8},
        {"byzantine": 1, "attack": "label_flip", "partition": "iid", "aggregator": "median"},
    ],
    ids=str,
)
def test_a_columns_groups_reach_the_losses_under_threats(threat):
    write_wards()
    parts = build(**TABLE, **threat)
    assert parts.server.game.y(play(parts).z).std() > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fair_groups": "wart"}, "--fair-groups wart is not a column. Did you mean ward"),
        ({"fair_groups": "dose"}, "makes 1,200 groups"),
        ({"dataset": "digits"}, "needs a table"),
        ({"fair_groups": "clients", "max_delay": 2, "filter": "zeno++"}, "in no client's group"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    write_wards(1200)
    with pytest.raises(InputError, match=message):
        build(**TABLE | settings)


def test_with_two_classes_the_groups_accuracies_are_those_of_the_delivered_predictions():
    """The synthetic positives are rare enough for the highest F1 to lie at another threshold."""
    rng = np.random.RandomState(0)
    x, split = rng.normal(size=2000), np.resize(["train", "train", "validation", "test"], 2000)
    ill = np.where(x + rng.logistic(size=2000) > 1, "yes", "no")
    table = pl.DataFrame({"x": x, "ward": rng.choice(["a", "b"], 2000), "split": split, "ill": ill})
    table.write_csv("rows.csv")
    settings = {"task": "fair", "fair_groups": "ward", "split_column": "split", "clients": 2, "model": "linear"}
    train(Config(dataset="rows.csv", **settings, rounds=10, charts=False, out="run"))
    tested = load("run").predict(table.filter(split="test"))
    for ward, told in json.loads(Path("run/report.json").read_text())["groups"].items():
        own = tested.filter(ward=ward)
        assert told["accuracy"] == pytest.approx((own["prediction"] == own["ill"]).mean())


@pytest.mark.parametrize(("rare_rows", "can_choose"), [(100, False), (400, True)])
def test_a_few_validation_rows_of_one_group_do_not_choose_the_model(rare_rows, can_choose):
    y = np.repeat([0, 1, 2], [1000, 1000, rare_rows])
    x = np.random.default_rng(0).normal(size=(len(y), 2))
    parts = build(dataset={"x": x, "y": y}, task="fair", validation_share=0.1, clients=4, partition="iid")
    assert parts.task.can_choose() == can_choose
