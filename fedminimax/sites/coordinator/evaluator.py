"""Evaluation by the sites, each on its own held-out rows."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedminimax.distributed.communicator import Communicator
from fedminimax.metrics.accumulators import BinaryScores, Figures, Standing
from fedminimax.metrics.binary import Decision, has_both
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS
from fedminimax.sites.coordinator.client_proxy import ClientProxy, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum, Total
from fedminimax.sites.coordinator.training_sums import added_up
from fedminimax.sites.figures import pooled_groups, pooled_metrics, pooled_scores, rows_in, scores_in
from fedminimax.sites.gan_scores import method_of
from fedminimax.sites.masks.answers import figures_in, like_figures
from fedminimax.sites.wire import MalformedError, Message, under
from fedminimax.tasks.gan import Gan
from fedminimax.tasks.grouped import Grouped
from fedminimax.tasks.release import HeldOutCounts, Release, metric_names, release_of, shape_of_counts
from fedminimax.tasks.task import COMMON_COLUMNS, Evaluation
from fedminimax.tasks.two_classes import TwoClasses
from fedminimax.training.build import Components

METRIC_NAME = re.compile(r"[A-Za-z][\w.@/-]{0,99}")
MOST_METRICS = 1000
LARGEST_METRIC = 1e100
# Of the table in which masked metrics and groups are added up, at first.
CELLS = 128


class SiteEvaluation(NamedTuple):
    """One site's. A metric that its rows cannot give is NaN."""

    metrics: dict[str, float]
    test_rows: int
    validation_rows: int
    figures: pb.Figures
    # In a private study, what its noisy counts give.
    report: Mapping[str, Any] = {}

    def rows_behind(self, metric: str) -> int:
        return self.validation_rows if metric.startswith("val_") else self.test_rows


