"""Rank 0's recorder: keeps the run folder, TensorBoard and the terminal in step."""

import platform
import shlex
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import numpy as np
import torch

from fedminimax.config import Config
from fedminimax.data import Partition
from fedminimax.errors import DivergedError, InputError, describe
from fedminimax.federation.engine import Engine
from fedminimax.runs import pictures
from fedminimax.runs.board import Board
from fedminimax.runs.folder import RunFolder
from fedminimax.runs.plan import describe_run
from fedminimax.runs.progress import Progress, figures, warn
from fedminimax.runs.recorder import Recorder
from fedminimax.runs.stopwatch import Stopwatch
from fedminimax.tasks import Evaluation, Task
from fedminimax.version import __version__

# Drawing takes longer than a small model's round, so there is a picture after each such part of the run.
PICTURES_PER_RUN = 4


class FolderRecorder(Recorder):
    def __init__(self, config: Config, ranks: int, stopwatch: Stopwatch) -> None:
        self._config, self._ranks, self._stopwatch = config, ranks, stopwatch
        self._round, self._last_picture = 0, 0
        self._settings: Mapping[str, Any] = {}
        self._metrics: Mapping[str, float] = {}
        self._method = ""
        self._warnings: list[str] = []
        self._collapsed = False
        self._progress: Progress | None = None
        self._folder = RunFolder.create(config)
        super().__init__(self._folder.path)
        try:
            self._write_status("running")
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        self._board = Board(self.path)

    def begin(self, settings: Mapping[str, Any], engine: Engine, partition: Partition, warnings: list[str]) -> None:
        for warning in warnings:
            self._warn(warning)
        print(describe_run(engine, partition, self._ranks), f"{'out':<8} {self.path}", sep="\n", flush=True)
        self._settings = settings
        self._folder.write_config(settings)
        picture = pictures.partition_picture(partition, engine.game.task.dataset)
        self._folder.write("partition.png", picture)
        self._board.add_picture("partition", 0, picture)
        self._progress = Progress(self._config.rounds)

    def round_done(self, round: int) -> None:
        assert self._progress is not None
        self._round = round
        self._progress.advance()

    def evaluated(self, row: Mapping[str, float], extras: Mapping[str, float], evaluation: Evaluation) -> None:
        assert self._progress is not None
        round = self._round
        if not self._metrics:
            self._board.add_settings(self._settings, evaluation.metrics)
            if evaluation.method:
                self._board.add_text("scored_with", evaluation.method)
                self._progress.say(f"{'scores':<8} {evaluation.method}")
        self._metrics, self._method = evaluation.metrics, evaluation.method
        self._folder.append_metrics(row)
        self._draw(evaluation)
        self._board.add_scalars(round, {**row, **extras})
        self._progress.show(round, {**evaluation.metrics, "train_loss": row["train_loss"]})
        if round and evaluation.collapse and not self._collapsed:
            self._collapsed = True
            rate = f"--primal-lr (now {self._config.primal_lr:g})"
            self._warn(f"training has collapsed by round {round}: {evaluation.collapse}. Lower {rate}.")
        self._write_status("running")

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

    def save_model(self, task: Task) -> None:
        self._folder.write_model(task.model, task.dataset)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._progress:
            self._progress.close()
        self._write_status(_state_after(error), error)
        if error is None:
            seconds = self._stopwatch.seconds["training"]
            print(f"Finished round {self._round} after {seconds:.1f} s of training: {figures(self._metrics)}")
            if self._method:
                print(f"Scored with: {self._method}")
            print(f"Run folder: {self.path}\nTo see it: tensorboard --logdir {shlex.quote(str(self.path))}", flush=True)
        self._board.close()

    def _warn(self, message: str) -> None:
        self._warnings.append(message)
        warn(message)

    def _write_status(self, state: str, error: BaseException | None = None) -> None:
        versions = {"fedminimax": __version__, "python": platform.python_version()}
        status = {
            "state": state,
            "round": self._round,
            "rounds": self._config.rounds,
            "ranks": self._ranks,
            "versions": versions | {"torch": torch.__version__, "numpy": np.__version__},
            "seconds": self._stopwatch.seconds,
            "scored_with": self._method or None,
            "warnings": self._warnings,
            "error": describe(error) if isinstance(error, Exception) else None,
        }
        self._folder.write_status(status)


def _state_after(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return "diverged" if isinstance(error, DivergedError) else "failed"
