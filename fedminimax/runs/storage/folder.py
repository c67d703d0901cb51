"""A run's folder: claiming it, clearing it, and its status."""

import itertools
import json
import os
import platform
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedminimax.config import migrations, stored
from fedminimax.config.model_files import BEST, LAST, PERSONAL, PERSONAL_FIGURES
from fedminimax.config.privacy import PRIVATE
from fedminimax.distributed.rank import Launch
from fedminimax.errors import CollapsedError, DivergedError, InputError, describe
from fedminimax.runs.storage import ownership
from fedminimax.runs.storage.contents import CONFIG, OPENINGS, PATTERNS, RESULTS, SECRET, STATUS, FolderSpec
from fedminimax.runs.storage.logged import ENDED
from fedminimax.runs.storage.resume import past_the_end, status_of, stored_settings
from fedminimax.utils.capacity import check_disk
from fedminimax.utils.files import write_atomically, writing_to
from fedminimax.utils.manifest import Entry, Kind, Manifest
from fedminimax.utils.outputs import check_apart, head
from fedminimax.version import __version__

# A run that was just killed may take a moment to let go, and a dead node's lock on NFS lasts until its lease ends.
SECONDS_TO_WAIT_FOR_LOCK = 5
SECONDS_TO_WAIT_ON_RESTART = 150
# The settings by which a resumed run can deliver another model without playing a round.
DECIDING = ("patience", "fine_tune_steps")
DELIVERED = (LAST, BEST, PERSONAL, PERSONAL_FIGURES, "report.json")


class RunFolder:
    """The folder of a run that is under way. It holds the lock until it is closed, and lists all that it writes."""

    def __init__(self, spec: FolderSpec, launch: Launch) -> None:
        check_out(spec)
        self.spec = spec
        try:
            self.path = Path(spec.out) if spec.out else _new_folder(spec)
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {error.filename}: {error.strerror}. Choose another --out.") from None
        self.warnings: list[str] = []
        self._launch = launch
        with writing_to(self.path):
            seconds = SECONDS_TO_WAIT_ON_RESTART if launch.restarted else SECONDS_TO_WAIT_FOR_LOCK
            self._lock = ownership.take_lock(ownership.manifest_in(self.path), seconds)
            # It is read again, since the lock's last holder may have written more.
            self._manifest = ownership.manifest_in(self.path)
            self._manifest.add(*(Entry(pattern, Kind.PATTERN, opening) for pattern, opening in PATTERNS.items()))
        self.token = self._lock.token
        # The status with which the run was found.
        self.found = status_of(self.path)
        # Which settings the first command gave, and which the data settled.
        self.origins: dict[str, list[str]] = {} if spec.overwrite else self.found.get("origins", {})
        # The files that `write` leaves as they are.
        self.kept: set[str] = set()

    def owns(self, name: str) -> bool:
        return self._manifest.owns(name)

    def has_part(self, name: str) -> bool:
        return name in self._manifest.names(Kind.PART)

    def clear(self) -> None:
        """Remove what the earlier run wrote, and nothing else."""
        with writing_to(self.path):
            ownership.clear(self._manifest, self.spec.overwrite, SECONDS_TO_WAIT_FOR_LOCK)
        self.found = {}

    def check_not_past(self, rounds: int) -> None:
        """Refuse a shorter run, which would replace a model that was saved after the last checkpoint."""
        if self.found.get("round", 0) > rounds and (self.found.get("state") in ENDED or self._has_only_its_best()):
            raise past_the_end(self.path, self.found["round"], rounds)

    def start_afresh(self) -> None:
        """Clear the folder of a run that has no checkpoint to go on from, unless a trained model would be lost."""
        has_private_model = self.has_part(PRIVATE) and ownership.manifest_in(self.path / PRIVATE).owns(LAST)
        has_model = self.owns(LAST) or has_private_model
        if has_model or self._has_only_its_best(checkpoints_lost=bool(self.found.get("checkpoint_round"))):
            raise InputError(
                f"{self.path} holds a trained model, but no checkpoint to go on from. Choose another --out, or add "
                "--overwrite to replace it."
            )
        self.clear()

    def keep_delivered(self) -> None:
        """Keep a finished run's models and report until it goes on, since another release might write other ones."""
        if self.found.get("state") == "finished" or self.found.get("has_finished_model"):
            self.kept = {name for name in DELIVERED if self.owns(name)}

    def write(self, name: str, content: bytes, private: bool = False) -> None:
        if name in self.kept:
            return
        with writing_to(self.path):
            self._manifest.write(name, content, opening=OPENINGS.get(name), locked=True, private=private)

    def adopt(self, *names: str) -> None:
        """List files that are about to be written bit by bit. `contents.OPENINGS` says how each begins."""
        with writing_to(self.path):
            self._manifest.add(*(Entry(name, Kind.CHANGING, OPENINGS[name]) for name in names))

    def add_part(self, name: str) -> None:
        """List the sub-folder of a run that is part of this one, such as a fold."""
        with writing_to(self.path):
            if not self.has_part(name):
                ownership.check_part(self._manifest, name, self.spec.overwrite)
                self._manifest.add(Entry(name, Kind.PART))

    def add_subfolder(self, name: str) -> Manifest:
        """List a sub-folder that holds files of this run, and return the manifest through which to write them."""
        with writing_to(self.path):
            self._manifest.add(Entry(name, Kind.FOLDER))
        return ownership.manifest_in(self.path / name)

    def remove(self, *names: str) -> None:
        """Remove those of the files that this run wrote."""
        with writing_to(self.path):
            self._manifest.remove(names)

    def forget_results(self) -> None:
        """Remove the files that describe the model which the run has delivered so far."""
        self.kept = set()
        with writing_to(self.path):
            self._manifest.remove(RESULTS)
            for name in self._manifest.names(Kind.FOLDER):
                if not self.has_part(name):
                    ownership.manifest_in(self.path / name).remove(RESULTS)

    def keep_secret(self, key: str) -> None:
        """Store the key of the privacy noise. Rounds that a crash undid must get the same noise, or they cost twice."""
        path = self.path / SECRET
        with writing_to(self.path):
            path.parent.mkdir(exist_ok=True)
            path.parent.chmod(0o700)
            if not path.exists():
                write_atomically(path, key.encode(), locked=True, private=True)
        if head(path) != key.encode():
            raise InputError(f"another launch has just begun this run in {self.path}. Run the command again.")

    def read_config(self) -> dict[str, Any]:
        return stored_settings(self.path)

    def write_config(self, settings: Mapping[str, Any]) -> None:
        if self.owns(CONFIG):
            before = self.read_config()
            changed = [name for name in DECIDING if before.get(name, 0) != settings.get(name, 0)]
            if changed:
                self.forget_results()
            if self.origins:
                self.origins["settled"] = [name for name in self.origins["settled"] if name not in changed]
        self.write(CONFIG, stored.as_toml(settings).encode())

    def write_status(self, state: str | BaseException, **details: Any) -> None:
        """`state` may be the exception that ended the run."""
        status = {
            "format": migrations.STATUS.number,
            "state": state_of(state),
            **details,
            "error": describe(state) if isinstance(state, Exception) else None,
            "versions": {
                "fedminimax": __version__,
                "python": platform.python_version(),
                "torch": torch.__version__,
                "numpy": np.__version__,
            },
            "launch": self._launch.names,
            "files": ownership.listed_names(self._manifest),
            "code": sorted({*self.found.get("code", ()), *self.spec.code}),  # A resumed run may have had several.
        }
        if self.kept and "finished" in self.found:  # A run that is only opened again keeps its date and its release.
            status["finished"] = self.found["finished"]
        elif status["state"] == "finished" and not self.kept:
            status["finished"] = {"date": time.strftime("%Y-%m-%d"), "release": __version__}
        if self.origins:
            status["origins"] = self.origins
        if self.kept and status["state"] != "finished":  # This launch may stop early, as in its baselines.
            status["has_finished_model"] = True
        self.write(STATUS, json.dumps(status, indent=2).encode() + b"\n")

    def amend_status(self, state: str | BaseException, **details: Any) -> None:
        found = {name: value for name, value in self.found.items() if name not in ("state", "has_finished_model")}
        self.write_status(state, **found | details)

    def close(self) -> None:
        self._lock.close()

    def _has_only_its_best(self, checkpoints_lost: bool = False) -> bool:
        """A run that crashed between checkpoints does not count, since it makes its best model again as it goes on."""
        return self.owns(BEST) and (checkpoints_lost or self.read_config().get("checkpoints") is False)


