"""What a private run tells of its held-out rows: noisy counts, and the figures and calibration that follow from them.

Of two classes, the counts are those of each side's scores in a few buckets. Of more, they are the rows that the model
gets right and wrong. No other task tells anything.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fedminimax.data import Samples
from fedminimax.metrics.accumulators import BinaryScores, Figures
from fedminimax.metrics.binary import Z_95, auc_of_counts
from fedminimax.privacy.mechanism import Floats
from fedminimax.tasks.classify import Classify
from fedminimax.tasks.task import Task
from fedminimax.tasks.two_classes import TwoClasses

# Even in asinh(2·logit), with an edge at 0.
BUCKETS = 48
EDGES = np.sinh(np.linspace(-4, 4, BUCKETS + 1)[1:-1]) / 2
MIDDLES = np.sinh(np.linspace(-4, 4, 2 * BUCKETS + 1)[1::2]) / 2
# In deviations of the noise: a bucket that surely holds rows, and the rows that any figure takes of each side.
SURE, FEWEST = 5, 20
# So many buckets beyond the sure ones are kept, for the thin tails.
MARGIN = 2
RESAMPLES, WIDEST_MARGIN = 100, 0.08
# An interval that reaches higher shows the noise, and not that the model has failed.
HIGHEST_POOR_AUC = 0.6


class HeldOutCounts(NamedTuple):
    """[labels, negative and positive, buckets], or [wrong and right]. A row has a part of length at most 1 in them."""

    test: Floats
    validation: Floats
    # Of the noise on each.
    deviation: float = 0

    @classmethod
    def added(cls, parts: Sequence["HeldOutCounts"]) -> "HeldOutCounts":
        tests, validations, deviations = zip(*parts, strict=True)
        return cls(np.sum(tests, axis=0), np.sum(validations, axis=0), math.hypot(*deviations))


class Release(NamedTuple):
    # Those of `metric_names`, NaN where the noise leaves them undefined.
    metrics: dict[str, float]
    report: dict[str, Any]
    # For the model file.
    facts: dict[str, Any]
    # As in `Task.shortfall`.
    shortfall: str = ""


def shape_of_counts(task: Task) -> tuple[int, ...]:
    if isinstance(task, TwoClasses) and task.label_count:
        return (task.label_count, 2, BUCKETS)
    return (2,) if isinstance(task, Classify) else (0,)


def metric_names(task: Task) -> list[str]:
    names = []
    if isinstance(task, Classify) and not task.multilabel:
        names.append("accuracy")
    if isinstance(task, TwoClasses) and task.label_count:
        names.append("auc")
    return names + [f"val_{name}" for name in names if task.dataset.validation]


@torch.no_grad()
def exact_counts(task: Task) -> HeldOutCounts:
    """Every rank calls this."""
    return HeldOutCounts(_counted(task, task.dataset.test), _counted(task, task.dataset.validation))


def release_of(task: Task, counts: HeldOutCounts, test_rows: int) -> Release:
    """It goes by the noisy counts and by what is public, and looks at no row."""
    metrics = dict.fromkeys(metric_names(task), math.nan)
    if counts.test.ndim == 1:
        parts = np.clip(counts[:2], 0, None)
        shares = (float(each[1] / each.sum()) if each.sum() > FEWEST * counts.deviation else math.nan for each in parts)
        return Release(dict(zip(metrics, shares, strict=False)), {}, {})
    assert isinstance(task, TwoClasses)
    scale = math.sqrt(len(counts.test))
    deviation = scale * counts.deviation
    tests, validations = (
        [_if_telling(_denoised(scale * each, deviation), deviation) for each in part] for part in counts[:2]
    )
    for prefix, labels in (("", tests), ("val_", validations)):
        found = {"auc": _mean(map(_auc, labels)), "accuracy": _accuracy(labels[0])}
        metrics |= {prefix + name: value for name, value in found.items() if prefix + name in metrics}
    decisions = [
        BinaryScores.of_counts(MIDDLES, each).fitted() if task.dataset.validation else None for each in validations
    ]
    report = task.report_of([BinaryScores.of_counts(MIDDLES, each) for each in tests], decisions, test_rows)
    reports, facts = list(report["labels"].values()) if task.multilabel else [report], task.facts_of(decisions)
    for each, own in zip(reports, tests, strict=True):
        _allow_for_noise(each["test"], own, deviation)
    report["test"]["rows"] = test_rows
    shortfall, intervals = "", [each["test"]["auc_interval"] for each in reports]
    if all(interval and interval[0] <= 0.5 and interval[1] < HIGHEST_POOR_AUC for interval in intervals):
        shortfall = f"its test AUC of {metrics['auc']:.3f} is not clearly better than chance"
    return Release(metrics, report, facts, shortfall)


def _counted(task: Task, samples: Samples | None) -> Floats:
    shape = shape_of_counts(task)
    if not samples or shape == (0,):
        return np.zeros(shape)
    assert isinstance(task, TwoClasses)
    if isinstance(task, Classify) and shape == (2,):
        right = task.is_right(task.outputs(task.model, samples), samples.labels)
        return np.bincount(right.cpu().numpy(), minlength=2).astype(float)
    places = (each.positive * BUCKETS + EDGES.searchsorted(each.logits) for each in task.scores(samples))
    return np.stack([np.bincount(each, minlength=2 * BUCKETS) for each in places]).reshape(shape) / math.sqrt(shape[0])


def _denoised(counts: Floats, deviation: float) -> Floats:
    """Whole counts whose running sums are nearest to the noisy ones. Clipping each at 0 would make rows up."""
    from scipy.optimize import isotonic_regression  # Only a private run should wait for it.

    if len(sure := np.flatnonzero(counts.sum(0) > SURE * deviation)):
        buckets = np.arange(BUCKETS)
        counts = counts * ((buckets >= sure[0] - MARGIN) & (buckets <= sure[-1] + MARGIN))
    so_far = np.stack([isotonic_regression(side.cumsum()).x for side in counts]).clip(min=0).round()
    return np.diff(so_far, prepend=0)


def _auc(counts: Floats) -> float:
    return float(auc_of_counts(*counts))


def _accuracy(counts: Floats) -> float:
    right = counts[0, : BUCKETS // 2].sum() + counts[1, BUCKETS // 2 :].sum()
    return float(right / counts.sum()) if counts.any() else math.nan


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean([value for value in values if not math.isnan(value)] or [math.nan])


def _if_telling(counts: Floats, deviation: float) -> Floats:
    """No rows at all, where the noise or the buckets' width would make the figures misleading."""
    return counts * (counts.sum(1).min() >= FEWEST * deviation and _margin(counts, deviation) <= WIDEST_MARGIN)


def _margin(counts: Floats, deviation: float) -> float:
    """How far the noise, and the pairs that share a bucket, may have moved the AUC of these counts."""
    noises = np.random.default_rng(0).normal(0, deviation, (RESAMPLES, *counts.shape))
    errors = np.array([_auc(_denoised(counts + noise, deviation)) for noise in noises]) - _auc(counts)
    ties = float(counts.prod(0).sum() / counts.sum(1).prod())
    return Z_95 * math.sqrt(np.square(np.nan_to_num(errors, nan=0.5)).mean()) + ties**2 / 2


def _allow_for_noise(test: Figures, counts: Floats, deviation: float) -> None:
    if test["auc"] is None:
        test["positives"] = None
        return
    if "groups" in test:  # The counts do not show the groups, so there is no interval to widen.
        return
    by_noise = _margin(counts, deviation)
    below, above = (math.hypot(by_noise, end - test["auc"]) for end in test["auc_interval"] or [test["auc"]] * 2)
    test["auc_interval"] = (max(0.0, test["auc"] - below), min(1.0, test["auc"] + above))
