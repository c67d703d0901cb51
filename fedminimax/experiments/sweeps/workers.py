"""Processes that train one run after another, so that Python and PyTorch start once for each and not for each run."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Generator, Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tqdm import tqdm

from fedminimax.config.privacy import PRIVATE
from fedminimax.distributed.signals import STOPPING
from fedminimax.errors import BusyError, CollapsedError, DiskError, DivergedError, InputError, describe
from fedminimax.experiments.directions import check_direction
from fedminimax.runs.storage.logged import Run
from fedminimax.runs.storage.older_folders import entries_of_sweep_run
from fedminimax.utils.manifest import Entry, Kind, Manifest

LOG = "log.txt"
# Under a launcher these would make a worker take itself for one rank of many.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID", "SLURM_STEP_NUM_TASKS")


class Assignment(NamedTuple):
    """A run's settings, and what the sweep will judge it by."""

    settings: dict[str, Any]
    metric: str
    direction: str


class Ended(NamedTuple):
    folder: Path
    # "done", "diverged", "busy", "refused", "failed" or "disk"
    how: str
    reason: str = ""


class SweepWorker:
    def __init__(self, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.environment = environment
        self.line, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, environment))
        # A new process would first run the caller's script again, and a run needs nothing of it.
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = script
        theirs.close()

    def give(self, assignment: Assignment) -> None:
        self._folder = Path(assignment.settings["out"])
        with suppress(OSError):  # If it has died, `take` says so.
            self.line.send(assignment)

    def take(self) -> Ended:
        try:
            return Ended(self._folder, *self.line.recv())
        except (EOFError, OSError):
            self.process.join()
            killed = self.process.exitcode == -signal.SIGKILL
            cause = "was killed, perhaps for its memory. Lower --jobs" if killed else "crashed"
            return Ended(self._folder, "failed", f"its process {cause}.")


def train_all(runs: Iterator[Assignment], environments: list[dict[str, str]]) -> Generator[Ended, None, None]:
    """A worker for each environment. A run is taken from `runs` only when one of them is free."""
    workers: list[SweepWorker] = []
    busy: dict[Any, SweepWorker] = {}

    def employ(worker: SweepWorker | None, environment: dict[str, str]) -> None:
        if (assignment := next(runs, None)) is None:
            return
        if not (worker and worker.process.is_alive()):
            workers.append(worker := SweepWorker(environment))
        worker.give(assignment)
        busy[worker.line] = worker

    try:
        for environment in environments:
            employ(None, environment)
        while busy:
            worker = busy.pop(wait(list(busy))[0])
            yield worker.take()
            employ(worker, worker.environment)
    finally:
        for worker in workers:
            worker.line.close()
            worker.process.terminate()  # A run that is under way saves itself first.
        for worker in workers:
            worker.process.join()


def _serve(line: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    for name in RANK_VARIABLES:
        os.environ.pop(name, None)
    for number in STOPPING:
        signal.signal(number, signal.SIG_DFL)  # A run holds the signal until it has saved, and then ends the process.
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a stopped process would leave behind.
    threading.Thread(target=_follow_parent, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            line.send(_train(line.recv()))
            gc.collect()


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _train(assignment: Assignment) -> tuple[str, str]:
    # These import torch, which reads the environment that the worker has only just set.
    from fedminimax.experiments.sweeps.plan import config_of
    from fedminimax.training.callbacks import Event
    from fedminimax.training.entry import train

    def check_before_training(event: Event) -> None:
        """Only an evaluation shows which metrics a task has, and which of them is its first."""
        if event.round == 0:
            check_direction(Run.read(event.folder), assignment.metric, assignment.direction)

    settings = assignment.settings
    folder = Path(settings["out"])
    # The log has the exact figures, so a private run's lies with them.
    path = (folder / PRIVATE if settings.get("dp", "none") != "none" else folder) / LOG
    try:
        Manifest(path.parent, "sweep", entries_of_sweep_run).add(Entry(LOG, Kind.CHANGING))
        log = path.open("a", buffering=1, encoding="utf-8")
    except InputError as error:
        return "refused", str(error)
    except OSError as error:
        return "disk", f"cannot write to {folder}: {error.strerror}. Check the disk, then start the sweep again."
    with log, redirect_stdout(log), redirect_stderr(log):
        try:
            train(config_of(settings), callbacks=[check_before_training])
        except CollapsedError as error:  # Its status says so, and its curves are whole.
            print(f"error: {error}")
        except (DivergedError, InputError) as error:
            kinds = {DivergedError: "diverged", BusyError: "busy", DiskError: "disk"}
            with suppress(OSError):
                print(f"error: {error}")
            return kinds.get(type(error), "refused"), str(error)
        except Exception as error:
            traceback.print_exc()
            return "failed", f"{describe(error)}. The traceback is in {path}."
    return "done", ""
