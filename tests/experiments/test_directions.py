"""Sweeps and reports judge a metric in the direction that its task or the user gives."""

import csv
import json
from pathlib import Path

import pytest

from fedminimax import Config, InputError, train
from fedminimax.cli import main
from fedminimax.config.catalog import TASKS
from fedminimax.experiments.reports import tables
from fedminimax.experiments.reports.gathering import gather
from fedminimax.experiments.sweeps import grids
from fedminimax.experiments.sweeps.trials import Trial, write_manifest
from fedminimax.tasks import Saddle
from fedminimax.tasks.evaluator import Evaluator
from tests.experiments.test_report import write_run
from tests.support import build, metrics

# Both further metrics are the distance to the saddle point, which a rate of 0.05 closes faster than one of 0.001.
GAME = """
from fedminimax import Evaluation
from fedminimax.tasks import Saddle

class Game(Saddle):
    {declaration}

    def evaluate(self, samples):
        distance = super().evaluate(samples).metrics["distance"]
        return Evaluation({{"distance": distance, "phi": distance, "error_removed": 1 - distance}})
"""
SWEEP = "task = 'game.py:Game'\nrounds = 3\nmetric = 'phi'\ntune.primal_lr = [0.001, 0.05]\n"


def table(folder):
    return list(csv.DictReader(Path(folder, "tables.csv").read_text().splitlines()))


def train_both(declaration):
    Path("game.py").write_text(GAME.format(declaration=declaration))
    for name, rate in (("1-slow", 0.001), ("2-fast", 0.05)):
        train(Config(task="game.py:Game", rounds=3, primal_lr=rate, out=f"runs/{name}"))


def ranking(*arguments):
    return [row.label.split()[0] for row in tables.standings(gather([Path("runs")], *arguments)[0])]


@pytest.mark.slow
def test_a_sweep_asks_for_a_direction_before_it_trains_and_then_follows_it(capsys):
    Path("game.py").write_text(GAME.format(declaration=""))
    Path("s.toml").write_text(SWEEP)
    for _ in range(2):
        assert main(["sweep", "s.toml", "--jobs", "1"]) == 2
        assert 'direction = "min"' in capsys.readouterr().err
        assert [row["round"] for path in Path("runs/s").glob("*/metrics.csv") for row in metrics(path.parent)] == [0]

    Path("s.toml").write_text(SWEEP + 'direction = "min"')
    assert main(["sweep", "s.toml", "--jobs", "1"]) == 0
    assert table("runs/s/report")[0]["chosen"] == "primal_lr=0.05"

    # The file's direction is that of its own metric alone.
    other = ["report", "runs/s", "--metric", "error_removed", "--x", "rounds"]
    assert main(other) == 2
    assert "--direction max" in capsys.readouterr().err
    assert gather([Path("runs/s")], "error_removed", "max")[0].higher_is_better


@pytest.mark.parametrize("metric", ["phi", "error_removed", "distance", "train_loss"])
def test_a_report_ranks_as_the_task_declares_whatever_the_name_suggests(metric):
    train_both('directions = {"phi": "min", "error_removed": "max"}')
    Path("game.py").unlink()
    (panel,) = gather([Path("runs")], metric)
    assert panel.higher_is_better == (metric == "error_removed")
    assert metric == "train_loss" or ranking(metric) == ["2-fast", "1-slow"]


def test_a_metric_without_a_direction_is_drawn_and_ranked_only_once_it_has_one(capsys):
    train_both("")
    report = ["report", "runs", "--metric", "phi", "--x", "rounds"]
    assert main(report) == 0
    assert "not ranked" in capsys.readouterr().err
    assert [(row["best"], row["target"], row["reached"]) for row in table("report")] == [("", "", "0")] * 2
    assert main([*report, "--target", "0.5"]) == 2
    assert main([*report, "--direction", "min"]) == 0
    assert table("report")[0]["label"].startswith("2-fast")
    assert ranking("phi", "max") == ["1-slow", "2-fast"]
    with pytest.raises(InputError, match='declares distance as "min"'):
        ranking("distance", "max")


@pytest.mark.parametrize("rises", [True, False])
def test_a_first_metric_goes_by_higher_is_better(rises):
    write_run("runs/a", [0.5, 0.6], metric="error_margin", task="mine.py:Mine")
    status = Path("runs/a/status.json")
    status.write_text(json.dumps(json.loads(status.read_text()) | {"higher_is_better": rises}))
    assert gather([Path("runs")])[0].higher_is_better == rises


def test_a_stored_sweep_of_a_built_in_task_has_that_tasks_directions():
    trials = []
    for number, violation in enumerate([0.2, 0.1]):
        write_run(f"s/{number}", [0.3, violation], [0.3, violation], "violation", task="constrained")
        trials.append(Trial(str(number), 0, "", "constrained", "", "FedAvg", {}, {"slack": number}, 0, 10, "", None))
    write_manifest(Path("s"), trials)
    manifest = Path("s/sweep.json")
    manifest.write_text(manifest.read_text().replace(',\n   "direction": ""', ""))
    assert "direction" not in manifest.read_text()
    assert tables.standings(gather([Path("s")])[0])[0].final == 0.1


def test_a_declared_first_metric_chooses_the_model_too():
    class Falling(TASKS.load("classify")):
        directions = {"accuracy": "min"}  # noqa: RUF012

    task = build(task=Falling, validation_share=0.1).task
    evaluation = Evaluator(task).evaluate_all()
    assert task.merit(evaluation) == -evaluation.metrics["val_accuracy"]


def test_a_direction_is_min_or_max():
    class Unclear(Saddle):
        directions = {"distance": "lower"}  # noqa: RUF012

    with pytest.raises(InputError, match='Write "min" or "max"'):
        build(task=Unclear)
    with pytest.raises(InputError, match="direction: "):
        grids.read({"direction": "lower"}, {})


def test_a_group_with_another_metric_does_not_inherit_the_direction():
    read, _ = grids.read({"metric": "phi", "direction": "min", "group": [{"prox": 1}, {"metric": "psi"}]}, {})
    assert [grid.direction for grid in read] == ["min", ""]


@pytest.mark.parametrize(
    "settings",
    [
        {"task": "auc", "max_fpr": 0.1, "choose_by": "average_precision"},
        {"task": "auc", "dataset": "rows.csv", "label": "a,b", "clients": 2},
        {"task": "regress", "dataset": "rows.csv", "label": "x", "clients": 2},
        {"task": "constrained", "constraint": "false_positive_rate", "positive": ["8"]},
        {"task": "fair"},
        {"task": "robust", "radius": 0, "model": "linear"},
    ],
)
def test_a_built_in_task_declares_every_metric_that_it_gives(settings):
    Path("rows.csv").write_text("x,z,a,b\n" + "".join(f"{i / 7},{i % 9},{i % 2},{i // 2 % 2}\n" for i in range(80)))
    task = build(**settings).task
    task.model.eval()
    assert {
        name for name in Evaluator(task).evaluate_all().metrics if not name.startswith("val_")
    } <= task.directions.keys()
