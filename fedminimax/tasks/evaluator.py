"""The one evaluator. It makes a run's metrics, calibration and report from the values of the task's statistics.

Those values come from whoever holds the held-out rows: this process, real sites, or a private release of noisy sums.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedminimax.data import Samples
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.statistics.statistic import HeldOut, LocalValues, Measured
from fedminimax.statistics.sums import TRAINING, NoisySums, Sums, held_out_from
from fedminimax.tasks import shortfalls
from fedminimax.tasks.access import Answers
from fedminimax.tasks.added_metrics import PREFIX
from fedminimax.tasks.periods import periods_of
from fedminimax.tasks.task import Evaluation, Task, checked_figures, metric_name


class Holder(Protocol):
    """Wherever the rows lie. Each method is about the model that the task now holds, and every rank calls it."""

    @property
    def is_noisy(self) -> bool: ...

    def prepare(self, communicator: Communicator) -> None: ...

    def training_sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]: ...

    def noisy_training_sums(self) -> Sums | None:
        """Return the sums of the task's `training_form`, or None if there are none to be had."""

    def evaluate_all(self) -> Evaluation:
        """Return the test rows' evaluation, with the validation rows' metrics after its own."""

    def held_out(self, in_slices: bool = False) -> HeldOut | None:
        """Return None if nothing is known of this model. The clients and the periods are needed only `in_slices`."""

    def inspect(self) -> dict[str, Any]:
        """Return the parts of the report that follow from no statistic, and so need the rows themselves."""


class Evaluator:
    def __init__(self, task: Task, holder: Holder | None = None) -> None:
        self._task, self.holder = task, holder or LocalRows(task)

    def correct(self, is_last: bool) -> None:
        """Have the task correct its model by what the rows will answer. Noisy answers cost ε, so they come last."""
        task = self._task
        if task.access.answers is Answers.EXACT:
            task.correct(self.holder.training_sums)
        elif task.access.answers is Answers.NOISY and is_last:
            sums = self.holder.noisy_training_sums()
            if sums:
                task.correct_by(training_form(task).values(sums, TRAINING))

    def evaluate_all(self) -> Evaluation:
        return self.holder.evaluate_all()

    @torch.no_grad()
    def saved_facts(self) -> dict[str, Any]:
        """Return what to save with the model as it now stands."""
        task = self._task
        is_calibrated = task.decisions_from(None) and task.dataset.validation is not None
        held_out = self.holder.held_out() if is_calibrated else None
        return task.facts_of(task.decisions_from(held_out and held_out.validation)) | self._doubt()

    @torch.no_grad()
    def report(self) -> dict[str, Any]:
        """Return a closer look at the final model."""
        task = self._task
        held_out = self.holder.held_out(in_slices=True) if task.all_statistics() else None
        report = task.report_of(held_out, task.decisions_from(held_out.validation)) if held_out else {}
        if report and self.holder.is_noisy:
            bounds = NoisySums(task.all_statistics()).bounds
            report["bounds"] = {name.removeprefix(PREFIX): ends for name, ends in bounds.items()}
        return report | self.holder.inspect() | (self._doubt() if report else {})

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        """Say how the model is no better than knowing nothing. The task's own verdict may go by exact counts."""
        if self.holder.is_noisy:
            return self._task.shortfall_of_correction() or shortfalls.against_chance_under_noise(report)
        return self._task.shortfall(first, final, report)

    def _doubt(self) -> dict[str, bool]:
        return {"may_flatter": True} if self._task.dataset.may_flatter else {}


def training_form(task: Task) -> NoisySums:
    return NoisySums(task.training_statistics(), parts=[TRAINING])


def metrics_of(task: Task, held_out: HeldOut) -> dict[str, float]:
    """Return the metrics that follow from the statistics alone, the test rows' first."""
    return {
        metric_name(name, part): value
        for part, measured in held_out.parts.items()
        for name, value in task.all_metrics_from(measured.values).items()
    }


