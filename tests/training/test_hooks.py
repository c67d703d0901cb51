"""Callbacks, quiet runs, added metrics, logged scalars, and parts of a user's own."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

import fedminimax
from fedminimax import Config, InputError, Reply, load, train
from fedminimax.algorithms import CODASCA, FedAvg, FedGAN
from fedminimax.cli import main
from fedminimax.tasks import Auc, Classify, Gan
from tests.datasets import rows
from tests.support import assert_same_run, build, gap, metrics, play, status, weights

SHORT = {"rounds": 4, "local_steps": 2, "eval_every": 2}


def test_a_callback_sees_every_evaluation_and_changes_nothing():
    events = []
    result = train(Config(**SHORT, out="watched"), callbacks=[events.append, lambda event: 17])
    train(Config(**SHORT, out="plain"))
    assert_same_run("watched", "plain")
    assert [(event.round, event.metrics) for event in events] == list(zip((0, 2, 4), result.metrics, strict=True))


def test_a_callback_ends_a_run_which_can_go_on():
    train(Config(**SHORT, out="run"), callbacks=[lambda event: np.float64(event.round) >= 2])
    assert [status("run")[key] for key in ("state", "round", "reason")] == ["finished", 2, "as a callback asked"]
    train(Config(**SHORT, out="run"))
    train(Config(**SHORT, out="plain"))
    assert_same_run("run", "plain")


def test_a_callbacks_exception_saves_the_run_and_is_raised():
    with pytest.raises(ZeroDivisionError):
        train(Config(**SHORT, out="run"), callbacks=[lambda event: 1 / (event.round - 2)])
    assert [status("run")[key] for key in ("state", "checkpoint_round")] == ["interrupted", 2]


def test_a_private_run_that_a_callback_ends_shares_no_model():
    train(Config(**SHORT, dp="example", epsilon=3, out="run"), callbacks=[lambda event: event.round == 2])
    assert status("run")["state"] == "interrupted"
    assert not Path("run/model.safetensors").exists()


@pytest.mark.parametrize("more", [{}, {"folds": 2}, {"baselines": True, "clients": 2}, {"dp": "client", "epsilon": 3}])
def test_a_quiet_run_prints_only_warnings(more, capsys):
    train(Config(**SHORT, **more, quiet=True, margin=2))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "--margin is ignored" in printed.err


def average_precision(outputs, targets):
    return average_precision_score(targets, outputs[:, 1] - outputs[:, 0])


def test_added_metrics_join_the_tasks_on_test_and_validation_rows():
    added = {"ap": average_precision, "several": lambda outputs, targets: {"rows": len(targets), "odd": math.nan}}
    result = train(Config(**SHORT, metrics=added, validation_share=0.2, out="run"))
    x, last = build().task.dataset.test, metrics("run")[-1]
    scores = load("run/model.safetensors").network(x.inputs(slice(None))).detach()
    assert last["ap"] == pytest.approx(average_precision(scores, x.labels == 8))
    assert (last["rows"], math.isnan(last["val_odd"])) == (359, True)
    assert list(result.metrics[-1])[6] == "auc"
    assert main(["--metrics", f"{__file__}:average_precision", "--rounds", "1", "--out", "named"]) == 0
    assert "average_precision" in metrics("named")[0]


@dataclass(frozen=True)
class Talkative(FedAvg):
    def round(self, state, server):
        server.log(twice=2 * server.round)
        return super().round(state, server)

    def train(self, clients, start):
        draws = torch.tensor([rng.random() + rng.random() for rng in clients.random("mine")])
        clients.log(client=torch.tensor(clients.ids), draw=draws)
        return Reply(update=super().train(clients, start).vectors["update"] * draws[:, None].float())


class Logging(Classify):
    def losses(self, point, batch):
        losses = super().losses(point, batch)
        return losses._replace(logged={"doubled": 2 * losses.primal})


def test_logged_scalars_are_columns_that_resume_and_that_a_report_draws():
    settings = {**SHORT, "algorithm": Talkative, "task": Logging, "clients": 5, "clients_per_round": 5}
    result = train(Config(**settings, weighting="equal", out="run"))
    first, second, third = metrics("run")
    assert math.isnan(first["twice"])
    assert math.isnan(result.metrics[0]["twice"])
    assert (second["twice"], third["twice"], third["client"]) == pytest.approx((1, 5, 2))
    assert third["doubled"] == pytest.approx(2 * third["train_loss"])
    assert second["draw"] != third["draw"]
    for rounds in (2, 4):
        train(Config(**settings | {"rounds": rounds}, weighting="equal", out="resumed"))
    assert_same_run("resumed", "run")
    train(Config(**settings, weighting="equal", fuse=False, out="apart"))
    assert gap(weights("apart"), weights("run")) < 1e-5
    assert fedminimax.report("run", metric="twice", x="rounds", quiet=True)[0]["final"] == 5


def test_the_result_has_the_dual_player():
    parts = build(**SHORT, primal_lr=0.1)
    assert train(Config(**SHORT, primal_lr=0.1)).dual == {"alpha": play(parts).z[-1:]}


@pytest.mark.parametrize(("task", "algorithm"), [(Auc, CODASCA), (Gan, FedGAN), (Classify, FedAvg)])
def test_a_subclass_keeps_its_parents_defaults(task, algorithm):
    own = build(task=type("Mine", (task,), {}), algorithm=type("Mine", (algorithm,), {}), rounds=2)
    built_in = build(task=task.__name__, algorithm=algorithm.__name__, rounds=2)
    ours, theirs = own.stored_settings(), built_in.stored_settings()
    assert {name for name in ours if ours[name] != theirs.get(name)} == {
        "task",
        "algorithm",
        "base_task",
        "base_algorithm",
        "conventions",
    }
    assert gap(play(own).z, play(built_in).z) < 1e-5


def test_codasca_with_one_change():
    @dataclass(frozen=True)
    class Clipped(CODASCA):
        bound: float = 0.01

        def anchored_field(self, clients, anchor, z, batch):
            field = super().anchored_field(clients, anchor, z, batch)
            clients.game.x(field).clamp_(-self.bound, self.bound)
            return field

    assert (
        gap(play(build(algorithm=Clipped, **SHORT)).z, play(build(algorithm="CODASCA", clip_value=0.01, **SHORT)).z)
        < 1e-6
    )


def median(replies, f):
    return replies.double().quantile(0.5, dim=0).to(replies.dtype)


def flipped(honest, own, factor, rng):
    return -factor * own


def halves(labels, clients, rng):
    return np.arange(len(labels)) * clients // len(labels)


def test_a_users_aggregator_attack_and_partition_equal_their_built_in_twins():
    x, y = rows(100)
    data, common = {"x": x, "y": y, "x_test": x, "y_test": y}, {**SHORT, "byzantine": 1, "attack_factor": 3}
    built_in = {"aggregator": "median", "attack": "sign_flip", "dataset": data | {"client": halves(y, 5, None)}}
    train(Config(**common, **built_in, out="built in"))
    named = {"aggregator": f"{__file__}:median", "attack": flipped, "partition": f"{__file__}:halves", "clients": 5}
    train(Config(**common, **named, dataset=data, out="own"))
    assert gap(weights("own"), weights("built in")) < 1e-5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aggregator": lambda replies, f: replies, "partition": "iid"}, "must return one row"),
        ({"attack": lambda honest: honest, "byzantine": 40}, "your attack .* fails with TypeError"),
        ({"partition": lambda labels, clients, rng: 0 * labels}, "leaves client 1 without rows"),
        ({"partition": lambda labels, clients, rng: [[0], [1, 2]]}, "each row's client"),
        ({"metrics": [lambda outputs, targets: 1]}, "needs a name"),
        ({"metrics": {"auc": average_precision}}, "has a metric auc already"),
        ({"metrics": {"raw": lambda outputs, targets: outputs}}, "your metric"),
    ],
)
def test_a_part_that_misbehaves_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        train(Config(rounds=1, **settings))
