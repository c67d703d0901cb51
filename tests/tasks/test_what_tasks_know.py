"""A task goes by what it is given. Whoever holds the rows or builds the run knows of privacy and of masks."""

import ast

import numpy as np
import pytest

from fedminimax.config.settings import SETTINGS
from tests.support import CHECKOUT, build

OF_PROTECTION = {"dp", "epsilon", "delta", "statistics_epsilon", "privacy_seed", "clip", "secure_aggregation"}
# What the builder and the holders of rows have worked out from those settings.
DERIVED = {"is_noisy", "has_masks", "noisy_counts", "noisy_subgroup_sizes", "stand_ins", "privacy", "tallies"}


def questions_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and node.value in (OF_PROTECTION | DERIVED) - {"delta"}:
            yield node.value
        elif isinstance(node, ast.Attribute):
            is_a_setting = ast.unparse(node.value).endswith("config")
            if node.attr in DERIVED | {"dp"} or (is_a_setting and node.attr in OF_PROTECTION):
                yield node.attr


def questions_under(folder):
    files = list((CHECKOUT / "fedminimax" / folder).rglob("*.py"))
    assert files
    return [(path.name, name) for path in files for name in questions_in(path.read_text("utf-8"))]


def test_no_task_asks_whether_its_run_is_private_or_masked():
    assert SETTINGS.keys() >= OF_PROTECTION
    asking = "self._config.epsilon or getattr(config, 'dp') or holder.is_noisy"
    assert {*questions_in(asking)} == {"epsilon", "dp", "is_noisy"}
    assert questions_under("tasks") == []


def test_no_reader_asks_either():
    assert questions_under("data/sources") + questions_under("data/tabular") + questions_under("data/images") == []


def test_a_private_runs_task_is_given_no_row_to_try_or_to_weigh():
    x, y = np.random.default_rng(0).normal(size=(100, 2)), np.arange(100) % 4 == 0
    rows = {"train": {"x": x, "y": y, "weight": np.where(y, 3.0, 1.0)}, "test": {"x": x + 1, "y": y}}
    settings = {"dataset": rows, "task": "auc", "model": "linear", "clients": 1, "validation_share": 0}
    settings |= {"rounds": 1, "local_steps": 1, "batch_size": 100}
    plain, private = build(**settings).task, build(**settings, dp="example", epsilon=3, statistics_epsilon=0).task
    assert (plain.p, private.p) == pytest.approx((0.5, 0.25))
    assert [task.network_builder.trial_rows.is_made_up for task in (plain, private)] == [False, True]
