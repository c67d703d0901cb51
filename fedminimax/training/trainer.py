"""The loop over rounds."""

import math
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedminimax.config.model_files import BEST, LAST
from fedminimax.config.privacy import covers_statistics, has_private_part
from fedminimax.distributed.communicator import Communicator
from fedminimax.distributed.signals import Interrupted
from fedminimax.errors import DivergedError, InputError
from fedminimax.federation.auto_rate import MOST_UNDONE_IN_A_ROW
from fedminimax.runs.logging.recorder import Ending, Opening, Recorder, Row, Stopwatch
from fedminimax.runs.storage.checkpoints import Checkpoints
from fedminimax.runs.storage.logged import COLLAPSE
from fedminimax.statistics.absence import HELD_OUT, OWN_MODELS, TRAINING_ROWS, UNRECORDED, Absent, Attendance
from fedminimax.statistics.sums import NoisySums
from fedminimax.tasks.evaluator import all_statistics, figures_of_start
from fedminimax.tasks.task import COMMON_COLUMNS, LOGGED, Evaluation, metric_name
from fedminimax.training.advice import TOO_SHORT, advice, is_comparable, with_remedy
from fedminimax.training.build import Components
from fedminimax.training.callbacks import Callbacks
from fedminimax.training.checkpoint_policy import CheckpointPolicy, StopDecision
from fedminimax.training.description import describe_run
from fedminimax.training.model_selection import Average, Best, Model
from fedminimax.training.personalisation import Personalisation
from fedminimax.training.replaced_rules import replaced_rules
from fedminimax.training.yardstick import Yardstick
from fedminimax.utils.digest import digest

RATE_COLUMNS = ("primal_lr", "undone_rounds")
# A loss of this many times its size in round 0, or than 1, has blown up.
BLOWN_UP = 1e4


