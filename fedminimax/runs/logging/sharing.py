"""What a private run writes outside its private part: only that which ε covers."""

import json
import math
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, NamedTuple

from fedminimax.config.model_files import LAST
from fedminimax.errors import InputError
from fedminimax.metrics.binary import decisions_in
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.runs.logging.csv_logs import MetricsLog
from fedminimax.runs.logging.events import Board
from fedminimax.runs.logging.folder_recorder import RecorderSpec
from fedminimax.runs.logging.recorder import Ending, Opening, Recorder, Row
from fedminimax.runs.logging.summary import ESTIMATED, describe_auc_range, describe_bounds, figures
from fedminimax.runs.logging.terminal import Terminal
from fedminimax.runs.storage.folder import RunFolder, state_of
from fedminimax.runs.storage.logged import FORMAT
from fedminimax.runs.storage.private_part import mark, released
from fedminimax.runs.storage.saved import model_file, read_model_file
from fedminimax.statistics.statistic import HeldOut
from fedminimax.statistics.sums import NoisySums, Sums
from fedminimax.tasks import Evaluation, Task
from fedminimax.tasks.evaluator import Evaluator, NoisyRelease, all_statistics, report_of
from fedminimax.utils.files import writing_to
from fedminimax.utils.meter import warn


class Release(NamedTuple):
    """What a private run shares of its held-out rows."""

    metrics: Mapping[str, float] = {}
    report: Mapping[str, Any] = {}
    # For the model file.
    facts: Mapping[str, Any] = {}


class SharingRecorder(Recorder):
    """It stands beside the usual recorder, which writes to the private part."""

    def __init__(
        self, run: RunFolder, private: RunFolder, spec: RecorderSpec, terminal: Terminal, mechanism: Mechanism
    ) -> None:
        self._run, self._private = run, private
        self._spec, self._terminal, self._mechanism = spec, terminal, mechanism
        self._release = Release()
        self._settings: Mapping[str, Any] = {}
        self._first_round = self._round = 0
        # The part of the status that says nothing of the rows.
        self._status: dict[str, Any] = {"rounds": spec.rounds, "checkpoint_round": None, "ranks": spec.ranks}

    def begin(self, opening: Opening) -> None:
        task, self._settings = opening.task, opening.settings
        self._first_round = self._round = opening.round
        self._status |= {"higher_is_better": task.higher_is_better, "directions": dict(task.directions), "warnings": []}
        if opening.rows:
            self._status["checkpoint_round"] = opening.round
        self._run.keep_delivered()
        self._run.write_config(opening.settings)
        self._write_status("running")
        mark(self._private)

    def round_done(self, round: int, study: Row) -> None:
        if self._round == self._first_round:
            self._run.forget_results()
        self._round = round

    def evaluated(self, row: Row, extras: Row, evaluation: Evaluation) -> None:
        self._write_status("running")

    def saved(self) -> None:
        self._status["checkpoint_round"] = self._round
        self._write_status("running")

    def share(self, task: Task, model: str, exact: HeldOut, sums: Sums | None, costs: Row) -> None:
        run, round = self._run, self._round
        self._release = (
            self._released(task, model, sums) if sums else Release(facts=task.facts_of(task.decisions_from(None)))
        )
        metrics, report, facts = self._release
        # How long a round takes depends on its secret draws.
        row = {"round": round, "seconds": math.nan, **costs, "train_loss": math.nan, **metrics}
        row["epsilon"] = row.pop("epsilon")
        run.write(LAST, model_file(task, {"round": round, **facts}))
        if task.decisions_from(None):
            _, delivered = read_model_file(run.path / LAST)  # A run that had finished before keeps its file.
            self._terminal.of_shared_model = report_of(task, exact, decisions_in(delivered))
        MetricsLog(run).add(row)
        if report:
            run.write("report.json", json.dumps({"format": FORMAT, "round": round, **report}, indent=2).encode())
        with writing_to(run.path), closing(Board(run.path, 0, kept={})) as board:
            board.add_settings(self._settings)
            known = {name: value for name, value in row.items() if not math.isnan(value)}
            board.add_scalars(round, known, metric=next(iter(metrics), ""))

    def _released(self, task: Task, model: str, exact: Sums) -> Release:
        sums = released(self._private, model, NoisySums(all_statistics(task)), exact, self._mechanism)
        evaluator = Evaluator(task, NoisyRelease(task, sums))
        metrics, report, facts = evaluator.evaluate_all().metrics, evaluator.report(), evaluator.saved_facts()
        how = evaluator.holder.shortfall({}, metrics, report)
        if how:
            remedy = "" if ". " in how else " The noise may be too much: try a higher --epsilon in a new run."
            facts["shortfall"] = f"the model of round {self._round} falls short: {how}.{remedy}"
        return Release(metrics, report, facts)

    def end(self, ending: Ending) -> None:
        if ending.state != "finished":
            reason = ending.reason if ending.state == "interrupted" else ""  # That of a collapse has exact figures.
            self._write_status(ending.state, reason=reason or None)
            return
        metrics, report, facts = self._release
        self._write_status("finished", model=LAST, shortfall=facts.get("shortfall"))
        noisy = f" With noise: {figures(metrics)}" if metrics else ""
        self._terminal.say(f"The run folder may be shared, but for {self._private.path.name}/ and this text.{noisy}")
        if report.get("bounds"):
            self._terminal.say(describe_bounds(report["bounds"]))
        if "auc_range" in report.get("test", {}):
            self._terminal.say(describe_auc_range(report["test"]["auc_range"]))
        if report.get("estimated"):
            self._terminal.say(f"The shared model's calibration and threshold are {ESTIMATED}.")
        if ending.report.get("calibrated") and not report.get("calibrated"):
            warn("the shared model has no calibration, since its held-out rows release nothing. The private one has.")

    def fail(self, error: BaseException) -> None:
        with suppress(InputError):  # The disk may be full.
            self._write_status(state_of(error))

    def _write_status(self, state: str, reason: str | None = None, **more: Any) -> None:
        self._run.write_status(state, round=self._round, **self._status, **more, reason=reason)