class LocalRows:
    """The task's own rows, whose statistics are exact."""

    is_noisy = False

    def __init__(self, task: Task) -> None:
        self._task = task

    def prepare(self, communicator: Communicator) -> None:
        self._task.prepare(communicator)

    def training_sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self._task.training_sums(question)

    def noisy_training_sums(self) -> Sums | None:
        """Only a holder that keeps an account of its releases makes any."""
        return None

    @torch.no_grad()
    def bounded_training_sums(self) -> Sums:
        """Return the sums of the task's `training_form` before their noise."""
        task, train = self._task, self._task.dataset.train
        values = LocalValues(task.training_statistics(), lambda: task.scored(task.outputs(task.model, train), train))
        return {TRAINING: training_form(task).bounded(values)}

    @torch.no_grad()
    def evaluate_all(self) -> Evaluation:
        dataset = self._task.dataset
        test = self._evaluate(dataset.test)
        if dataset.validation is None:
            return test
        validation = self._evaluate(dataset.validation)
        metrics = {metric_name(name, "validation"): value for name, value in validation.metrics.items()}
        undefined = (metric_name(name, "validation") for name in validation.undefined)
        return replace(test, metrics=test.metrics | metrics, undefined=(*test.undefined, *undefined))

    def held_out(self, in_slices: bool = False) -> HeldOut:
        task, test, validation = self._task, self._task.dataset.test, self._task.dataset.validation
        values = task.values_on(test)
        return HeldOut(
            Measured(len(test), values),
            None if validation is None else Measured(len(validation), task.values_on(validation)),
            clients=_sliced(values, _rows_of_clients(test)) if in_slices else {},
            periods=_sliced(values, periods_of(test)) if in_slices else {},
        )

    def inspect(self) -> dict[str, Any]:
        return self._task.inspect()

    def _evaluate(self, samples: Samples) -> Evaluation:
        """Return the task's evaluation, followed by the metrics that the settings add. Those may be undefined."""
        task = self._task
        evaluation, values = task.evaluate(samples), task.values_on(samples)
        added = task.added_metrics.of_rows(values, lambda: values.rows) | task.chosen_metrics(values)
        taken = added.keys() & evaluation.metrics
        if taken:
            raise InputError(f"the task has a metric {min(taken)} already. Give yours another name.")
        metrics = checked_figures(evaluation.metrics | added)
        return replace(evaluation, metrics=metrics, undefined=(*evaluation.undefined, *added))


class NoisyRelease:
    """What a private simulation may share. It goes by the noisy sums and by what is public, and looks at no row."""

    is_noisy = True

    def __init__(self, task: Task, sums: Sums) -> None:
        sizes = {"test": len(task.dataset.test), "validation": len(task.dataset.validation or ())}
        self._task, self._held_out = task, held_out_from(NoisySums(task.all_statistics()), sums, sizes)

    def prepare(self, communicator: Communicator) -> None: ...

    def training_sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError

    def noisy_training_sums(self) -> None:
        return None

    def evaluate_all(self) -> Evaluation:
        metrics = metrics_of(self._task, self._held_out)
        return Evaluation(metrics, undefined=tuple(name for name, value in metrics.items() if math.isnan(value)))

    def held_out(self, in_slices: bool = False) -> HeldOut:
        return self._held_out

    def inspect(self) -> dict[str, Any]:
        return {}


def _rows_of_clients(samples: Samples) -> dict[str, Indices]:
    if samples.owners is None:
        return {}
    order = np.argsort(samples.owners, kind="stable")
    names, starts = np.unique(samples.owners[order], return_index=True)
    return dict(zip(map(str, names), np.split(order, starts[1:]), strict=True))


def _sliced(values: LocalValues, slices: Mapping[str, Indices]) -> dict[str, Measured]:
    return {name: Measured(len(rows), values.select(rows)) for name, rows in slices.items()}
