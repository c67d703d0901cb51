"""A report's default target and its labels, on synthetic run folders."""

import math
from pathlib import Path

import pytest

from fedminimax.experiments.reports import tables
from fedminimax.experiments.reports.gathering import gather
from fedminimax.experiments.reports.look import Look
from tests.experiments.test_report import write_run


def panel_of(curves, **settings):
    for place, curve in enumerate(curves):
        write_run(f"runs/{place}", curve, prox=float(place), **settings)
    (panel,) = gather([Path("runs")])
    panel.is_ordered = True
    return panel


@pytest.mark.parametrize(
    ("curves", "target", "rounds"),
    [
        ([[0.5, 0.9, 0.987], [0.5, 0.99, 0.995]], 0.98, [20, 10]),
        # Two digits of the median would lie below the start.
        ([[0.991, 0.993, 0.9972], [0.991, 0.998, 0.999]], 0.997, [20, 10]),
        # The median line stays at the commonest class's share.
        ([[0.9, 0.9, 0.9], [0.9, 0.9, 0.9], [0.9, 0.91, 0.95]], 0.95, [math.nan, math.nan, 20]),
        # Every line ends below its start.
        ([[0.8, 0.85, 0.7], [0.8, 0.8, 0.6]], 0.85, [10, math.nan]),
        ([[0.8, 0.7], [0.8, 0.6]], math.nan, [math.nan, math.nan]),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_default_target_takes_training_to_reach(curves, target, rounds, sign):
    settings = {} if sign > 0 else {"metric": "fid", "task": "gan"}
    panel = panel_of([[sign * value for value in curve] for curve in curves], **settings)
    assert [row.rounds_to_target for row in tables.standings(panel)] == pytest.approx(rounds, nan_ok=True)
    assert tables.target_of(panel) == pytest.approx(sign * target, nan_ok=True)
    assert any("no target" in warning for warning in tables.warnings(panel)) == math.isnan(target)


@pytest.mark.parametrize(
    ("word", "labels"),
    [
        ("A=K=10", ["K=10", "B, prox=0.1"]),
        ("A:=K=10", ["K=10", "B, prox=0.1"]),
        ("B, prox=0.1=μ=0.1", ["A", "μ=0.1"]),
    ],
)
def test_either_label_may_hold_an_equals_sign(word, labels):
    panel = panel_of([[0.5, 0.6]] * 2)
    for line, label in zip(panel.lines, ["A", "B, prox=0.1"], strict=True):
        line.label = label
    Look.read(labels=[word]).arrange([panel])
    assert [line.label for line in panel.lines] == labels
