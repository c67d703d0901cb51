"""The one evaluator. It makes a run's metrics, calibration and report from the values of the task's statistics.

Those values come from whoever holds the held-out rows: this process, real sites, or a private release of noisy sums.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from fedminimax.data import Samples
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError
from fedminimax.metrics.binary import Decision, decisions_in
from fedminimax.statistics.absence import Absent
from fedminimax.statistics.statistic import HeldOut, LocalValues, Measured, Statistics, Values
from fedminimax.statistics.sums import NoisySums, Sums, held_out_from
from fedminimax.tasks import shortfalls
from fedminimax.tasks.added_metrics import PREFIX
from fedminimax.tasks.correction import Ask
from fedminimax.tasks.linear_check import behind_linear
from fedminimax.tasks.periods import periods_of
from fedminimax.tasks.task import Evaluation, Inspection, Task, checked_figures, metric_name

Figures = Mapping[str, float]


class Holder(Protocol):
    """Wherever the rows lie. Each method is about the model that the task now holds, and every rank calls it."""

    # Whether it is usual for an evaluation to go on without some of the sites.
    has_quorum: bool = False

    def prepare(self, communicator: Communicator) -> None:
        """Set up what evaluation needs."""
        return

    def training_rows(self, is_last: bool) -> Ask | None:
        """Return the way to ask the training rows about this model, or None if they will not answer."""
        return None

    def evaluate_all(self) -> Evaluation:
        """Return the test rows' evaluation, with the validation rows' metrics after its own."""

    def held_out(self, in_slices: bool = False) -> HeldOut | None:
        """Return None if nothing is known of this model. The clients and the periods are needed only `in_slices`."""

    def absent_sites(self) -> Absent:
        """Return the sites that the latest answer to each kind of question lacks."""
        return {}

    def inspect(self) -> Inspection:
        """Return what follows from no statistic, and so needs the rows themselves."""
        return Inspection()

    def shortfall(self, first: Figures, final: Figures, report: Mapping[str, Any]) -> str:
        """Say how the model is no better than knowing nothing, as far as these rows' figures can show."""

    def behind_linear(self) -> str:
        """Say how the model is clearly behind a linear one. Only those who have the rows can fit that."""
        return ""


class Evaluator:
    def __init__(self, task: Task, holder: Holder | None = None) -> None:
        self._task, self.holder = task, holder or LocalRows(task)

    def evaluate_all(self) -> Evaluation:
        return self.holder.evaluate_all()

    @torch.no_grad()
    def saved_facts(self) -> dict[str, Any]:
        """Return what to save with the model as it now stands."""
        task = self._task
        is_calibrated = task.decisions_from(None) and (task.validating_splits or task.noise_on_shares)
        held_out = self.holder.held_out() if is_calibrated else None
        facts = task.facts_of(task.decisions_from(held_out and task.calibrating(held_out))) | self._doubt()
        return facts | ({"estimated": True} if held_out and task.is_estimated(held_out) else {})

    def report(self) -> Mapping[str, Any]:
        return self.inspect().report

    @torch.no_grad()
    def inspect(self) -> Inspection:
        """Return a closer look at the final model, with the whole of its report."""
        task = self._task
        held_out = self.holder.held_out(in_slices=True) if all_statistics(task) else None
        report = report_of(task, held_out, task.decisions_from(task.calibrating(held_out))) if held_out else {}
        found = self.holder.inspect()
        return found._replace(report={**report, **found.report, **(self._doubt() if report else {})})

    def _doubt(self) -> dict[str, bool]:
        return {"may_flatter": True} if self._task.dataset.may_flatter else {}


def all_statistics(task: Task) -> Statistics:
    """Return the task's statistics of the held-out rows, with those that --metrics adds."""
    return {**task.held_out_statistics(), **task.added_metrics.statistics}


def all_metrics_from(task: Task, values: Values) -> dict[str, float]:
    return task.metrics_from(values) | task.added_metrics.from_values(values)


def report_of(task: Task, held_out: HeldOut, decisions: Sequence[Decision | None]) -> dict[str, Any]:
    """Return what report.json says of the model. A task that scores no label gets a table of its metrics."""
    report = task.report_of(held_out, decisions)
    if not task.decisions_from(None):
        report |= _metrics_by_part(task, held_out)
    if report and held_out.bounds:
        report["bounds"] = {name.removeprefix(PREFIX): ends for name, ends in held_out.bounds.items()}
    return report


def figures_of_start(task: Task, held_out: HeldOut | None) -> dict[str, Any]:
    """Return the test figures of the model of --init, which the task holds, at the threshold that it was saved with."""
    facts = task.network_builder.tuning.start_as_trained
    if not (facts and held_out and all_statistics(task)):
        return {}
    decisions = decisions_in(facts)[: len(task.decisions_from(None))]
    report = report_of(task, HeldOut(held_out.test), decisions)
    return dict(report.get("test") or report.get("figures", {}).get("test", {}))


