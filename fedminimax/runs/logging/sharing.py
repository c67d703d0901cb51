"""Rank 0's recorder of a private run. The usual record goes to its private part, and only what ε covers beside it."""

import json
import math
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

from fedminimax.config.model_files import LAST
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.runs.logging.csv_logs import MetricsLog
from fedminimax.runs.logging.events import Board
from fedminimax.runs.logging.folder_recorder import FolderRecorder, RecorderSpec
from fedminimax.runs.logging.recorder import Ending, Opening, Row, Stopwatch
from fedminimax.runs.logging.summary import describe_bounds, figures
from fedminimax.runs.logging.terminal import Terminal
from fedminimax.runs.storage.folder import RunFolder, state_of
from fedminimax.runs.storage.logged import FORMAT
from fedminimax.runs.storage.private_part import mark, released
from fedminimax.runs.storage.saved import model_file
from fedminimax.statistics.sums import NoisySums, Sums
from fedminimax.tasks import Task
from fedminimax.tasks.evaluator import Evaluator, NoisyRelease
from fedminimax.utils.files import writing_to
from fedminimax.utils.meter import warn


class Release(NamedTuple):
    """What a private run shares of its held-out rows."""

    metrics: Mapping[str, float] = {}
    report: Mapping[str, Any] = {}
    # For the model file.
    facts: Mapping[str, Any] = {}


class PrivateRecorder(FolderRecorder):
    def __init__(
        self,
        run: RunFolder,
        private: RunFolder,
        spec: RecorderSpec,
        terminal: Terminal,
        stopwatch: Stopwatch,
        mechanism: Mechanism,
    ) -> None:
        super().__init__(private, spec, terminal, stopwatch)
        self._run, self._mechanism, self._release = run, mechanism, Release()

    def begin(self, opening: Opening) -> None:
        self._run.write_config(opening.settings)
        super().begin(opening)
        mark(self._folder)

    def share(self, task: Task, model: str, exact: Sums | None, costs: Row) -> None:
        run, round = self._run, self._round
        self._release = (
            self._released(task, model, exact) if exact else Release(facts=task.facts_of(task.decisions_from(None)))
        )
        metrics, report, facts = self._release
        # How long a round takes depends on its secret draws.
        row = {"round": round, "seconds": math.nan, **costs, "train_loss": math.nan, **metrics}
        row["epsilon"] = row.pop("epsilon")
        run.write(LAST, model_file(task, {"round": round, **facts}))
        MetricsLog(run).add(row)
        if report:
            run.write("report.json", json.dumps({"format": FORMAT, "round": round, **report}, indent=2).encode())
        with writing_to(run.path), closing(Board(run.path, 0, kept={})) as board:
            board.add_settings(self._settings)
            known = {name: value for name, value in row.items() if not math.isnan(value)}
            board.add_scalars(round, known, metric=next(iter(metrics), ""))

    def _released(self, task: Task, model: str, exact: Sums) -> Release:
        sums = released(self._folder, model, NoisySums(task.all_statistics()), exact, self._mechanism)
        evaluator = Evaluator(task, NoisyRelease(task, sums))
        metrics, report, facts = evaluator.evaluate_all().metrics, evaluator.report(), evaluator.saved_facts()
        how = evaluator.shortfall({}, metrics, report)
        if how:
            facts["shortfall"] = f"the model of round {self._round} falls short: {how}."
        return Release(metrics, report, facts)

    def end(self, ending: Ending) -> None:
        super().end(ending)
        if ending.state == "finished":
            noisy = f" With noise: {figures(self._release.metrics)}" if self._release.metrics else ""
            self._terminal.say(f"The run folder may be shared, but for {self._folder.path.name}/ and this text.{noisy}")
            if self._release.report.get("bounds"):
                self._terminal.say(describe_bounds(self._release.report["bounds"]))
            if ending.report.get("calibrated") and not self._release.report.get("calibrated"):
                warn("the shared model has no calibration, since the noise would swamp it. The private one has.")

    def _forget_results(self) -> None:
        super()._forget_results()
        self._run.forget_results()

    def _write_status(self, state: str | BaseException, **more: Any) -> None:
        super()._write_status(state, **more)
        details: dict[str, Any] = {
            "round": self._round,
            "rounds": self._spec.rounds,
            "checkpoint_round": self._saved_round,
            "ranks": self._spec.ranks,
            "higher_is_better": self._higher_is_better,
            "directions": self._directions,
            "warnings": [],
        }
        if state == "finished":
            details |= {"model": LAST, "shortfall": self._release.facts.get("shortfall")}
        reason = more.get("reason") if state == "interrupted" else None
        self._run.write_status(state_of(state), **details, reason=reason)
