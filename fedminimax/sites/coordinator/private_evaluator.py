"""Evaluation in a private study. The sites keep their figures, and tell noisy counts under the last model alone."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS
from fedminimax.sites.coordinator.client_proxy import ClientProxy
from fedminimax.sites.coordinator.evaluator import FederatedEvaluator, SiteEvaluation
from fedminimax.sites.wire import MalformedError, Message
from fedminimax.tasks.gan import Gan
from fedminimax.tasks.release import HeldOutCounts, Release, metric_names, release_of, shape_of_counts
from fedminimax.tasks.task import Evaluation


class PrivateEvaluator(FederatedEvaluator):
    # What the sites' counts give together, and the verdicts that held them. Working it out takes many resamples.
    _last: tuple[dict[str, SiteEvaluation], Release] | None = None

    def evaluate_all(self) -> Evaluation:
        self.columns = metric_names(self._task)
        metrics = self._pooled(again=False).metrics
        samples = self._task.sample_grid() if isinstance(self._task, Gan) else None
        return Evaluation(metrics, samples=samples, undefined=tuple(metrics))

    def saved_facts(self) -> dict[str, Any]:
        return self._pooled().facts

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return self._pooled().shortfall

    def report(self) -> dict[str, Any]:
        if not (report := self._pooled().report):
            return {}
        return report | {"clients": {name: verdict.report["test"] for name, verdict in self.verdicts.items()}}

    def _pooled(self, again: bool = True) -> Release:
        if not ((verdicts := self._hear(again)) and self._is_last()):
            return Release(dict.fromkeys(metric_names(self._task), math.nan), {}, {})
        if not self._last or self._last[0] is not verdicts:
            self._last = verdicts, self._release(list(verdicts.values()))
        return self._last[1]

    def _is_last(self) -> bool:
        return self._server.round >= self._task.config.rounds

    def _release(self, verdicts: list[SiteEvaluation]) -> Release:
        shape, told = shape_of_counts(self._task), (each.figures.noisy for each in verdicts)
        counts = [HeldOutCounts(np.reshape(x.test, shape), np.reshape(x.validation, shape), x.deviation) for x in told]
        return release_of(self._task, HeldOutCounts.added(counts), sum(each.test_rows for each in verdicts))

    def _read(self, proxy: ClientProxy, answer: Message[pb.Answer]) -> SiteEvaluation:
        figures = answer.message.figures
        verdict = SiteEvaluation({}, proxy.rows("test"), proxy.rows("validation"), figures)
        if not self._is_last():
            return verdict
        told, size = figures.noisy, math.prod(shape_of_counts(self._task))
        is_sound = np.abs([*told.test, *told.validation]).sum() < MOST_ROWS and 0 < told.deviation < MOST_ROWS
        if not (len(told.test) == len(told.validation) == size and is_sound):
            raise MalformedError("impossible noisy counts")
        own = self._release([verdict])
        return verdict._replace(metrics=own.metrics, report=own.report)
