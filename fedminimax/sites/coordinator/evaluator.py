"""Evaluation by the sites, each on its own held-out rows."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedminimax.distributed.communicator import Communicator
from fedminimax.metrics.binary import Decision, has_both
from fedminimax.metrics.roc import roc_curve
from fedminimax.sites import buckets
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.common import two_classes
from fedminimax.sites.coordinator.client_proxy import ClientProxy, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.wire import MalformedError, Message, under
from fedminimax.tasks.gan import Gan
from fedminimax.tasks.task import COMMON_COLUMNS, Evaluation
from fedminimax.tasks.two_classes import figures_of
from fedminimax.training.build import Components

METRIC_NAME = re.compile(r"[A-Za-z][\w.@/-]{0,99}")
MOST_METRICS = 1000
LARGEST_METRIC = 1e100


class SiteEvaluation(NamedTuple):
    """One site's. A metric that its rows cannot give is NaN."""

    metrics: dict[str, float]
    test_rows: int
    validation_rows: int
    figures: pb.Figures

    def rows_behind(self, metric: str) -> int:
        return self.validation_rows if metric.startswith("val_") else self.test_rows


class FederatedEvaluator:
    """An AUC is pooled from the sites' buckets. Any other metric is their mean, weighed by rows."""

    def __init__(self, dispatcher: Dispatcher, components: Components) -> None:
        self._dispatcher, self._task, self._server = dispatcher, components.task, components.server
        self._sites = [components.partition.name(client) for client in range(len(components.partition))]
        self._binary = two_classes(components.task)
        # The metrics, which the first evaluation settles.
        self.columns: list[str] = []
        self.verdicts: dict[str, SiteEvaluation] = {}
        self._judged: dict[str, Tensor] = {}

    def prepare(self, communicator: Communicator) -> None: ...

    def evaluate_all(self) -> Evaluation:
        if not (verdicts := self._hear(again=False)):
            return Evaluation({"every site's figures": math.nan})  # The trainer takes this for divergence.
        self.columns = self.columns or _usual_metrics(list(verdicts.values()))
        metrics = {name: _mean(name, list(verdicts.values())) for name in self.columns}
        curves = {}
        for name, part in (("auc", "test"), ("val_auc", "validation")):
            if self._binary and name in metrics:
                logits, positive = buckets.as_rows(getattr(each.figures, part) for each in verdicts.values())
                if has_both(positive):
                    curves[name] = roc_curve(torch.from_numpy(logits), torch.from_numpy(positive))
                    metrics[name] = curves[name].auc
        undefined = tuple(name for name, value in metrics.items() if math.isnan(value))
        evaluation = Evaluation(metrics, curves.get("auc"), _collapse(self.columns[0], verdicts), undefined=undefined)
        if isinstance(self._task, Gan):
            method = "the mean of the sites' scores, each by its own feature network and against its own images"
            return replace(evaluation, samples=self._task.sample_grid(), method=method)
        return evaluation

    def saved_facts(self) -> dict[str, Any]:
        return self._binary.facts_of([self._fitted()]) if self._binary else {}

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return self._task.shortfall(first, final, report)

    def report(self) -> dict[str, Any]:
        if not (self._binary and (verdicts := self._hear(again=True))):
            return {}
        fitted = self._fitted()
        decision = fitted or self._binary.uncalibrated
        clients = {name: _site_figures(verdict.figures, decision) for name, verdict in verdicts.items()}
        ranked = [name for name in clients if clients[name]["auc"] is not None]
        return {
            "test": figures_of(*buckets.as_rows(each.figures.test for each in verdicts.values()), decision),
            "threshold": decision and decision.threshold,
            "calibrated": fitted is not None,
            "clients": clients,
            "worst_client": min(ranked, key=lambda name: clients[name]["auc"], default=None),
        }

    def _fitted(self) -> Decision | None:
        if self._task.dataset.validation is None:
            return None
        logits, positive = buckets.as_rows(each.figures.validation for each in self._hear(again=True).values())
        return Decision.fitted(logits, positive) if has_both(positive) else None

    def _hear(self, again: bool) -> dict[str, SiteEvaluation]:
        """The sites' verdicts on the model that the task now holds."""
        z, buffers = self._server.game.read()
        model, round = {"z": z, **under("buffers", buffers)}, self._server.round
        if not (again and self._judged and all(torch.equal(model[name], self._judged[name]) for name in model)):
            instructions = {
                site: instruction(model, evaluate=pb.Evaluate(round=round, again=again)) for site in self._sites
            }
            answers = self._dispatcher.gather(
                Poll(f"the evaluation of round {round}", instructions, self._read)
            ).answers
            self.verdicts, self._judged = dict(sorted(answers.items())), model
        return self.verdicts

    def _read(self, proxy: ClientProxy, answer: Message[pb.Answer]) -> SiteEvaluation:
        figures, rows = answer.message.figures, (proxy.rows("test"), proxy.rows("validation"))
        metrics = {each.name: each.value if each.HasField("value") else math.nan for each in figures.metrics}
        are_names = all(METRIC_NAME.fullmatch(name) and name not in COMMON_COLUMNS for name in metrics)
        if not (are_names and 0 < len(metrics) <= MOST_METRICS):
            raise MalformedError("metrics with impossible names")
        if not all(abs(each.value) < LARGEST_METRIC for each in figures.metrics):
            raise MalformedError("figures that are not finite")
        if self._binary and not (rows[0] and all(map(buckets.holds, (figures.test, figures.validation), rows))):
            raise MalformedError("buckets that do not hold its rows")
        interval = figures.test_auc.interval or (0, 1)
        if not (len(interval) == 2 and 0 <= interval[0] <= figures.test_auc.value <= interval[1] <= 1):
            raise MalformedError("an AUC outside its interval")
        return SiteEvaluation(metrics, *rows, figures)


def _site_figures(told: pb.Figures, decision: Decision | None) -> dict[str, Any]:
    """An AUC and its interval come from the same scores: both from the site's own, or else both from its buckets."""
    figures = figures_of(*buckets.as_rows([told.test]), decision)
    if told.HasField("test_auc"):
        figures |= {"auc": told.test_auc.value, "auc_interval": tuple(told.test_auc.interval) or None}
    return figures


def _usual_metrics(verdicts: list[SiteEvaluation]) -> list[str]:
    holders = Counter(name for verdict in verdicts for name in verdict.metrics)
    able = {name: sum(bool(verdict.rows_behind(name)) for verdict in verdicts) for name in holders}
    usual = [name for name in holders if able[name] and 2 * holders[name] >= able[name]]
    return usual or list(holders)[:1]


def _collapse(metric: str, verdicts: dict[str, SiteEvaluation]) -> str:
    """By the majority of the sites whose rows can tell."""
    votes = [each.figures.collapsed for each in verdicts.values() if not math.isnan(each.metrics.get(metric, math.nan))]
    return "the network has stopped telling most sites' rows apart" if 2 * sum(votes) > len(votes) else ""


def _mean(name: str, verdicts: list[SiteEvaluation]) -> float:
    pairs = [(verdict.metrics.get(name, math.nan), verdict.rows_behind(name)) for verdict in verdicts]
    total = sum(rows for value, rows in pairs if not math.isnan(value))
    return sum(value * rows for value, rows in pairs if not math.isnan(value)) / total if total else math.nan