class FederatedEvaluator:
    """AUCs and groups' accuracies come from the sites' merged accumulators.

    Any other metric is their mean, weighed by rows.
    """

    def __init__(self, dispatcher: Dispatcher, components: Components, sums: SecureSum | None = None) -> None:
        """With `sums`, the one verdict is that of all the sites together."""
        self._sums = sums
        self._dispatcher, self._task, self._server = dispatcher, components.task, components.server
        self._sites = [components.partition.name(client) for client in range(len(components.partition))]
        self._binary = self._task if isinstance(self._task, TwoClasses) and self._task.label_count else None
        # The metrics, which the first evaluation settles.
        self.columns: list[str] = []
        self.verdicts: dict[str, SiteEvaluation] = {}
        # Those that sites have told of themselves.
        self.own: dict[str, SiteEvaluation] = {}
        self._judged: dict[str, Tensor] = {}

    def prepare(self, communicator: Communicator) -> None: ...

    def training_sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tensors, blank = self._model() | under("question", question), self._task.training_sums(question)
        return added_up(self._server.round, tensors, blank, self._sites, self._dispatcher, self._sums)

    def evaluate_all(self) -> Evaluation:
        if not (verdicts := self._hear(again=False)):
            return Evaluation({"every site's figures": math.nan})  # The trainer takes this for divergence.
        self.columns = self.columns or _usual_metrics(list(verdicts.values()))
        metrics = {name: _mean(name, list(verdicts.values())) for name in self.columns}
        metrics |= pooled_metrics(self._task, [each.figures for each in verdicts.values()], metrics)
        roc = None
        if self._binary and "auc" in metrics and not self._binary.multilabel:
            (scores,) = self._scores("test")
            roc = scores.roc() if has_both(scores.positive) else None
        undefined = tuple(name for name, value in metrics.items() if math.isnan(value))
        evaluation = Evaluation(metrics, roc, self._collapse(), undefined=undefined)
        if isinstance(self._task, Gan):
            return replace(evaluation, samples=self._task.sample_grid(), method=method_of(self._task))
        return evaluation

    def saved_facts(self) -> dict[str, Any]:
        return self._binary.facts_of(self._fitted()) if self._binary else {}

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        return self._task.shortfall(first, final, report)

    def report(self) -> dict[str, Any]:
        if not ((self._binary or isinstance(self._task, Grouped)) and self._hear(again=True)):
            return {}
        report = self._task.report_of_groups(self._standings("test")) if isinstance(self._task, Grouped) else {}
        if not self._binary:
            return report
        rows = sum(each.test_rows for each in self.verdicts.values())
        return report | self._binary.report_of(self._scores("test"), self._fitted(), rows, self._by_site)

    def _collapse(self) -> str:
        """Go by the majority of the sites whose rows can tell. Under masks, the one verdict is that majority's."""
        votes = [
            each.figures.collapsed
            for each in self.verdicts.values()
            if self._sums or not math.isnan(each.metrics.get(self.columns[0], math.nan))
        ]
        return "the network has stopped telling most sites' rows apart" if 2 * sum(votes) > len(votes) else ""

    def _by_site(self, label: int, decision: Decision | None) -> dict[str, Figures]:
        """An AUC and its interval come from the same scores: both from the site's own, or else from its buckets."""
        sites = {}
        for name, verdict in self.own.items():
            if rows_in(buckets := verdict.figures.test[label]):
                sites[name] = scores_in(buckets).compute(decision)
                if own := next((each for each in verdict.figures.test_aucs if each.label == label), None):
                    sites[name] |= {"auc": own.value, "auc_interval": tuple(own.interval) or None}
        return sites

    def _scores(self, part: str) -> list[BinaryScores]:
        assert self._binary is not None
        return pooled_scores((getattr(each.figures, part) for each in self.verdicts.values()), self._binary.label_count)

    def _standings(self, part: str) -> dict[str, Standing]:
        return pooled_groups(getattr(each.figures, f"{part}_groups") for each in self.verdicts.values()).compute()

    def _fitted(self) -> list[Decision | None]:
        assert self._binary is not None
        if self._task.dataset.validation is None:
            return [None] * self._binary.label_count
        self._hear(again=True)
        return list(map(self._binary.decision_from, self._scores("validation")))

    def _hear(self, again: bool) -> dict[str, SiteEvaluation]:
        """The sites' verdicts on the model that the task now holds."""
        model, round = self._model() | under("correction", self._task.correction), self._server.round
        if not (again and self._judged and all(torch.equal(model[name], self._judged[name]) for name in model)):
            title, body = f"the evaluation of round {round}", {"evaluate": pb.Evaluate(round=round, again=again)}
            if self._sums:
                labels = self._binary.label_count if self._binary and self._has_buckets() else 0
                sites, like = self._sites, like_figures(labels)
                self._add_up(
                    self._sums.total(Question(title, round, sites, model, lambda _: body, like, "figures", CELLS))
                )
            else:
                poll = Poll(title, {site: instruction(model, **body) for site in self._sites}, self._read)
                self.verdicts = self.own = dict(sorted(self._dispatcher.gather(poll).answers.items()))
            self._judged = model
        return self.verdicts

    def _model(self) -> dict[str, Tensor]:
        z, buffers = self._server.game.read()
        return {"z": z, **under("buffers", buffers)}

    def _has_buckets(self) -> bool:
        return True

    def _add_up(self, total: Total) -> None:
        self.verdicts, self.own, rows = {}, {}, (total.addend.numbers[0], total.addend.numbers[1])
        try:
            self.verdicts = {"the sites": self._verdict(figures_in(total.addend), rows)}
            for name, answer in total.answers.items():
                if answer.figures.HasField("rows"):
                    self.own[name] = self._verdict(
                        answer.figures, (answer.figures.rows.test, answer.figures.rows.validation)
                    )
        except (MalformedError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
            self._dispatcher.journal.note("an evaluation", "is rejected", f"the sites sent {error}")

    def _read(self, proxy: ClientProxy, answer: Message[pb.Answer]) -> SiteEvaluation:
        return self._verdict(answer.message.figures, (proxy.rows("test"), proxy.rows("validation")))

    def _verdict(self, figures: pb.Figures, rows: tuple[int, int]) -> SiteEvaluation:
        """`rows` are the counts of the test and validation rows."""
        metrics = {each.name: each.value if each.HasField("value") else math.nan for each in figures.metrics}
        are_names = all(METRIC_NAME.fullmatch(name) and name not in COMMON_COLUMNS for name in metrics)
        if not (are_names and 0 < len(metrics) <= MOST_METRICS):
            raise MalformedError("metrics with impossible names")
        if not all(abs(each.value) < LARGEST_METRIC for each in figures.metrics):
            raise MalformedError("figures that are not finite")
        if self._binary and not (rows[0] and all(map(self._holds, (figures.test, figures.validation), rows))):
            raise MalformedError("buckets that do not hold its rows")
        for auc in figures.test_aucs:
            interval = auc.interval or (0, 1)
            if not (len(interval) == 2 and 0 <= interval[0] <= auc.value <= interval[1] <= 1):
                raise MalformedError("an AUC outside its interval")
        for groups, most in zip((figures.test_groups, figures.validation_groups), rows, strict=True):
            are_hits = all(each.rows and each.right <= each.rows for each in groups.values())
            sizes = {name: each.rows for name, each in groups.items()}
            are_known = self._task.can_be_standings(sizes, most) if isinstance(self._task, Grouped) else not groups
            if not (are_hits and are_known):
                raise MalformedError("groups that do not hold its rows")
        return SiteEvaluation(metrics, *rows, figures)

    def _holds(self, labels: Sequence[pb.Buckets], rows: int) -> bool:
        """Of several labels, a row need not be marked for each."""
        assert self._binary is not None
        least = 0 if self._binary.multilabel else rows
        is_complete = len(labels) == (self._binary.label_count if rows else 0)
        return is_complete and all(least <= rows_in(each) <= rows for each in labels)


class PrivateEvaluator(FederatedEvaluator):
    """The sites keep their figures, and tell noisy counts under the last model alone."""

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
        return report | {"clients": {name: verdict.report["test"] for name, verdict in self.own.items()}}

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

    def _has_buckets(self) -> bool:
        return False

    def _verdict(self, figures: pb.Figures, rows: tuple[int, int]) -> SiteEvaluation:
        verdict = SiteEvaluation({}, *rows, figures)
        if not self._is_last():
            return verdict
        told, size = figures.noisy, math.prod(shape_of_counts(self._task))
        is_sound = np.abs([*told.test, *told.validation]).sum() < MOST_ROWS and 0 < told.deviation < MOST_ROWS
        if not (len(told.test) == len(told.validation) == size and is_sound):
            raise MalformedError("impossible noisy counts")
        own = self._release([verdict])
        return verdict._replace(metrics=own.metrics, report=own.report)


def _usual_metrics(verdicts: list[SiteEvaluation]) -> list[str]:
    holders = Counter(name for verdict in verdicts for name in verdict.metrics)
    able = {name: sum(bool(verdict.rows_behind(name)) for verdict in verdicts) for name in holders}
    usual = [name for name in holders if able[name] and 2 * holders[name] >= able[name]]
    return usual or list(holders)[:1]


def _mean(name: str, verdicts: list[SiteEvaluation]) -> float:
    pairs = [(verdict.metrics.get(name, math.nan), verdict.rows_behind(name)) for verdict in verdicts]
    total = sum(rows for value, rows in pairs if not math.isnan(value))
    return sum(value * rows for value, rows in pairs if not math.isnan(value)) / total if total else math.nan
