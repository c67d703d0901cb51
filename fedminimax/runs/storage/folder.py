"""A run's folder: claiming it, clearing it, and its status."""

import itertools
import json
import os
import platform
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedminimax.config import migrations, stored
from fedminimax.config.model_files import BEST, LAST
from fedminimax.config.privacy import PRIVATE
from fedminimax.config.user_code import code_digests
from fedminimax.distributed.rank import Launch
from fedminimax.errors import CollapsedError, DivergedError, InputError, describe
from fedminimax.runs.storage import checkpoint_files
from fedminimax.runs.storage.contents import (
    DECIDING,
    EXACT_EVENTS,
    LISTED,
    RESULTS,
    SECRET,
    SHELVED,
    SHELVES,
    STATUS,
    FolderSpec,
    check_contents,
    outputs_in,
)
from fedminimax.runs.storage.lock import LOCK, FolderLock
from fedminimax.runs.storage.logged import ENDED
from fedminimax.runs.storage.resume import CODE_SETTINGS, past_the_end, status_of, stored_settings
from fedminimax.utils.files import PARTIAL, write_atomically, writing_to
from fedminimax.utils.outputs import Outputs, check_apart, head, named
from fedminimax.version import __version__

# A run that was just killed may take a moment to let go, and a dead node's lock on NFS lasts until its lease ends.
SECONDS_TO_WAIT_FOR_LOCK, SECONDS_TO_WAIT_ON_RESTART = 5, 150

Check = Callable[[Path, FolderSpec], None]


class RunFolder:
    """Holds the folder's lock until it is closed. The system drops the lock of a process that dies."""

    def __init__(self, spec: FolderSpec, launch: Launch, check: Check = check_contents) -> None:
        check_out(spec, check=check)
        self.spec = spec
        try:
            self.path = Path(spec.out) if spec.out else _new_folder(spec)
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {error.filename}: {error.strerror}. Choose another --out.") from None
        self.warnings: list[str] = []
        self._launch, self._code = launch, code_digests(getattr(spec, name) for name in (*CODE_SETTINGS, "dataset"))
        with writing_to(self.path):
            seconds = SECONDS_TO_WAIT_ON_RESTART if launch.restarted else SECONDS_TO_WAIT_FOR_LOCK
            self._lock = FolderLock(self.path, seconds)
        self.token = self._lock.token
        self.found = status_of(self.path)
        self._outputs = outputs_in(self.path)
        self.owns = self._outputs.owns
        self._parts = set(self.found.get("files", ())) - set(LISTED)

    def clear(self) -> None:
        """Remove what the earlier run wrote, and nothing else."""
        with writing_to(self.path):
            # A study that starts afresh for want of a checkpoint still needs the sums that it has opened.
            if self.spec.overwrite and "agreement.json" in self._outputs:
                _clear_shelves(self.path)
            _clear(self._outputs)
        self.found, self._parts = {}, set()

    def check_not_past(self, rounds: int) -> None:
        """The last checkpoint may lie before a saved model, which a shorter run would replace."""
        if self.found.get("round", 0) > rounds and (self.found.get("state") in ENDED or self._has_only_its_best()):
            raise past_the_end(self.path, self.found["round"], rounds)

    def start_afresh(self) -> None:
        """For a run with no checkpoint to go on from."""
        has_model = self.owns(LAST) or (PRIVATE in self._parts and outputs_in(self.path / PRIVATE).owns(LAST))
        if has_model or self._has_only_its_best(checkpoints_lost=bool(self.found.get("checkpoint_round"))):
            raise InputError(
                f"{self.path} holds a trained model, but no checkpoint to go on from. Choose another --out, or add "
                "--overwrite to replace it."
            )
        self.clear()

    def write(self, name: str, content: bytes, private: bool = False) -> None:
        """`name` may lie in a sub-folder."""
        with writing_to(self.path):
            self._outputs.write(name, content, locked=True, private=private)

    def adopt(self, *names: str) -> None:
        """Record files that are about to be written bit by bit. `contents.OPENINGS` says how each begins."""
        with writing_to(self.path):
            for name in names:
                self._outputs.claim(name)

    def remove(self, *names: str) -> None:
        """Remove those of the files that this run wrote."""
        with writing_to(self.path):
            self._outputs.remove(names)

    def forget_results(self) -> None:
        """Remove the files that describe the model which the run has delivered so far."""
        self.remove(*RESULTS)

    def keep_secret(self, key: str) -> None:
        """The key of the privacy noise. Rounds that a crash undid must get the same noise again, or they cost twice."""
        path = self.path / SECRET
        with writing_to(self.path):
            path.parent.mkdir(exist_ok=True)
            path.parent.chmod(0o700)
            if not path.exists():
                write_atomically(path, key.encode(), locked=True, private=True)
        if head(path) != key.encode():
            raise InputError(f"another launch has just begun this run in {self.path}. Run the command again.")

    def forget_secret(self) -> None:
        (self.path / SECRET).unlink(missing_ok=True)
        if PRIVATE in self._parts:
            (self.path / PRIVATE / SECRET).unlink(missing_ok=True)

    def list_subfolder(self, name: str) -> None:
        """For a run that is part of this one, such as a fold."""
        self._parts.add(name)
        self.amend_status("running")

    def read_config(self) -> dict[str, Any]:
        return stored_settings(self.path)

    def write_config(self, settings: Mapping[str, Any]) -> None:
        if self.owns("config.toml"):
            before = self.read_config()
            if any(before.get(name, 0) != settings.get(name, 0) for name in DECIDING):
                self.forget_results()
        self.write("config.toml", stored.as_toml(settings).encode())

    def write_status(self, state: str | BaseException, **details: Any) -> None:
        """`state` may be the exception that ended the run."""
        error = describe(state) if isinstance(state, Exception) else None
        versions = {"fedminimax": __version__, "python": platform.python_version()}
        versions |= {"torch": torch.__version__, "numpy": np.__version__}
        status = {"format": migrations.STATUS.number, "state": state_of(state), **details, "error": error}
        files = self._parts | {name for name in LISTED if name in self._outputs}
        status |= {"versions": versions, "launch": self._launch.names, "files": sorted(files)}
        status |= {"code": sorted({*self.found.get("code", ()), *self._code})}  # A resumed run may have had several.
        self.write(STATUS, json.dumps(status, indent=2).encode() + b"\n")

    def amend_status(self, state: str | BaseException, **details: Any) -> None:
        self.write_status(state, **{name: value for name, value in self.found.items() if name != "state"} | details)

    def close(self) -> None:
        self._lock.close()

    def _has_only_its_best(self, checkpoints_lost: bool = False) -> bool:
        """Not a run that crashed between checkpoints, since that makes its best model again as it goes on."""
        return self.owns(BEST) and (checkpoints_lost or self.read_config().get("checkpoints") is False)