def state_of(ending: str | BaseException) -> str:
    if isinstance(ending, str):
        return ending
    kinds: dict[type, str] = {CollapsedError: "collapsed", DivergedError: "diverged"}
    return kinds.get(type(ending), "failed" if isinstance(ending, Exception) else "interrupted")


def check_out(spec: FolderSpec, client_bytes: int = 0) -> None:
    """Refuse a folder with someone else's files, or whose disk cannot hold the clients' state. Nothing is written."""
    check_apart_from_data(spec)
    path = Path(spec.out or "runs").absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 - never raises
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write to {path}: {nearest} is not a writable folder. Choose another --out.")
    is_there = bool(spec.out) and nearest == path
    working = path / PRIVATE if spec.has_private_part else path
    shards = working.glob("checkpoint/clients-*") if client_bytes and is_there else ()
    needed = client_bytes - sum(file.stat().st_size for file in shards)
    work = f"keeping the clients' state of {spec.algorithm}"
    check_disk(work, needed, path, "Choose another --out, or fewer --clients.")
    if is_there:
        with writing_to(path):
            ownership.check_contents(path, spec.overwrite)


def check_apart_from_data(spec: FolderSpec) -> None:
    """Refuse a folder inside the data. This comes before the data is read, which would take in the run's files."""
    path = Path(spec.out or "runs").absolute()
    data = (spec.dataset, spec.test_data)
    # A run that an earlier release began below its data goes on there, and so do its parts.
    has_begun = holds_a_run(path.parent) or (holds_a_run(path) and not spec.overwrite)
    if not has_begun or str(path) in data:
        check_apart(path, data)


def holds_a_run(path: Path) -> bool:
    return bool(status_of(path))


def _new_folder(spec: FolderSpec) -> Path:
    names = [spec.task, *([spec.dataset] if spec.task != "saddle" else []), spec.algorithm]
    stem = "-".join([time.strftime("%Y%m%d-%H%M%S"), *(Path(name.rpartition(":")[2]).stem for name in names)])
    Path("runs").mkdir(exist_ok=True)
    path = Path("runs", stem).absolute()
    attempts = itertools.count(2)
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        path = path.with_name(f"{stem}-{next(attempts)}")
