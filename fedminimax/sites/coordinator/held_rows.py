"""The rows that the sites hold, as the evaluator sees them: it asks, and the sites' answers are added up."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS
from fedminimax.sites.coordinator.client_proxy import ClientProxy, instruction
from fedminimax.sites.coordinator.dispatcher import Dispatcher, Poll
from fedminimax.sites.coordinator.secure_sum import Question, SecureSum
from fedminimax.sites.coordinator.training_sums import added_up as training_sums_added_up
from fedminimax.sites.coordinator.transport import SiteTransport
from fedminimax.sites.figures import Figures, Questionnaire, figures_in, mean_of, usual_metrics
from fedminimax.sites.masks import figures as masked
from fedminimax.sites.wire import MalformedError, Message, under
from fedminimax.statistics.absence import HELD_OUT, TRAINING_ROWS, Absent
from fedminimax.statistics.statistic import HeldOut, Values
from fedminimax.statistics.sums import PARTS, TRAINING, Sums, added_up, held_out_from
from fedminimax.tasks.correction import Ask
from fedminimax.tasks.evaluator import Holder, metrics_of, shortfall_under_noise
from fedminimax.tasks.task import Evaluation
from fedminimax.training.access import Answers, TrainingRelease, answers_in
from fedminimax.training.build import Components

# Of the table in which the masked metrics are added up, at first.
CELLS = 128


class RowsAtSites(Holder):
    def __init__(
        self, dispatcher: Dispatcher, components: Components, transport: SiteTransport, sums: SecureSum | None
    ) -> None:
        """With `sums`, the coordinator hears only the sum of the sites' figures."""
        self._dispatcher, self._transport, self._sums = dispatcher, transport, sums
        self._task, self._server = components.task, components.server
        self._sites = [components.partition.name(client) for client in range(len(components.partition))]
        self._questionnaire = Questionnaire(self._task)
        self.is_noisy = self._questionnaire.is_noisy
        # The metrics, which the first evaluation settles.
        self.columns: list[str] = []
        # The figures that single sites have told of themselves.
        self.own: dict[str, Figures] = {}
        # The last model that the sites were asked about, their answers, and what those add up to.
        self._judged: dict[str, Tensor] = {}
        self._answers: list[Figures] = []
        self._pooled: HeldOut | None = None
        self.has_quorum = bool(dispatcher.manager.rules.quorum)
        # The sites that the latest answer to each kind of question rests on.
        self.answered: dict[str, set[str]] = {}

    def absent_sites(self) -> Absent:
        absent = {kind: sorted(set(self._sites) - present) for kind, present in self.answered.items()}
        return {kind: sites for kind, sites in absent.items() if sites}

    def training_rows(self, is_last: bool) -> Ask | None:
        # A correction may ask several questions, and it lacks any site that has missed one.
        self.answered[TRAINING_ROWS] = set(self._sites)
        answers = answers_in(self._task.config)
        if answers is Answers.EXACT:
            return self._training_values
        if answers is Answers.NONE or not is_last:
            return None
        release = TrainingRelease(self._task.correction)
        sums = self._training_sums({}, release.form.blank())
        if release.form.can_be(sums, {TRAINING: MOST_ROWS}):
            return release.answers_from(sums)
        self._dispatcher.journal.note("the correction", "is rejected", "the sites sent sums that no rows can have")
        return None

    def _training_values(self, question: Mapping[str, Tensor]) -> Values:
        statistics = self._task.correction.statistics(question)
        sums = self._training_sums(question, {name: each.blank() for name, each in statistics.items()})
        return {name: each.from_sum(sums[name]) for name, each in statistics.items()}

    def _training_sums(self, question: Mapping[str, Tensor], blank: Sums) -> Sums:
        tensors = self._model() | under("question", question)
        like = {name: torch.from_numpy(total) for name, total in blank.items()}
        round = self._server.round
        sums, present = training_sums_added_up(round, tensors, like, self._sites, self._dispatcher, self._sums)
        self.answered[TRAINING_ROWS].intersection_update(present)
        return {name: total.numpy() for name, total in sums.items()}

    def evaluate_all(self) -> Evaluation:
        self._hear(again=False)
        if not (self._answers or self.is_noisy):
            return Evaluation({"every site's figures": math.nan})  # The trainer takes this for divergence.
        held_out = self._pooled or self._questionnaire.of_no_rows
        summed = metrics_of(self._task, held_out)
        if self.is_noisy:
            self.columns = list(metrics_of(self._task, self._questionnaire.of_no_rows))
        self.columns = self.columns or usual_metrics(self._answers)
        metrics = {
            name: summed.get(name, math.nan)
            if name in self._questionnaire.summed_metrics
            else mean_of(name, self._answers)
            for name in self.columns
        }
        undefined = tuple(name for name, value in metrics.items() if math.isnan(value))
        evaluation = self._task.evaluation_of(metrics, held_out.test.values)
        return replace(evaluation, collapse=self._collapse(), undefined=undefined)

    def held_out(self, in_slices: bool = False) -> HeldOut | None:
        self._hear(again=True)
        if not (self._pooled and in_slices):
            return self._pooled
        sites = {name: self._pool([own]).test._replace(exact=own.exact) for name, own in self.own.items()}
        return self._pooled._replace(clients=sites)

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str:
        if self.is_noisy:
            return shortfall_under_noise(self._task, report)
        return self._task.shortfall(first, final, report)

    def _collapse(self) -> str:
        """Go by the majority of the sites whose rows can tell. Under masks, the one answer is that majority's."""
        votes = [each.collapsed for each in self._answers if self._sums or each.has_main_metric]
        return "the network has stopped telling most sites' rows apart" if 2 * sum(votes) > len(votes) else ""

    def _hear(self, again: bool) -> None:
        """Ask the sites about the model that the task now holds, unless this is `again` and they have answered."""
        model, round = self._model() | under("correction", self._task.correction.found), self._server.round
        if again and self._judged and all(torch.equal(model[name], self._judged[name]) for name in model):
            return
        title, states = f"the evaluation of round {round}", self._transport.states()

        def body(site: str) -> dict[str, object]:
            # The answer does not depend on the state. With it, a site can show its own model's figures at home.
            return {"evaluate": pb.Evaluate(round=round, again=again), "state": states[site]}

        if self._sums:
            like = masked.like(self._questionnaire.blank(round))
            self._hear_masked(self._sums, Question(title, round, self._sites, model, body, like, "figures", CELLS))
        else:
            poll = Poll(title, {site: instruction(model, **body(site)) for site in self._sites}, self._read)
            self.own = dict(sorted(self._dispatcher.gather(poll).answers.items()))
            self._answers, self.answered[HELD_OUT] = list(self.own.values()), set(self.own)
        is_answered = self._answers and self._questionnaire.is_answered_in(round)
        self._judged, self._pooled = model, self._pool(self._answers) if is_answered else None
        if self.is_noisy and is_answered:
            self.own = {
                name: replace(own, metrics=metrics_of(self._task, self._pool([own]), self._pooled))
                for name, own in self.own.items()
            }

    def _hear_masked(self, sums: SecureSum, question: Question) -> None:
        total, questionnaire = sums.total(question), self._questionnaire
        self._answers, self.own, self.answered[HELD_OUT] = [], {}, set(total.answers)
        try:
            pooled = masked.figures_in(total.addend, questionnaire.blank(question.round))
            self._answers = [questionnaire.check(pooled, question.round)]
            for name, answer in total.answers.items():
                if answer.figures.HasField("rows"):
                    sizes = {part: getattr(answer.figures.rows, part) for part in PARTS}
                    self.own[name] = self._checked(answer.figures, sizes)
        except (MalformedError, ValueError, TypeError, ZeroDivisionError) as error:
            self._dispatcher.journal.note("an evaluation", "is rejected", f"the sites sent {error}")

    def _read(self, proxy: ClientProxy, answer: Message[pb.Answer]) -> Figures:
        sizes = {part: proxy.rows(part) for part in PARTS}
        if self._task.validates_out_of_fold:
            sizes["validation"] += proxy.rows("train")
        return self._checked(answer.message.figures, sizes)

    def _checked(self, message: pb.Figures, sizes: Mapping[str, int]) -> Figures:
        round, questionnaire = self._server.round, self._questionnaire
        return questionnaire.check(figures_in(message, questionnaire.blank(round), sizes), round)

    def _pool(self, answers: Collection[Figures]) -> HeldOut:
        form = self._questionnaire.form
        sizes = {part: sum(each.sizes[part] for each in answers) for part in PARTS}
        return held_out_from(form, added_up(form, (each.sums for each in answers)), sizes)

    def _model(self) -> dict[str, Tensor]:
        z, buffers = self._server.game.read()
        return {"z": z, **under("buffers", buffers)}
