"""The automatic rate answers to what becomes of the loss."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import scale

from fedminimax import Config, train
from fedminimax.federation.outcome import WINDOW, Outcome, Start
from tests.support import assert_same_run, build, metrics, play

SCALED_TASK = """
from torch.nn.functional import cross_entropy
from fedminimax import Evaluation, Losses, Task

class Scaled(Task):
    def __init__(self, config, dataset):
        super().__init__(config, dataset)
        self.model = self.classifier(len(dataset.classes))
        self.primal, self.dual = {{"network": self.model}}, {{}}

    def losses(self, point, batch):
        outputs = point.run("network", batch.inputs)
        return Losses({factor} * cross_entropy(outputs.transpose(1, 2), batch.labels, reduction="none"))

    def evaluate(self, samples):
        is_right = self.outputs(self.model, samples).argmax(1) == samples.labels
        return Evaluation({{"accuracy": is_right.double().mean().item()}})
"""


def least_squares(**settings):
    x, y = load_diabetes(return_X_y=True)
    np.savez("diabetes.npz", x=scale(x), y=y)
    data = {"dataset": "diabetes.npz", "task": "regress", "model": "linear", "l2": 0, "patience": 0}
    return data | {"batch_size": 1000, "clients": 4, "local_steps": 2} | settings


def returns_in(losses, task="classify"):
    """Return the rounds that call for a return, each with the round to return to. Losses are shares of the scale."""
    game = build(task=task, model="linear").server.game
    outcome, z, found = Outcome(game, draws_clients=True), game.read()[0], []
    for round, loss in enumerate(losses):
        outcome.note(loss * game.loss_scale.constant)
        if best := outcome.judge(Start(round, 0.1, z, {}), z + 1).back_to:
            found.append((round, best.round))
    return found


def test_harm_calls_for_a_return_to_the_point_before_it():
    falling = np.linspace(1, 0.2, 30).tolist()
    assert returns_in([*falling, *[1] * 10]) == [(32, 29)]
    assert returns_in([*falling, *[1] * 10], task="auc") == [(29 + WINDOW, 29)]


@pytest.mark.parametrize("deviation", [0.01, 0.1, 1])
def test_noise_alone_hardly_ever_calls_for_a_return(deviation):
    losses = 0.5 + deviation * np.random.default_rng(0).normal(size=2000)
    assert len(returns_in(losses)) <= 1


@pytest.mark.parametrize(
    ("task", "draws_clients", "is_swing"), [("classify", False, True), ("classify", True, False), ("auc", False, False)]
)
def test_reversals_count_only_where_the_rate_alone_can_explain_them(task, draws_clients, is_swing):
    game = build(task=task, model="linear").server.game
    outcome, z, verdicts = Outcome(game, draws_clients), game.read()[0], []
    for round in range(20):
        outcome.note(0.5 + 0.001 * (-1) ** round)
        verdicts.append(outcome.judge(Start(round, 0.1, z, {}), z + (-1) ** round))
    assert any(verdict.back_to for verdict in verdicts) == is_swing


def test_one_hard_batch_calls_for_no_return():
    assert not returns_in([*[0.3] * 20, 50, *[0.3] * 20])


@pytest.mark.parametrize(("task", "may_grow"), [("classify", False), ("fair", False), ("robust", False), ("auc", True)])
def test_a_round_that_turns_back_stops_the_growth_unless_the_dual_player_may_have_turned_it(task, may_grow):
    game = build(task=task, model="linear").server.game
    outcome, z = Outcome(game, draws_clients=True), game.read()[0]
    first, second = (outcome.judge(Start(round, 0.1, z, {}), z + move) for round, move in enumerate((1, -1)))
    assert (first.help, second.help) == (1, may_grow)


@pytest.mark.slow
def test_a_loss_that_vanishes_does_not_wreck_a_long_run():
    """Its gradients vanish too, so the load alone would let the rate grow without end."""
    x = np.random.default_rng(0).normal(size=(400, 5)).astype("f")
    x[:, 0] += np.sign(x[:, 0])
    data = {"dataset": {"x": x, "y": x[:, 0] > 0}, "partition": "iid", "clients": 4, "task": "classify"}
    steps = {"algorithm": "FedAvg", "local_steps": 2, "rounds": 1500, "eval_every": 50}
    rows = train(Config(**data, **steps, model="mlp", model_args={"hidden": 8}, l2=0, ema=0, charts=False)).metrics
    assert rows[-1]["round"] == 1500
    assert all(row["accuracy"] == 1 for row in rows[1:])
    assert rows[-1]["train_loss"] < 1e-3


@pytest.mark.parametrize("algorithm", ["FedAvg", "SCAFFOLD", "CDMA_ADA"])
def test_a_wrecked_model_returns_to_its_best_point_at_half_the_rate(algorithm):
    parts = build(task="classify", algorithm=algorithm, partition="iid", clients=4, clients_per_round=4)
    server, code = parts.server, parts.algorithm
    state, visited = code.start(server.game.read()[0]), []
    for _ in range(30):
        visited.append(state.z)
        state = server.play(code, state)
    undone = server.auto_rate.undone
    state = replace(state, z=torch.zeros_like(state.z))  # No gradient reaches a hidden layer from here.
    for _ in range(WINDOW):
        rate, state = server.rates.primal, server.play(code, state)
        if server.auto_rate.undone > undone:
            break
    assert any(torch.equal(state.z, earlier) for earlier in visited[15:])
    assert server.rates.primal == pytest.approx(rate / 2)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_least_squares_settles_at_its_solution(seed):
    parts = build(**least_squares(rounds=400, seed=seed))
    rows = parts.task.dataset.train
    x, y = rows.inputs(torch.arange(len(rows))).double().numpy(), scale(rows.targets.double().numpy().ravel())
    _, (residual,), *_ = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y)
    server, code = parts.server, parts.algorithm
    state, losses = code.start(server.game.read()[0]), []
    for _ in range(400):
        state = server.play(code, state)
        losses.append(server.peek(code.survey, start=state.z)["train_loss"])
    assert losses[-200:] == pytest.approx([residual / len(y) / 2] * 200, rel=0.02)


@pytest.mark.parametrize("algorithm", ["CDMA_ONE", "SCAFFOLD"])
def test_logistic_regression_stops_swinging(algorithm):
    """Too high a rate does not blow this loss up, so only the reversals show it."""
    rng = np.random.default_rng(0)
    x = scale(rng.normal(size=(1000, 4)) + rng.normal(size=(1000, 1)) * 2).astype("f")
    y = (x[:, 0] - x[:, 1] + rng.logistic(size=1000) > 1).astype(int)
    data = {"dataset": {"x": x, "y": y, "x_test": x, "y_test": y}, "validation_share": 0, "partition": "iid"}
    model = {"task": "classify", "model": "linear", "l2": 0, "ema": 0, "patience": 0}
    steps = {"algorithm": algorithm, "clients": 4, "batch_size": 250, "local_steps": 3, "rounds": 150}
    rows = train(Config(**data, **model, **steps, scaling="standard", eval_every=1, charts=False)).metrics
    best = log_loss(y, LogisticRegression(C=1e9, tol=1e-10).fit(x, y).predict_proba(x))
    assert [row["test_loss"] for row in rows[-50:]] == pytest.approx([best] * 50, abs=1e-3)


def test_a_run_that_has_returned_resumes_to_the_bit():
    settings = least_squares(eval_every=1, seed=1)
    train(Config(**settings, rounds=40, out="unbroken"))
    undone = np.diff([row["undone_rounds"] for row in metrics("unbroken")])
    returned = int(np.argmax(undone > 1))
    assert undone[returned] > 1
    for rounds in (3, returned, returned + 1, 40):
        train(Config(**settings, rounds=rounds, out="broken"))
    assert_same_run("broken", "unbroken")


@pytest.mark.parametrize("factor", [0.01, 100])
def test_a_task_of_ones_own_learns_whatever_the_size_of_its_loss(factor):
    Path("scaled.py").write_text(SCALED_TASK.format(factor=factor))
    own = {"task": "scaled.py:Scaled", "algorithm": "FedAvg", "partition": "iid", "primal_lr": "auto", "l2": 0}
    parts = build(**own, rounds=60)
    play(parts)
    assert parts.evaluator.evaluate_all().metrics["accuracy"] > 0.93
