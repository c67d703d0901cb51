"""Writing files so that a reader never takes half of one for whole."""

import errno
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from fedminimax.errors import DiskError, InputError

# No file of a user's ends so.
PARTIAL = ".fedminimax.partial"


def usual_state_dir() -> Path:
    """Return the folder of what belongs to the user and must outlast any run, such as keys."""
    return Path(os.getenv("XDG_STATE_HOME") or Path.home() / ".local/state", "fedminimax")


@contextmanager
def atomic_file(path: Path, *, locked: bool = False, private: bool = False) -> Iterator[BinaryIO]:
    """Under a lock, the partial file has a fixed name, so that the next try replaces what a killed one left."""
    partial = path.with_name(path.name + ("" if locked else f".{os.getpid()}") + PARTIAL)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, *, locked: bool = False, private: bool = False) -> None:
    with atomic_file(path, locked=locked, private=private) as file:
        file.write(content)


@contextmanager
def result_file(out: Path, option: str = "--out") -> Iterator[BinaryIO]:
    """An `atomic_file` and its folders, at a place that the user has chosen with `option`."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(out) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror or error}. Choose another {option}.") from None


class Sealed(NamedTuple):
    """What it takes to tell that a file is still as it was written."""

    name: str
    size: int
    crc32: int

    def is_whole_in(self, folder: Path) -> bool:
        size = crc32 = 0
        with suppress(OSError), (folder / self.name).open("rb") as file:
            while piece := file.read(1 << 20):
                size, crc32 = size + len(piece), zlib.crc32(piece, crc32)
        return (size, crc32) == (self.size, self.crc32)


def write_sealed(path: Path, pieces: Iterable[bytes | memoryview]) -> Sealed:
    """Write without waiting for the disk. `make_durable` waits."""
    crc32 = 0
    try:
        with path.open("wb") as file:
            for piece in pieces:
                file.write(piece)
                crc32 = zlib.crc32(piece, crc32)
            return Sealed(path.name, file.tell(), crc32)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def make_durable(path: Path) -> None:
    """Wait until a file, or a folder's list of files, would survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Not every file system can do it for a folder.
            raise


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failure to write a run's files into a message."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space" if full else "Check the folder and its disk"
        raise DiskError(
            f"cannot write to {folder}: {error.strerror}. {fix}, then start the run again to go on from its last "
            "checkpoint."
        ) from None