def state_of(ending: str | BaseException) -> str:
    if isinstance(ending, str):
        return ending
    kinds: dict[type, str] = {CollapsedError: "collapsed", DivergedError: "diverged"}
    return kinds.get(type(ending), "failed" if isinstance(ending, Exception) else "interrupted")


def check_out(spec: FolderSpec, client_bytes: int = 0, check: Check = check_contents) -> None:
    """Refuse a folder with someone else's files, or whose disk cannot hold the clients' state. Nothing is written."""
    check_apart_from_data(spec)
    path = Path(spec.out or "runs").absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 - never raises
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write to {path}: {nearest} is not a writable folder. Choose another --out.")
    is_there = bool(spec.out) and nearest == path
    working = path / PRIVATE if spec.has_private_part else path
    shards = working.glob("checkpoint/clients-*") if client_bytes and is_there else ()
    reusable = sum(file.stat().st_size for file in shards)
    if client_bytes > (free := shutil.disk_usage(nearest).free + reusable):
        raise InputError(
            f"{spec.algorithm} needs {client_bytes / 1e9:,.1f} GB for its clients' state, and the disk of "
            f"{nearest} has {free / 1e9:,.1f} GB free. Choose another --out, or fewer --clients."
        )
    if is_there:
        with writing_to(path):
            check(path, spec)


def check_apart_from_data(spec: FolderSpec) -> None:
    """Before the data is read, of which an earlier run's files would be taken for a part."""
    path, data = Path(spec.out or "runs").absolute(), (spec.dataset, spec.test_data)
    # A run that an earlier release began below its data goes on there, and so do its parts.
    has_begun = holds_a_run(path.parent) or (holds_a_run(path) and not spec.overwrite)
    if not has_begun or str(path) in data:
        check_apart(path, data)


def holds_a_run(path: Path) -> bool:
    return bool(status_of(path))


def _clear(outputs: Outputs) -> None:
    """The status stays, so that a folder that is left half cleared is still known for a run's."""
    path, status = outputs.folder, status_of(outputs.folder)
    if STATUS not in outputs:
        return
    checkpoint_files.prune(path / "checkpoint", kept=[])
    for file in named(path, EXACT_EVENTS, f".+{re.escape(PARTIAL)}"):
        file.unlink()
    parts = (path / name for name in status.get("files", ()) if not (Path(name).anchor or ".." in Path(name).parts))
    for part in parts:
        if part != path and status_of(part):
            with closing(FolderLock(part, SECONDS_TO_WAIT_FOR_LOCK)):
                _clear(own := outputs_in(part))
                own.remove([STATUS])
                (part / LOCK).unlink()
            with suppress(OSError):  # Unless the user keeps something there.
                part.rmdir()
    # Last, since the record may take a part's status for its own, and a part without one would not be cleared.
    outputs.remove(name for name in outputs.names() if name != STATUS)


def _clear_shelves(path: Path) -> None:
    for shelf in SHELVES:
        for file in named(path / shelf, SHELVED):
            file.unlink()
        with suppress(OSError):  # It is not there, or the user keeps something in it.
            (path / shelf).rmdir()


def _new_folder(spec: FolderSpec) -> Path:
    names = [spec.task, *([spec.dataset] if spec.task != "saddle" else []), spec.algorithm]
    stem = "-".join([time.strftime("%Y%m%d-%H%M%S"), *(Path(name.rpartition(":")[2]).stem for name in names)])
    Path("runs").mkdir(exist_ok=True)
    path, attempts = Path("runs", stem).absolute(), itertools.count(2)
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        path = path.with_name(f"{stem}-{next(attempts)}")
