"""A run's folder: claiming it, clearing it, and its status."""

import itertools
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedminimax.cluster.launches import Launch
from fedminimax.config import Config, stored
from fedminimax.config.model_files import BEST, LAST
from fedminimax.config.user_code import code_digests
from fedminimax.errors import CollapsedError, DivergedError, InputError, describe
from fedminimax.files import write_atomically, writing_to
from fedminimax.runs import checkpoint_files
from fedminimax.runs.finding import CODE_SETTINGS, past_the_end, status_of, stored_settings
from fedminimax.runs.lock import LOCK, FolderLock
from fedminimax.runs.logged import ENDED, FORMAT, SAMPLES
from fedminimax.version import __version__

EVENTS = "events.out.tfevents.[0-9]*.fedminimax"
SECRET = "checkpoint/privacy.secret"
RUN_FILES = ("config.toml", "metrics.csv", LAST, "partition.png", "classes.png", EVENTS, SAMPLES)
# Only some runs write these, and users give their own files such names. So the status lists those that are the run's.
OPTIONAL_FILES: tuple[str, ...] = (BEST, "report.json", "folds.csv", "baselines.csv", "study.csv")
OPTIONAL_FILES += ("agreement.json", "sites.csv", "sites.log")
# A run that was just killed may take a moment to let go, and a dead node's lock on NFS lasts until its lease ends.
SECONDS_TO_WAIT_FOR_LOCK, SECONDS_TO_WAIT_ON_RESTART = 5, 150


class RunFolder:
    """Holds the folder's lock until it is closed. The system drops the lock of a process that dies."""

    def __init__(self, config: Config, launch: Launch) -> None:
        check_out(config)
        try:
            self.path = Path(config.out) if config.out else _new_folder(config)
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {error.filename}: {error.strerror}. Choose another --out.") from None
        self.warnings: list[str] = []
        self._launch, self._code = launch, code_digests(getattr(config, name) for name in (*CODE_SETTINGS, "dataset"))
        with writing_to(self.path):
            seconds = SECONDS_TO_WAIT_ON_RESTART if launch.restarted else SECONDS_TO_WAIT_FOR_LOCK
            self._lock = FolderLock(self.path, seconds)
        self.token = self._lock.token
        if not self._lock.works:
            self.warnings.append(f"{self.path} cannot be locked, so a second launch on it is not noticed.")
        self.found = status_of(self.path)
        self._listed = set(self.found.get("files", ()))

    def clear(self) -> None:
        """Remove what the earlier run wrote, and nothing else."""
        with writing_to(self.path):
            _clear(self.path)
        self.found, self._listed = {}, set()

    def check_not_past(self, rounds: int) -> None:
        """The last checkpoint may lie before a finished model, which a shorter run would replace."""
        if self.found.get("state") in ENDED and self.found.get("round", 0) > rounds:
            raise past_the_end(self.path, self.found["round"], rounds)

    def start_afresh(self) -> None:
        """For a run with no checkpoint to go on from."""
        if self.found and (self.path / LAST).exists():
            raise InputError(
                f"{self.path} holds a trained model, but no checkpoint to go on from. Choose another --out, or add "
                "--overwrite to replace it."
            )
        self.clear()

    def write(self, name: str, content: bytes) -> None:
        with writing_to(self.path):
            write_atomically(self.path / name, content, locked=True)
        if name in OPTIONAL_FILES:
            self._listed.add(name)

    def adopt(self, *names: str) -> None:
        """List optional files that are written bit by bit."""
        self._listed.update(names)

    def remove(self, *names: str) -> None:
        """Remove those of the optional files that this run wrote."""
        with writing_to(self.path):
            for name in self._listed.intersection(names):
                (self.path / name).unlink(missing_ok=True)
        self._listed -= set(names)

    def keep_secret(self, fresh: str) -> str:
        """The key of the privacy noise. Rounds that a crash undid must get the same noise again, or they cost twice."""
        path = self.path / SECRET
        with writing_to(self.path):
            path.parent.mkdir(exist_ok=True)
            path.parent.chmod(0o700)
            if path.exists() and re.fullmatch(r"[0-9a-f]{64}", kept := path.read_text(errors="replace")):
                return kept
            write_atomically(path, fresh.encode(), locked=True, private=True)
        return fresh

    def forget_secret(self) -> None:
        (self.path / SECRET).unlink(missing_ok=True)

    def list_subfolder(self, name: str) -> None:
        """For a run that is part of this one, such as a fold."""
        self._listed.add(name)
        self.amend_status("running")

    def read_config(self) -> dict[str, Any]:
        return stored_settings(self.path)

    def write_config(self, settings: Mapping[str, Any]) -> None:
        self.write("config.toml", stored.as_toml(settings).encode())

    def write_status(self, state: str | BaseException, **details: Any) -> None:
        """`state` may be the exception that ended the run."""
        error = describe(state) if isinstance(state, Exception) else None
        if isinstance(state, BaseException):
            kinds: dict[type, str] = {CollapsedError: "collapsed", DivergedError: "diverged"}
            state = kinds.get(type(state), "failed" if error else "interrupted")
        versions = {"fedminimax": __version__, "python": platform.python_version()}
        versions |= {"torch": torch.__version__, "numpy": np.__version__}
        status = {"format": FORMAT, "state": state, **details, "error": error, "versions": versions}
        status |= {"launch": self._launch.names, "files": sorted(self._listed)}
        status |= {"code": sorted({*self.found.get("code", ()), *self._code})}  # A resumed run may have had several.
        self.write("status.json", json.dumps(status, indent=2).encode() + b"\n")

    def amend_status(self, state: str | BaseException, **details: Any) -> None:
        self.write_status(state, **{name: value for name, value in self.found.items() if name != "state"} | details)

    def close(self) -> None:
        self._lock.close()


