"""Rank 0's recorder: keeps the run folder, TensorBoard and the terminal in step."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedminimax.config.specs import Spec
from fedminimax.data import Dataset
from fedminimax.errors import InputError
from fedminimax.runs.logging.csv_logs import DiagnosticsLog, MetricsLog
from fedminimax.runs.logging.events import Board
from fedminimax.runs.logging.pictures import grid_picture, keep_private_images
from fedminimax.runs.logging.recorder import Ending, Opening, Recorder, Row, Stopwatch
from fedminimax.runs.logging.terminal import Terminal
from fedminimax.runs.storage.contents import SAMPLES
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.runs.storage.logged import COLLAPSE, FORMAT
from fedminimax.runs.storage.private_part import keep_apart
from fedminimax.runs.storage.row_record import record_rows
from fedminimax.runs.storage.saved import model_file
from fedminimax.tasks import Evaluation, Task
from fedminimax.tasks.task import LOGGED
from fedminimax.utils.files import writing_to
from fedminimax.utils.meter import warn
from fedminimax.utils.outputs import named

# Drawing takes longer than a small model's round, so there is a picture after each such part of the run.
PICTURES_PER_RUN = 4


@dataclass(frozen=True, kw_only=True)
class RecorderSpec(Spec):
    rounds: int
    charts: bool
    dp: str
    ranks: int
    # What to change, should training collapse.
    advice: str


class FolderRecorder(Recorder):
    def __init__(self, folder: RunFolder, spec: RecorderSpec, terminal: Terminal, stopwatch: Stopwatch) -> None:
        self._folder, self._spec, self._terminal, self._stopwatch = folder, spec, terminal, stopwatch
        self._board: Board | None = None
        self._first_round = self._round = self._last_picture = 0
        self._saved_round: int | None = None
        self._settings: Mapping[str, Any] = {}
        self._method = ""
        self._has_recorded_rows = False
        self._warnings: list[str] = []
        self._collapse, self._higher_is_better = "", True
        self._directions: dict[str, str] = {}
        self._metrics, self._study = MetricsLog(folder), DiagnosticsLog(folder)

    def begin(self, opening: Opening) -> None:
        folder, saved = self._folder, opening.saved
        self._settings, self._first_round, self._round = opening.settings, opening.round, opening.round
        self._warnings = [*opening.warnings, *folder.warnings]
        self._higher_is_better = opening.task.higher_is_better
        self._directions = dict(opening.task.directions)
        if saved:
            self._saved_round, self._method, self._last_picture = opening.round, saved["method"], saved["last_picture"]
            self._collapse = saved["collapse"]
            self._warnings += filter(None, [self._collapse])
        self._terminal.begin(opening, self._warnings)
        folder.keep_delivered()
        self._write_status("running")
        folder.write_config(opening.settings)
        folder.adopt("metrics.csv")
        with writing_to(folder.path):
            self._board = Board(folder.path, opening.round + 1 if saved else 0, kept=saved.get("events", {}))
            if saved:
                self._rewind(opening.rows)
                self._study.rewind(opening.round)
            elif self._spec.charts and _has_own_classes(opening.task.dataset):
                from fedminimax.runs.logging import charts

                picture = charts.partition_picture(opening.partition, opening.task.dataset)
                folder.write("partition.png", picture)
                self._board.add_picture("partition", 0, picture)

    def round_done(self, round: int, study: Row) -> None:
        if self._round == self._first_round:
            self._folder.forget_results()
        self._round = round
        self._terminal.round_done()
        if study:
            assert self._board is not None
            with writing_to(self._folder.path):
                self._study.add({"round": round, **study})
                self._board.add_study(round, study)

    def evaluated(self, row: Row, extras: Row, evaluation: Evaluation) -> None:
        if not evaluation.compares_with(self._method):
            self._warnings.append(
                f"earlier rounds were scored with {self._method}. From round {self._round} on, the scores are by "
                f"{evaluation.network}, and the best model and a collapse are judged by those alone."
            )
            warn(self._warnings[-1])
        round, board, self._method = self._round, self._board, evaluation.method
        assert board is not None
        with writing_to(self._folder.path):
            if not round:
                board.add_settings(self._settings)
                if evaluation.method:
                    board.add_text("scored_with", evaluation.method)
            self._metrics.add(row)
            self._draw(evaluation, board)
            own = {name: value for name, value in row.items() if LOGGED + name not in extras}
            board.add_scalars(round, own | extras, metric=next(iter(evaluation.metrics), ""))
        shown = {**evaluation.metrics, "train_loss": row["train_loss"]}
        self._terminal.evaluated(round, shown, evaluation)
        if round and evaluation.collapse and not self._collapse:
            self._collapse = f"{COLLAPSE} by round {round}: {evaluation.collapse}. {self._spec.advice}"
            self._warnings.append(self._collapse)
            warn(self._collapse)
        self._write_status("running")

    def state_dict(self) -> dict[str, Any]:
        assert self._board is not None
        shown = {"method": self._method, "last_picture": self._last_picture, "collapse": self._collapse}
        return {"events": self._board.sizes(), **shown}

    def saved(self) -> None:
        self._saved_round = self._round
        self._write_status("running")

    def save_model(self, name: str, task: Task, facts: dict[str, Any]) -> None:
        if not self._has_recorded_rows and "init" in task.settings:
            record_rows(self._folder, task.dataset)
            self._has_recorded_rows = True
        self._folder.write(name, model_file(task, facts))

    def write(self, name: str, content: bytes) -> None:
        if self._spec.dp == "none":
            self._folder.write(name, content)
        else:
            keep_apart(self._folder, name, content)

    def keeps_report(self) -> bool:
        return "report.json" in self._folder.kept

    def end(self, ending: Ending) -> None:
        if self.keeps_report():
            with suppress(ValueError):  # A damaged one cannot be shown.
                ending = ending._replace(report=json.loads((self._folder.path / "report.json").read_bytes()))
        elif ending.report:
            report = {"format": FORMAT, "round": ending.model_round, **ending.report}
            self._folder.write("report.json", json.dumps(report, indent=2).encode() + b"\n")
        keep_private_images(self._folder, ending.private_images, ending.private_arrays if self._spec.charts else None)
        if self._spec.charts and "likeness" in ending.report and self._board:
            from fedminimax.runs.logging import likeness

            for name, picture in likeness.pictures_of(ending.report["likeness"]).items():
                self._folder.write(f"{name}.png", picture)
                with writing_to(self._folder.path):
                    self._board.add_picture(name, self._round, picture)
        self._close()
        handed_over: dict[str, Any] = {
            "best_round": ending.best_round,
            "model": ending.model,
            "shortfall": ending.shortfall or None,
        }
        if ending.absent:
            handed_over["absent_sites"] = ending.absent
        self._write_status(ending.state, reason=ending.reason or None, **handed_over)
        seconds, resumable = self._stopwatch.seconds["training"], self._saved_round is not None
        self._terminal.end(ending, self._round, seconds, self._method, resumable)

    def fail(self, error: BaseException) -> None:
        with suppress(OSError):  # The disk may be full.
            self._close()
        with suppress(InputError):
            self._write_status(error)

    def _rewind(self, rows: list[Row]) -> None:
        """Take back what was logged after the checkpoint."""
        self._metrics.rewrite(rows)
        samples = named(self._folder.path, SAMPLES)
        self._folder.remove(*(path.name for path in samples if int(path.stem.partition("-")[2]) > rows[-1]["round"]))

    def _draw(self, evaluation: Evaluation, board: Board) -> None:
        round, rounds = self._round, self._spec.rounds
        if evaluation.samples is not None:
            grid = grid_picture(*evaluation.samples)
            self._folder.write(f"samples-{round:06}.png", grid)
            board.add_picture("samples", round, grid)
        if self._spec.charts and (round == rounds or round - self._last_picture >= rounds / PICTURES_PER_RUN):
            from fedminimax.runs.logging import charts

            self._last_picture = round
            if evaluation.roc:
                board.add_picture("roc", round, charts.roc_picture(evaluation.roc))
            if evaluation.arrays is not None:
                from fedminimax.runs.logging import likeness

                picture = likeness.arrays_picture({"generated": evaluation.arrays})
                self._folder.write(f"samples-{round:06}.png", picture)
                board.add_picture("samples", round, picture)
            if evaluation.class_shares:
                histogram = charts.class_histogram(evaluation.class_shares)
                self._folder.write("classes.png", histogram)
                board.add_picture("classes", round, histogram)

    def _close(self) -> None:
        self._terminal.close()
        if self._board:
            self._board.close()

    def _write_status(self, state: str | BaseException, **more: Any) -> None:
        details = {
            "round": self._round,
            "rounds": self._spec.rounds,
            "checkpoint_round": self._saved_round,
            "ranks": self._spec.ranks,
            "seconds": self._stopwatch.seconds,
            "scored_with": self._method or None,
            "higher_is_better": self._higher_is_better,
            "directions": self._directions,
            "warnings": self._warnings,
        }
        self._folder.write_status(state, **details, **more)


def _has_own_classes(dataset: Dataset) -> bool:
    """Real sites do not tell which of several labels occur together."""
    return not (dataset.train.is_remote and dataset.multilabel)
