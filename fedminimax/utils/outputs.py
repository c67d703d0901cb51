"""Telling a command's own output from every other file. Only the first is ever replaced or removed.

A file that stands alone is known by a signature in it, and `check_replaceable` takes the test for that. The files of a
folder are known by its manifest (`manifest.py`).
"""

import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from fedminimax.errors import InputError

# The signature and the IHDR chunk, with which every PNG begins.
PNG_HEADER_BYTES = 33


def check_replaceable(
    path: Path, command: str, is_own: Callable[[Path], object] = lambda path: False, option: str = "--out"
) -> None:
    """Refuse a path that holds anything but the command's own output, or an empty file such as `mktemp` makes."""
    if os.path.lexists(path) and not (path.is_file() and (not path.stat().st_size or is_own(path))):
        raise InputError(
            f"{path} would be replaced, but `fedminimax {command}` cannot tell that it wrote it as it now is. "
            f"Move it away, or choose another {option}."
        )


def check_apart(out: Path, data: Iterable[object]) -> None:
    """Refuse an output that is one of the `data`, or that would be read with them next time. Names are passed over."""
    place = Path(os.path.realpath(out))
    for each in data:
        if not isinstance(each, str | Path) or not (source := Path(each)).is_absolute():
            continue
        if _is_same(place, source):
            raise InputError(f"--out {out} would replace the input {source}. Choose another --out.")
        if source.is_dir() and any(_is_same(folder, source) for folder in place.parents):
            raise InputError(f"{out} lies inside the input {source}, and would be read as data. Give an --out outside.")


def named(folder: Path, *patterns: str) -> list[Path]:
    """Return what the folder holds whose whole name fits one of the regular expressions."""
    names = os.listdir(folder) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208 - never raises
    return [folder / name for name in sorted(names) if any(re.fullmatch(pattern, name) for pattern in patterns)]


def head(path: Path, size: int = 256) -> bytes:
    """Return the start of a file, or nothing if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(size)
    return b""


def may_begin_with(path: Path, opening: str) -> bool:
    """Return whether the file begins so, or did before a crash cut it short or left it as zeros."""
    return opening.encode().startswith(head(path, len(opening.encode())).rstrip(b"\0"))


def _is_same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False


def signed_png(png: bytes, command: str) -> bytes:
    return png[:PNG_HEADER_BYTES] + _signature(command) + png[PNG_HEADER_BYTES:]


def is_signed_png(path: Path, command: str) -> bool:
    return head(path)[PNG_HEADER_BYTES:].startswith(_signature(command))


def _signature(command: str) -> bytes:
    text = f"Source\0fedminimax {command}".encode()
    return struct.pack(">I", len(text)) + b"tEXt" + text + struct.pack(">I", zlib.crc32(b"tEXt" + text))
