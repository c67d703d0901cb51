"""What the guide to sweeps and the tutorial promise, where no other test holds it."""

from pathlib import Path

import numpy as np
import pytest

from fedminimax import InputError
from fedminimax.experiments.reports import tables
from fedminimax.experiments.reports.gathering import gather
from fedminimax.experiments.sweeps import grids, running
from fedminimax.experiments.sweeps.plan import Plan
from fedminimax.experiments.sweeps.trials import write_manifest
from tests.experiments.test_report import write_run
from tests.support import build


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("radius", [0.1, 0.2]),
        ("threat", ["shared", "pgd"]),
        ("slack", [0.1, 0.2]),
        ("validation_share", [0.1, 0.2]),
        ("group_column", ["a", "b"]),
        ("train_rows", [10, 20]),
    ],
)
def test_what_changes_the_measure_cannot_be_tuned(name, choices):
    with pytest.raises(InputError, match=r"changes what is measured\. Move it to \[compare\]"):
        grids.read({"tune": {name: choices}}, {})
    assert grids.read({"compare": {name: choices}}, {})[0][0].compare == {name: choices}


def test_a_crashed_run_is_tried_again_and_a_diverged_one_is_not():
    plan = Plan(grids.read({"seeds": [0, 1]}, {})[0], Path("sweep").absolute())
    for trial, state in zip(plan.trials, ("failed", "diverged"), strict=True):
        write_run(plan.folder / trial.folder, [0.5], state=state)
    assert [trial.seed for trial in running.left_to_do(plan, plan.trials)] == [0]


def test_the_report_leaves_out_runs_that_the_file_does_not_ask_for():
    plan = Plan(grids.read({"seeds": [0, 1], "rounds": 10}, {})[0], Path("sweep").absolute())
    for trial, final in zip(plan.trials, (0.6, 0.9), strict=True):
        write_run(plan.folder / trial.folder, [0.5, final])
    write_manifest(plan.folder, plan.trials[:1])
    (row,) = tables.standings(gather([plan.folder])[0])
    assert (row.seeds, row.final) == (1, 0.6)


def test_folds_make_one_line_in_which_a_collapsed_run_counts_and_best_is_the_peak():
    write_run("runs/a", [0.5, 0.95, 0.9], folds=2, fold=1)
    write_run("runs/b", [0.5, 0.75, 0.5], folds=2, fold=2, warnings=["training has collapsed by round 20"])
    (row,) = tables.standings(gather([Path("runs")])[0])
    assert (row.final, row.best) == pytest.approx((0.7, 0.85))
    assert (row.note, row.best_by_validation) == ("1 of 2 collapsed", False)


def test_the_tutorials_first_run_deals_sorted_digits_to_fifty_clients_and_looks_for_eights():
    parts = build(algorithm="CODASCA")
    labels, config = parts.task.dataset.train.labels.numpy(), parts.config
    assert len(parts.partition) == 50
    assert max(len(np.unique(labels[parts.partition[client]])) for client in range(50)) <= 2
    assert (config.task, list(config.positive), config.primal_lr, config.dual_lr) == ("auc", ["8"], "auto", "auto")