class Trainer:
    def __init__(
        self,
        components: Components,
        communicator: Communicator,
        recorder: Recorder,
        checkpoints: Checkpoints,
        stopwatch: Stopwatch,
        is_baseline: bool = False,
    ) -> None:
        self.components, self.communicator, self.recorder = components, communicator, recorder
        self.checkpoints, self.stopwatch, self.is_baseline = checkpoints, stopwatch, is_baseline
        self.config, self.task, self.server = components.config, components.task, components.server
        self.game = components.server.game
        self.state = components.algorithm.start(self.game.project(self.game.read()[0]))
        self.average = Average(self.game, self.config.ema)
        self.best = Best()
        self.attendance = Attendance([])
        self.yardstick = Yardstick()
        # The model of the last evaluation, where the task has corrected it.
        self._corrected: Model | None = None
        self.callbacks = Callbacks((), Path(), communicator)
        self.personal = Personalisation(components, communicator) if components.is_personalised else None
        self.metrics: list[Row] = []
        # How the model had collapsed or blown up at the last evaluation, if it had.
        self._collapse = ""
        self._of_start: dict[str, Any] = {}
        self._saved_round: int | None = None
        self._last_finite_move: Tensor | None = None

    def begin(self, saved: dict[str, Any] | None, callbacks: Callbacks | None = None) -> None:
        components, server, self.callbacks = self.components, self.server, callbacks or self.callbacks
        if saved:
            self.load_state_dict(saved)
        warnings = [*components.warnings(), *self.checkpoints.warnings]
        will_evaluate = saved and (not self._is_done() or self.metrics[-1]["round"] < server.round)
        correction = self.task.correction
        if will_evaluate and correction.found and correction.access.counts_every_model and not self._corrected:
            self.best = Best()
            warnings.append("this run's earlier models were not held to its limits. It will choose among later ones.")
        if saved and not self._is_done():
            warnings += replaced_rules(components.engine, saved)
            if self.attendance.absent_in(server.round) == UNRECORDED:
                warnings.append(
                    "an earlier release began this study, and did not record which sites its figures lack. Later "
                    "models are not compared with those."
                )
        position = (server.round, self.metrics, saved or {}, self.best.round)
        description = describe_run(
            components.engine, components.partition, self.communicator.world_size, components.noise()
        )
        opening = Opening(
            components.stored_settings(), self.task, components.partition, description, warnings, *position
        )
        with self.stopwatch("setup"):
            self.recorder.begin(opening)
        if not saved:
            self.evaluate(server.peek(components.algorithm.survey, start=self.state.z))
            self._of_start = self._judge_start()

    @torch.no_grad()
    def _judge_start(self) -> dict[str, Any]:
        """Return the figures of the model that the run starts from, before any correction, and who is absent."""
        if not (self.task.network_builder.tuning.start_as_trained and all_statistics(self.task)):
            return {}
        holder = self.components.evaluator.holder
        with self.stopwatch("evaluation"):
            self._show(self._averaged())
            figures = figures_of_start(self.task, holder.held_out())
        return {"figures": figures, "absent": holder.absent_sites().get(HELD_OUT, [])} if figures else {}

    def run(self, policy: CheckpointPolicy) -> Ending:
        server, decision = self.server, StopDecision()
        while not (self._is_done() or self._is_interrupted() or decision.signal or decision.out_of_time):
            with self.stopwatch("training"):
                self.play_round()
            self.recorder.round_done(server.round, server.aggregator.study)
            if server.round % self.config.eval_every == 0:
                self.evaluate(server.ledger.take_means())
            if (decision := policy.decision(server.round)).save:
                with policy.saving():
                    self.save()
        # Saved before an evaluation that is off the schedule, so that a longer run goes on as if it had never stopped.
        self.save()
        if self._is_done():
            stale = f"{self.best.evaluations_since} evaluations after the best (--patience)"
            early = "as a callback asked" if self.callbacks.stopped else stale
            return self._end(self._conclude("finished", early if server.round < self.config.rounds else ""))
        if self._is_interrupted():
            return self._end(self._conclude("interrupted", "a callback"))
        if not decision.signal:
            return self._end(self._conclude("interrupted", "--time-limit"))
        self._end(Ending("interrupted", signal.Signals(decision.signal).name, self.best.round))
        raise Interrupted(decision.signal)

    def play_round(self) -> None:
        before, auto_rate = self.state.z, self.server.auto_rate
        self.state = self.server.play(self.components.algorithm, self.state)
        move = self.state.z - before
        if not move.sum().isfinite():  # Ten times as fast as asking every element.
            raise self._diverged()
        if auto_rate and auto_rate.undone_in_a_row >= MOST_UNDONE_IN_A_ROW:
            rounds = f"{MOST_UNDONE_IN_A_ROW} rounds up to round {self.server.round}"
            raise DivergedError(f"the {rounds} all ran away, at ever lower rates. {advice(self.components)}")
        self._last_finite_move = move
        self.average.update(self.state.z, self.server.buffers, self.server.round)

    def evaluate(self, reports: Row) -> None:
        server, task = self.server, self.task
        with self.stopwatch("evaluation"):
            model = self._averaged()
            personal = self.personal.figures(model.z, model.buffers) if self.personal else {}
            self._show(model)
            if task.correction.found:
                model = self._corrected = self._correct(model)
            evaluation = self.components.evaluator.evaluate_all()
        absent = self.components.evaluator.holder.absent_sites()
        self.attendance.note(server.round, absent)
        metrics, undefined = evaluation.metrics | personal, (*evaluation.undefined, *personal)
        evaluation = replace(evaluation, metrics=metrics, undefined=undefined, absent=absent)
        if not evaluation.is_finite():
            raise self._diverged()
        if self.yardstick.note(server.round, evaluation):
            self.best = Best()
        evaluation = self.yardstick.qualified(evaluation)
        row = {"round": server.round, "seconds": self.stopwatch.seconds["training"], **server.ledger.totals()}
        row |= {"train_loss": reports.pop("train_loss", math.nan), **evaluation.metrics, **server.figures()}
        rates = self.components.worker.rates(server.last_rates, max(0, server.round - 1))
        reports |= {"primal_lr": rates.primal} | ({"dual_lr": rates.dual} if task.dual else {})
        if server.auto_rate:
            row |= {"primal_lr": rates.primal, "undone_rounds": server.auto_rate.undone}
        own = {name.removeprefix(LOGGED): value for name, value in reports.items() if name.startswith(LOGGED)}
        if taken := own.keys() & row:
            raise InputError(f"{min(taken)} is logged, and is a column of metrics.csv already. Give it another name.")
        row |= dict(sorted(own.items()))
        self.metrics.append(row)
        if server.round:
            self._collapse = self._collapse_in(evaluation)
        with self.stopwatch("logging"):
            self.recorder.evaluated(row, reports, replace(evaluation, collapse=self._collapse))
            if self._is_new_best(model, self._merit(evaluation, personal)):
                self._save_model(BEST, server.round)
        self.callbacks.call(row, task.model)

    def save(self) -> None:
        if self.config.checkpoints and self._saved_round != self.server.round:
            with self.stopwatch("checkpoints"):
                self.checkpoints.save(self.server.round, self.state_dict())
            self._saved_round = self.server.round
            self.recorder.saved()

    def state_dict(self) -> dict[str, Any]:
        """With the client store, all that the rest of the run depends on. Rates and draws follow from the round."""
        parts = {name: getattr(self, name).state_dict() for name in ("server", "average", "best")}
        parts |= self.recorder.state_dict() | {"collapse": self._collapse, "attendance": self.attendance.changes}
        parts["yardstick"] = vars(self.yardstick)
        if self._of_start:
            parts["start"] = self._of_start
        if self._corrected:
            parts["corrected"] = self._corrected._asdict()
        return {"algorithm": vars(self.state), "metrics": self.metrics, "seconds": self.stopwatch.seconds, **parts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in ("server", "average", "best"):
            getattr(self, name).load_state_dict(saved[name])
        self.state, self.metrics = replace(self.state, **saved["algorithm"]), saved["metrics"]
        self._collapse, self._of_start = saved["collapse"], saved.get("start", {})
        self.yardstick = Yardstick(**saved["yardstick"])
        if saved["attendance"] is not None:
            self.attendance = Attendance(saved["attendance"])
        elif self.components.evaluator.holder.has_quorum:
            self.attendance = Attendance([(0, UNRECORDED)])
        self._corrected = Model(**saved["corrected"]) if "corrected" in saved else None
        self.stopwatch.add(saved["seconds"])
        self._saved_round = self.server.round

    def _correct(self, model: Model) -> Model:
        """Return the model that is shown, as the task corrects it."""
        correction = self.task.correction
        ask = self.components.evaluator.holder.training_rows(is_last=self.server.round >= self.config.rounds)
        if ask:
            correction.apply(ask)
        if not correction.access.counts_every_model:  # A pass over the rows may have left a trace in the weights.
            return model._replace(correction=correction.found)
        with self.game.unmerged():
            return Model(self.game.read()[0], model.buffers, correction.found)

    def _collapse_in(self, evaluation: Evaluation) -> str:
        """Say how the model of the last row of metrics has collapsed or blown up, if it has."""
        since = self.yardstick.since
        history = [row for row in self.metrics if row["round"] >= since] if since else self.metrics
        if not self.attendance.has_changed:  # All the rows are alike, and a long run need not sift them each time.
            return self._fall_in(history, evaluation)
        absent_in = self.attendance.absent_in
        alike = [row for row in history if absent_in(int(row["round"])) == evaluation.absent]
        found = self._fall_in(alike, evaluation)
        # Sites that have seen no sound model cannot show a fall, so a change of sites alone does not end a collapse.
        if self._collapse and not found and self._fall_in(history, evaluation):
            return self._collapse
        return found

    def _fall_in(self, history: list[Row], evaluation: Evaluation) -> str:
        blow_up = _blow_up(history[0], history[-1])
        # Where clients differ enough to want layers of their own, the shared model may well suit none of them.
        if self.config.personal:
            return blow_up
        return blow_up or evaluation.collapse or self.task.relapse(history)

    def _is_new_best(self, model: Model, merit: float) -> bool:
        """The comparison starts again with the first model that other sites can judge, and so does the patience."""
        round = self.server.round
        if self.best.round is not None and not self.attendance.are_alike(self.best.round, round):
            if math.isnan(merit):
                return False
            self.best = Best()
        return self.best.consider(round, merit, model)

    def _merit(self, evaluation: Evaluation, personal: Row) -> float:
        """Return how good a model is on the validation rows, or NaN if it may not be chosen."""
        if covers_statistics(self.config):  # A choice by exact figures would tell of those rows.
            return math.nan
        if self.personal and personal:
            return self.personal.merit(personal)
        return math.nan if self._collapse else self.task.merit(evaluation)

    def _is_done(self) -> bool:
        is_stopped = self.callbacks.stopped and not self._is_interrupted()
        is_stale = 0 < self.config.patience <= self.best.evaluations_since
        return self.server.round >= self.config.rounds or is_stale or is_stopped

    def _is_interrupted(self) -> bool:
        """A private run that a callback ends shares no model, since the choice of its round went by exact figures."""
        return self.callbacks.failed or (self.callbacks.stopped and covers_statistics(self.config))

    def _conclude(self, state: str, reason: str) -> Ending:
        """Save the last model and the best, and report on the one that the run delivers. That one stays shown."""
        if self.metrics[-1]["round"] < self.server.round:
            self.evaluate(self.server.ledger.take_means())
        last, best, auto_rate = self.server.round, self.best, self.server.auto_rate
        models = {LAST: (last, self._corrected or self._averaged())}
        if best.round is not None and best.model:
            # Written again, since an earlier launch may have done so after the checkpoint from which this one began.
            models[BEST] = (best.round, best.model)
        facts: dict[str, dict[str, str]] = {name: {} for name in models}
        if self._collapse:
            facts[LAST]["collapse"] = f"{COLLAPSE} by round {last}: {self._collapse}. {advice(self.components)}"
            state, reason = ("collapsed", facts[LAST]["collapse"]) if state == "finished" else (state, reason)

        chosen = self._chosen_model()
        round, model = models[chosen]
        self._show(model)
        with self.stopwatch("evaluation"):
            inspection = self.components.evaluator.inspect()
        report = dict(inspection.report)
        holder, metrics, shortfall = self.components.evaluator.holder, self._metrics_of(round), ""
        absent = self.attendance.absent_in(round)
        # The report has asked about the held-out rows again, and other sites may have answered. The correction has not.
        absent_from_report = _only(HELD_OUT, holder.absent_sites()) | _only(TRAINING_ROWS, absent)
        if report and absent_from_report:
            report["absent_sites"] = absent_from_report
        if report and self._of_start.get("absent") == absent_from_report.get(HELD_OUT, []):
            report["earlier_model"] = self._of_start["figures"]
        start = self._start_for(absent, HELD_OUT, HELD_OUT)
        how = "" if facts[chosen] else inspection.shortfall or holder.shortfall(start, metrics, report)
        if state == "finished" and not (how or facts[chosen]):
            with self.stopwatch("evaluation"):
                how = holder.behind_linear() if is_comparable(self.config) else ""
        if how:
            how = with_remedy(how, self.components)
            shortfall = facts[chosen]["shortfall"] = f"the model of round {round} falls short: {how}"
        if self.personal and state == "finished":
            with self.stopwatch("evaluation"):
                finals, files = self.personal.finish(model.z, model.buffers)
            if self.config.fine_tune_steps:  # The validation rows have judged the models only before those steps.
                stale = {metric_name(name, "validation") for name in finals}
                metrics = {name: value for name, value in metrics.items() if name not in stale}
            metrics |= finals
            with self.communicator.failing_together():
                for name, content in files.items():
                    self.recorder.write(name, content)
            if finals:  # The sites of a private study tell none.
                absent_from_finals = _only(OWN_MODELS, holder.absent_sites())
                at_first = OWN_MODELS if self.personal.has_own_layers else HELD_OUT
                start = self._start_for(absent_from_finals, OWN_MODELS, at_first)
                # Only the shared model keeps a task's limits, so its shortfall stands.
                of_own = self.personal.shortfall(start, metrics)
                shortfall = (shortfall if self.task.correction.found else "") or of_own
                absent = {**absent, **absent_from_finals}
        for name in sorted(models, key=lambda name: name == chosen):
            self._show(models[name][1])
            self._save_model(name, models[name][0], **facts[name])
        if state == "finished" and has_private_part(self.config, self.config.dataset):
            self._share(model)
        if state == "finished" and inspection.costly_report and self._wants_costly_report():
            with self.stopwatch("evaluation"):  # The models are on disk by now, whatever becomes of this.
                report |= inspection.costly_report()
        return Ending(
            state,
            reason,
            best.round,
            report,
            metrics,
            chosen,
            round,
            shortfall,
            private_images=inspection.private_images,
            private_arrays=inspection.private_arrays,
            is_personalised=self.components.is_personalised,
            absent=absent,
            have_sites_changed=self.attendance.has_changed,
            note=TOO_SHORT if auto_rate and auto_rate.is_rising and not (reason or shortfall) else "",
        )

    def _wants_costly_report(self) -> bool:
        return not (self.is_baseline or self.communicator.json_from_leader(self.recorder.keeps_report))

    def _start_for(self, absent: Absent, kind: str, kind_at_first: str) -> Row:
        """Return the metrics of round 0, or none if their sites or their network are not those of this kind."""
        at_first = self.attendance.absent_in(0)
        is_alike = at_first != UNRECORDED and at_first.get(kind_at_first) == absent.get(kind)
        return self._metrics_of(0) if is_alike and not self.yardstick.since else {}

    def _share(self, model: Model) -> None:
        # Held-out rows that belong to a protected client would be a second release of it.
        held_out = filter(None, (self.task.dataset.test, self.task.dataset.validation))
        are_clients_own = self.config.dp == "client" and any(part.owners is not None for part in held_out)
        exact = self.components.evaluator.holder.held_out(in_slices=True)
        assert exact is not None
        with torch.no_grad():  # This runs the model on the rows, which takes every rank.
            sums = NoisySums(all_statistics(self.task)).before_noise(exact)
        self._show(model)  # A layer may have changed its weights in passing over those rows.
        costs = self.server.ledger.totals() | {"epsilon": self.server.figures()["epsilon"]}
        with self.communicator.failing_together(), self.game.unmerged():
            name = digest(model.z, *model.buffers.values())
            self.recorder.share(self.task, name, exact, None if are_clients_own else sums, costs)

    def _chosen_model(self) -> str:
        if self.personal:  # The clients' own layers are those of the last round.
            return LAST
        if self.best.round is None or not (self.best.round or self.config.init):  # An untrained model is best by luck.
            return LAST
        if not (self._collapse or self.attendance.are_alike(self.best.round, self.server.round)):
            return LAST  # The sites that are left could judge no later model.
        return BEST if self._collapse or self.config.patience or self.task.can_choose() else LAST

    def _metrics_of(self, round: int) -> Row:
        """The task's metrics in that round, and what the server has counted over the whole run."""
        row = next(row for row in self.metrics if row["round"] == round)
        own = {name: value for name, value in row.items() if name not in (*COMMON_COLUMNS, *RATE_COLUMNS)}
        return own | self.server.figures()

    def _end(self, ending: Ending) -> Ending:
        # No rank leaves before the last word is written, since a launcher may then kill the rest.
        with self.communicator.failing_together():
            self.recorder.end(ending)
        return ending

    def _averaged(self) -> Model:
        """A mean of spectral norm's vectors would not fit the averaged weights where noise has turned them about."""
        average, advance = self.average, self.server.advance
        if self.personal:
            return Model(*self.personal.shared(average.z, average.buffers))
        return Model(average.z, advance(average.z, self.server.buffers) if advance else average.buffers)

    def _show(self, model: Model) -> None:
        """Put a model into the task's own modules."""
        self.game.write(model.z, model.buffers)
        self.task.correction.found = model.correction or self.task.correction.found
        self.game.evaluate()

    @torch.no_grad()
    def _save_model(self, name: str, round: int, **facts: str) -> None:
        if not (round or self.config.init):
            facts.setdefault("shortfall", "the model of round 0 is untrained.")
        all_facts = {"round": round, **self.components.evaluator.saved_facts(), **facts}
        with self.game.unmerged():
            self.recorder.save_model(name, self.task, all_facts)

    def _diverged(self) -> DivergedError:
        move, rates = self._last_finite_move, self.server.last_rates
        if not self.server.round:
            return DivergedError("the untrained model gives non-finite outputs. Check the model and the data's scale.")
        # A NaN spreads to both players within a step, so the blame goes to the one that last moved furthest.
        if not self.task.dual:
            dual_ran_away = False
        elif move is None:
            dual_ran_away = rates.dual > rates.primal
        else:
            dual_ran_away = bool(self.game.y(move).abs().max() > self.game.x(move).abs().max())
        fix = advice(self.components, dual_ran_away)
        return DivergedError(f"training went non-finite in round {self.server.round}. {fix}")


def _only(kind: str, absent: Absent) -> dict[str, list[str]]:
    return {kind: absent[kind]} if kind in absent else {}


def _blow_up(first: Row, row: Row) -> str:
    for name in ("test_loss", "train_loss"):
        if abs(row.get(name, 0)) > BLOWN_UP * max(1, abs(first.get(name, 0))):
            return f"its {name} has blown up to {row[name]:.3g}"
    return ""
