"""Judging a user's task that has learnt a number. Only its own metrics know what its outputs mean.

The task is built again, on made-up rows, since the training data may be gone. Its statistics are means over the rows,
so weighted totals give them for any resample.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fedminimax.config.catalog import TASKS
from fedminimax.config.user_code import load_class
from fedminimax.data import Dataset, Samples
from fedminimax.data.dataset import TARGET, Moments
from fedminimax.errors import InputError, describe
from fedminimax.metrics.binary import Scores
from fedminimax.metrics.predictions import Key, Predictions, Range, Weights
from fedminimax.runs.storage.saved import SavedModel, rebuilt_task
from fedminimax.statistics.mean import Average, Mean
from fedminimax.tasks import Task
from fedminimax.utils.randomness import borrowed_generators

WAY_OUT = "Judge what `fedminimax predict` writes instead."


@dataclass(frozen=True)
class OwnMetrics(Predictions):
    """The predictions are the network's outputs, however many it has for the one label."""

    task: Task
    # The task's metrics, the main one first.
    names: Sequence[str] = ()

    @property
    def compared(self) -> tuple[str, ...]:
        return (self.names[0],)

    @property
    def higher_is_better(self) -> bool:
        statistic = self.task.held_out_statistics().get(self.names[0])
        if isinstance(statistic, Mean) and statistic.direction:
            return statistic.direction == "max"
        return self.task.should_rise(self.names[0])

    def range_of(self, figure: str) -> Range:
        return Range()

    def figures(self, weights: Weights) -> dict[Key, Scores]:
        found = self.metrics(weights)
        figures = {}
        for name in self.names:
            values = np.array([each.get(name, np.nan) for each in found], float)
            figures[self.labels[0], name] = np.where(np.isfinite(values), values, np.nan)
        return figures

    def calibration(self) -> dict[str, dict[str, Any]]:
        return {}

    def metrics(self, weights: Weights) -> list[dict[str, float]]:
        """Return the metrics for each set of weights."""
        weights = weights[:, self.labelled]
        totals = {name: weights @ numbers for name, numbers in self._numbers.items()}
        found = []
        for place, rows in enumerate(weights.sum(axis=1).tolist()):
            values = {name: Average(own[place], rows) for name, own in totals.items()}
            try:
                found.append(self.task.metrics_from(values))
            except (ArithmeticError, ValueError):  # A few rows may leave a ratio or a logarithm undefined.
                found.append({})
        return found

    @cached_property
    def _numbers(self) -> dict[str, Scores]:
        """For each statistic, the numbers of [labelled rows, columns]."""
        outputs = torch.from_numpy(self.predicted[self.labelled])
        scored = self.task.scored(outputs, _with_targets(outputs, torch.from_numpy(self.truth[self.labelled, 0])))
        means = self.task.held_out_statistics().items()
        return {name: mean.by_row(scored.outputs, scored.targets) for name, mean in means if isinstance(mean, Mean)}


def own_metrics(model: SavedModel, label: str, truth: Scores, outputs: Scores) -> OwnMetrics:
    """Return the outputs beside the truth, unless the task's metrics go by more than those two."""
    kind = load_class(TASKS, model.settings["task"], Task)
    if kind.held_out_statistics is Task.held_out_statistics:
        raise InputError(
            f"{kind.__name__} learnt no classes and has no held_out_statistics, so nothing says how to judge its "
            "outputs. Add them to its code, or make it a subclass of Regress and train again."
        )
    try:
        both = [OwnMetrics([label], outputs, truth[:, None], _built(model, rows)) for rows in (2, 3)]
        first, second = (each.metrics(np.ones((1, len(truth))))[0] for each in both)
    except Exception as error:
        raise InputError(f"{kind.__name__} cannot be used without its data ({describe(error)}). {WAY_OUT}") from error
    if not first:
        raise InputError(f"{kind.__name__}'s metrics are undefined on these rows. Give more rows.")
    if not np.array_equal(list(first.values()), list(second.values()), equal_nan=True):
        raise InputError(
            f"the metrics of {kind.__name__} depend on its training rows or on parameters outside its model, which "
            f"the model's file lacks. {WAY_OUT}"
        )
    return replace(both[0], names=list(first))


def _built(model: SavedModel, rows: int) -> Task:
    """Build the task on so many made-up rows. Its labels and its parameters differ with their number."""
    inputs = torch.zeros(rows, *model.input_shape, dtype=getattr(torch, model.input_dtype))
    samples = _with_targets(inputs, torch.arange(1.0, rows + 1).double() * rows)
    samples = replace(samples, parts=model.input_parts)
    dataset = Dataset(samples, samples, model.classes, samples, encoding=model.encoding)
    if scaling := model.target_scaling:
        dataset = replace(dataset, target_moments=list(map(Moments, scaling["mean"], scaling["deviation"])))
    with borrowed_generators(0, torch.device("cpu")):
        task = rebuilt_task(model.settings, dataset)
    for part in (*task.primal.values(), *task.dual.values()):
        for parameter in part.parameters() if isinstance(part, torch.nn.Module) else [part]:
            parameter.data.add_(rows)
    return task


def _with_targets(values: torch.Tensor, targets: torch.Tensor) -> Samples:
    labels = torch.zeros(len(targets), dtype=torch.int64)
    return Samples(values, labels, fields={TARGET: targets})