def check_out(config: Config, client_bytes: int = 0) -> None:
    """Refuse a folder with someone else's files, or whose disk cannot hold the clients' state. Nothing is written."""
    path = Path(config.out or "runs").absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 - never raises
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write to {path}: {nearest} is not a writable folder. Choose another --out.")
    is_there = bool(config.out) and nearest == path
    reusable = (
        sum(file.stat().st_size for file in path.glob("checkpoint/clients-*")) if client_bytes and is_there else 0
    )
    if client_bytes > (free := shutil.disk_usage(nearest).free + reusable):
        raise InputError(
            f"{config.algorithm} needs {client_bytes / 1e9:,.1f} GB for its clients' state, and the disk of "
            f"{nearest} has {free / 1e9:,.1f} GB free. Choose another --out, or fewer --clients."
        )
    if is_there and not status_of(path):
        patterns = ("status.json", *RUN_FILES, *OPTIONAL_FILES, f"checkpoint/{checkpoint_files.MANIFESTS}")
        for file in (file for pattern in patterns for file in path.glob(pattern)):
            raise InputError(f"{file} is not from a run, and training would replace it. Choose another --out.")


def holds_a_run(path: Path) -> bool:
    return bool(status_of(path))


def _clear(path: Path) -> None:
    """The status stays, so that a folder that is left half cleared is still known for a run's."""
    if not (status := status_of(path)):
        return
    checkpoint_files.prune(path / "checkpoint", kept=[])
    # Runs from before the list of files gave their event files the usual names.
    patterns = (*RUN_FILES, *(() if "files" in status else ("events.out.tfevents.*",)))
    for file in (file for pattern in patterns for suffix in ("", ".partial") for file in path.glob(pattern + suffix)):
        file.unlink()
    for part in (path / name for name in status.get("files", ()) if Path(name).name == name != ".."):
        if part.name in OPTIONAL_FILES:
            part.unlink(missing_ok=True)
        elif status_of(part):
            with closing(FolderLock(part, SECONDS_TO_WAIT_FOR_LOCK)):
                _clear(part)
                for name in ("status.json", LOCK):
                    (part / name).unlink(missing_ok=True)
            with suppress(OSError):  # Unless the user keeps something there.
                part.rmdir()


def _new_folder(config: Config) -> Path:
    names = [config.task, *([config.dataset] if config.task != "saddle" else []), config.algorithm]
    stem = "-".join([time.strftime("%Y%m%d-%H%M%S"), *(Path(name.rpartition(":")[2]).stem for name in names)])
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path
