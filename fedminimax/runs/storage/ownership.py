"""Checking, locking and clearing a run's folder by its manifest. Importable without torch."""

import re
from contextlib import closing
from pathlib import Path

from fedminimax.config.model_files import LAST
from fedminimax.errors import InputError
from fedminimax.runs.storage import older_folders
from fedminimax.runs.storage.contents import (
    ACCOUNTS,
    CHECKPOINT,
    CONFIG,
    FILES,
    FOLDS,
    PARTS,
    PATTERNS,
    SAMPLES,
    SECRET,
    SHELVES,
    STATUS,
)
from fedminimax.runs.storage.lock import LOCK, FolderLock
from fedminimax.utils.files import PARTIAL
from fedminimax.utils.manifest import Entry, Kind, Manifest, remove_if_empty
from fedminimax.utils.outputs import named


def manifest_in(folder: Path) -> Manifest:
    return Manifest(folder, "train", older_folders.entries_of_run)


def listed_names(manifest: Manifest) -> list[str]:
    """Return the run's parts and its main files, as its status repeats them for readers."""
    listed = [name for name in FILES if name in manifest and name not in (LOCK, STATUS)]
    files = [name for name in listed if (manifest.folder / name).exists()]
    return sorted([*manifest.names(Kind.PART), *files])


def check_contents(folder: Path, overwrite: bool) -> None:
    """Refuse a folder in which someone else's file, or another run, has one of a run's names. Nothing is written."""
    manifest = manifest_in(folder)
    for path in named(folder, CHECKPOINT):
        _check_is_folder(path)
    manifest.check(*(name for pattern in PATTERNS for name in manifest.fitting(pattern)))
    if overwrite or not manifest.owns(STATUS):
        manifest.check(*FILES, *manifest.fitting(SAMPLES))
        parts = [path.name for path in named(folder, *PARTS)]
    else:
        # A run that goes on is stopped only by what it has written, or is sure to write.
        manifest.check(LOCK, CONFIG, "metrics.csv", "report.json", LAST, *manifest.files())
        parts = manifest.names(Kind.PART)
    for name in parts:
        check_part(manifest, name, overwrite)


def check_part(manifest: Manifest, name: str, overwrite: bool) -> None:
    part = manifest.folder / name
    if not part.exists():
        return
    _check_is_folder(part)
    # Folds that were trained one by one, as by a SLURM array, may be gathered. They are not this run's to clear.
    may_gather = re.fullmatch(FOLDS, name) and not overwrite
    if _is_a_run_of_its_own(manifest, name) and not may_gather:
        raise InputError(f"{part} is a run of its own, and would be replaced. Move it, or choose another --out.")
    check_contents(part, overwrite)


def take_lock(manifest: Manifest, seconds_to_wait: float) -> FolderLock:
    # Where the lock is listed already, another run may hold it, and its manifest must not be rewritten under it.
    if not manifest.owns(LOCK):
        manifest.add(Entry(LOCK, Kind.CHANGING))
    return FolderLock(manifest.folder, seconds_to_wait)


def clear(manifest: Manifest, overwrite: bool, seconds_to_wait: float) -> None:
    """Remove what the run has written, but for its lock and its status, by which a half-cleared folder is known."""
    for name in manifest.names(Kind.PART, Kind.FOLDER):
        subfolder = manifest.folder / name
        is_anothers = _is_a_run_of_its_own(manifest, name)
        if is_anothers or not subfolder.is_dir() or _clear_subfolder(subfolder, overwrite, seconds_to_wait):
            manifest.forget([name])
    for subfolder_name in ("", CHECKPOINT, *SHELVES):
        for path in named(manifest.folder / subfolder_name, f".+{re.escape(PARTIAL)}"):
            path.unlink(missing_ok=True)
    # The key of the noise goes first, so that no later run can take it over. Then go the checkpoints.
    names = dict.fromkeys([*(name for pattern in PATTERNS for name in manifest.fitting(pattern)), *manifest.files()])
    manifest.remove([name for name in names if not _outlasts_clearing(name, overwrite)])


def _is_a_run_of_its_own(manifest: Manifest, name: str) -> bool:
    return name not in manifest.names(Kind.PART) and manifest_in(manifest.folder / name).owns(STATUS)


def _outlasts_clearing(name: str, overwrite: bool) -> bool:
    if name in (LOCK, STATUS, *ACCOUNTS):
        return True
    # A run that starts afresh for want of a checkpoint still needs its noise, and the sums that it has opened.
    return not overwrite and (name == SECRET or name.partition("/")[0] in SHELVES)


def _clear_subfolder(folder: Path, overwrite: bool, seconds_to_wait: float) -> bool:
    """Return whether nothing of the run is left there."""
    with closing(take_lock(manifest_in(folder), seconds_to_wait)):
        manifest = manifest_in(folder)
        manifest.store()  # A half-cleared folder could not be migrated again.
        clear(manifest, overwrite, seconds_to_wait)
        manifest.remove([STATUS])
        if any(name != LOCK and manifest.owns(name) for name in manifest.files()) or manifest.names(Kind.PART):
            return False
        manifest.remove([LOCK])
        manifest.forget(manifest.names(*Kind))
    remove_if_empty(folder)
    return True


def _check_is_folder(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path} is a file, where the run needs a folder. Move it away, or choose another --out.")
