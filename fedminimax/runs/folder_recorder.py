"""Rank 0's recorder: keeps the run folder, TensorBoard and the terminal in step."""

import json
import shlex
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from fedminimax.config import Config
from fedminimax.errors import InputError
from fedminimax.files import writing_to
from fedminimax.runs import pictures
from fedminimax.runs.board import Board
from fedminimax.runs.folder import FORMAT, SAMPLES, RunFolder
from fedminimax.runs.model_file import model_file
from fedminimax.runs.plan import describe_run
from fedminimax.runs.progress import Progress, figures, warn
from fedminimax.runs.recorder import Ending, Opening, Recorder, Row
from fedminimax.runs.stopwatch import Stopwatch
from fedminimax.runs.summary import describe_report
from fedminimax.tasks import Evaluation, Task

# Drawing takes longer than a small model's round, so there is a picture after each such part of the run.
PICTURES_PER_RUN = 4


class FolderRecorder(Recorder):
    def __init__(self, folder: RunFolder, config: Config, ranks: int, stopwatch: Stopwatch) -> None:
        self._folder, self._config, self._ranks, self._stopwatch = folder, config, ranks, stopwatch
        self._round, self._last_picture = 0, 0
        self._saved_round: int | None = None
        self._settings: Mapping[str, Any] = {}
        self._metrics: Row = {}
        self._method = ""
        self._warnings: list[str] = []
        self._collapsed = False

    def begin(self, opening: Opening) -> None:
        folder, saved = self._folder, opening.saved
        self._settings, self._round = opening.settings, opening.round
        for warning in (*opening.warnings, *folder.warnings):
            self._warn(warning)
        print(describe_run(opening.engine, opening.partition, self._ranks), f"{'out':<8} {folder.path}", sep="\n")
        if saved:
            self._saved_round = opening.round
            self._metrics, self._method, self._last_picture = saved["metrics"], saved["method"], saved["last_picture"]
            print(f"Resuming from round {opening.round}.")
        sys.stdout.flush()
        self._write_status("running")
        folder.write_config(opening.settings)
        with writing_to(folder.path):
            self._board = Board(folder.path, opening.round + 1 if saved else 0, kept=saved.get("events", {}))
            if saved:
                self._rewind(opening.rows)
            else:
                picture = pictures.partition_picture(opening.partition, opening.engine.game.task.dataset)
                folder.write("partition.png", picture)
                self._board.add_picture("partition", 0, picture)
        self._progress = Progress(opening.round, self._config.rounds)

    def round_done(self, round: int) -> None:
        self._round = round
        self._progress.advance()

    def evaluated(self, row: Row, extras: Row, evaluation: Evaluation) -> None:
        round = self._round
        with writing_to(self._folder.path):
            if not round:
                self._board.add_settings(self._settings, evaluation.metrics)
                if evaluation.method:
                    self._board.add_text("scored_with", evaluation.method)
                    self._progress.say(f"{'scores':<8} {evaluation.method}")
            self._metrics, self._method = evaluation.metrics, evaluation.method
            with (self._folder.path / "metrics.csv").open("ab") as file:
                file.write(_lines([row.values()] if round else [row, row.values()]))
            self._draw(evaluation)
            self._board.add_scalars(round, {**row, **extras})
        self._progress.show(round, {**evaluation.metrics, "train_loss": row["train_loss"]})
        if round and evaluation.collapse and not self._collapsed:
            self._collapsed = True
            rate = f"--primal-lr (now {self._config.primal_lr:g})"
            self._warn(f"training has collapsed by round {round}: {evaluation.collapse}. Lower {rate}.")
        self._write_status("running")

    def state_dict(self) -> dict[str, Any]:
        shown = {"metrics": self._metrics, "method": self._method, "last_picture": self._last_picture}
        return {"events": self._board.sizes(), **shown}

    def saved(self) -> None:
        self._saved_round = self._round
        self._write_status("running")

    def save_model(self, name: str, task: Task, facts: dict[str, Any]) -> None:
        self._folder.write(name, model_file(task, facts))

    def end(self, ending: Ending) -> None:
        path, seconds = self._folder.path, self._stopwatch.seconds["training"]
        if ending.report:
            report = {"format": FORMAT, "round": self._round, **ending.report}
            self._folder.write("report.json", json.dumps(report, indent=2).encode() + b"\n")
        self._close()
        self._write_status(ending.state, reason=ending.reason or None, best_round=ending.best_round)
        if ending.report:
            print(describe_report(ending.report))
        if ending.state == "finished":
            early = f", {ending.reason}" if ending.reason else ""
            print(f"Finished round {self._round} after {seconds:.1f} s of training{early}: {figures(self._metrics)}")
        else:
            resume = f" To go on: fedminimax --out {shlex.quote(str(path))}" if self._saved_round is not None else ""
            print(f"Stopped by {ending.reason} after round {self._round}.{resume}", file=sys.stderr)
        if ending.best_round is not None:
            print(f"Best by validation: round {ending.best_round}, in best.safetensors")
        if self._method:
            print(f"Scored with: {self._method}")
        print(f"Run folder: {path}\nTo see it: tensorboard --logdir {shlex.quote(str(path))}", flush=True)

    def fail(self, error: BaseException) -> None:
        with suppress(OSError, AttributeError):  # The disk may be full, and the run may not have begun.
            self._close()
        with suppress(InputError):
            self._folder.write_failure(error, **self._details())

    def _rewind(self, rows: list[Row]) -> None:
        """Take back what was logged after the checkpoint."""
        self._folder.write("metrics.csv", _lines([rows[0], *(row.values() for row in rows)]))
        for path in self._folder.path.glob(SAMPLES):
            if (round := path.stem.removeprefix("samples-")).isdigit() and int(round) > rows[-1]["round"]:
                path.unlink()

    def _draw(self, evaluation: Evaluation) -> None:
        round, rounds = self._round, self._config.rounds
        if evaluation.samples is not None:
            grid = pictures.grid_picture(*evaluation.samples)
            self._folder.write(f"samples-{round:06}.png", grid)
            self._board.add_picture("samples", round, grid)
        if round == rounds or round - self._last_picture >= rounds / PICTURES_PER_RUN:
            self._last_picture = round
            if evaluation.roc:
                self._board.add_picture("roc", round, pictures.roc_picture(evaluation.roc))
            if evaluation.class_shares:
                histogram = pictures.class_histogram(evaluation.class_shares)
                self._folder.write("classes.png", histogram)
                self._board.add_picture("classes", round, histogram)

    def _close(self) -> None:
        self._progress.close()
        self._board.close()

    def _warn(self, message: str) -> None:
        self._warnings.append(message)
        warn(message)

    def _write_status(self, state: str, **more: Any) -> None:
        self._folder.write_status(state, **self._details(), **more)

    def _details(self) -> dict[str, Any]:
        return {
            "round": self._round,
            "rounds": self._config.rounds,
            "checkpoint_round": self._saved_round,
            "ranks": self._ranks,
            "seconds": self._stopwatch.seconds,
            "scored_with": self._method or None,
            "warnings": self._warnings,
        }


def _lines(rows: Iterable[Iterable[Any]]) -> bytes:
    return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()