def _metrics_by_part(task: Task, held_out: HeldOut) -> dict[str, Any]:
    def figures(measured: Measured) -> dict[str, float | None]:
        metrics = all_metrics_from(task, measured.values).items()
        return {"rows": measured.rows} | {name: value if math.isfinite(value) else None for name, value in metrics}

    test = figures(held_out.test)
    if len(test) == 1:
        return {}
    clients = {name: figures(measured) for name, measured in held_out.clients.items()}
    periods = {name: figures(measured) for name, measured in held_out.periods.items()}
    return {"figures": {"test": test, "clients": clients, "periods": periods}}


def metrics_of(task: Task, held_out: HeldOut, whole: HeldOut | None = None) -> dict[str, float]:
    """Return the metrics that follow from the statistics alone, the test rows' first.

    Where these rows are one site's part of a `whole`, the threshold is that of the whole.
    """
    validation = task.calibrating(whole or held_out)
    metrics: dict[str, float] = {}
    for part, measured in held_out.parts.items():
        own = all_metrics_from(task, measured.values) | task.metrics_at_threshold(measured.values, validation)
        metrics |= {metric_name(name, part): value for name, value in own.items()}
    return metrics


class LocalRows(Holder):
    """The task's own rows, whose statistics are exact."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def prepare(self, communicator: Communicator) -> None:
        self._task.prepare(communicator)

    def training_rows(self, is_last: bool) -> Ask | None:
        correction = self._task.correction
        return correction.values_here if correction.access.counts_every_model else None

    @torch.no_grad()
    def evaluate_all(self) -> Evaluation:
        test = self._evaluate(self._task.dataset.test)
        if self._task.validation_rows is None:
            return test
        validation = self._evaluate(self._task.validation_rows)
        metrics = {metric_name(name, "validation"): value for name, value in validation.metrics.items()}
        undefined = (metric_name(name, "validation") for name in validation.undefined)
        return replace(test, metrics=test.metrics | metrics, undefined=(*test.undefined, *undefined))

    def held_out(self, in_slices: bool = False) -> HeldOut:
        task, test, validation = self._task, self._task.dataset.test, self._task.validation_rows
        statistics = all_statistics(task)
        values = task.values_on(test, statistics)
        return HeldOut(
            Measured(len(test), values),
            None if validation is None else Measured(len(validation), task.values_on(validation, statistics)),
            clients=_sliced(values, _rows_of_clients(test)) if in_slices else {},
            periods=_sliced(values, periods_of(test)) if in_slices else {},
        )

    def inspect(self) -> Inspection:
        return self._task.inspect()

    def shortfall(self, first: Figures, final: Figures, report: Mapping[str, Any]) -> str:
        return self._task.shortfall(first, final, report)

    @torch.no_grad()
    def behind_linear(self) -> str:
        return behind_linear(self._task)

    def _evaluate(self, samples: Samples) -> Evaluation:
        """Return the task's evaluation, followed by the metrics that the settings add. Those may be undefined."""
        task = self._task
        evaluation, values = task.evaluate(samples), task.values_on(samples, all_statistics(task))
        added = task.added_metrics.of_rows(values)
        taken = added.keys() & evaluation.metrics
        if taken:
            raise InputError(f"the task has a metric {min(taken)} already. Give yours another name.")
        metrics = checked_figures(evaluation.metrics | added)
        return replace(evaluation, metrics=metrics, undefined=(*evaluation.undefined, *added))


class NoisyRelease(Holder):
    """What a private simulation may share. It goes by the noisy sums and by what is public, and looks at no row."""

    def __init__(self, task: Task, sums: Sums) -> None:
        sizes = {"test": len(task.dataset.test), "validation": len(task.dataset.validation or ())}
        self._task, self._held_out = task, held_out_from(NoisySums(all_statistics(task)), sums, sizes)

    def evaluate_all(self) -> Evaluation:
        metrics = metrics_of(self._task, self._held_out)
        return Evaluation(metrics, undefined=tuple(name for name, value in metrics.items() if math.isnan(value)))

    def held_out(self, in_slices: bool = False) -> HeldOut:
        return self._held_out

    def shortfall(self, first: Figures, final: Figures, report: Mapping[str, Any]) -> str:
        return shortfall_under_noise(self._task, report)


def shortfall_under_noise(task: Task, report: Mapping[str, Any]) -> str:
    """The task's own verdict may go by exact counts, so this one takes its place."""
    return task.correction.shortfall(report) or shortfalls.against_chance_under_noise(report)


def _rows_of_clients(samples: Samples) -> dict[str, Indices]:
    if samples.owners is None:
        return {}
    order = np.argsort(samples.owners, kind="stable")
    names, starts = np.unique(samples.owners[order], return_index=True)
    return dict(zip(map(str, names), np.split(order, starts[1:]), strict=True))


def _sliced(values: LocalValues, slices: Mapping[str, Indices]) -> dict[str, Measured]:
    return {name: Measured(len(rows), values.select(rows)) for name, rows in slices.items()}
