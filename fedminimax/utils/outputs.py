"""Telling a command's own output from every other file. Only the first is ever replaced or removed.

A file that stands alone is known by what it holds, and `check_replaceable` takes the test for that. The files of a
folder are known by its record, which `Outputs` keeps.
"""

import hashlib
import json
import os
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from fedminimax.errors import InputError
from fedminimax.utils.files import write_atomically

# A record's marks: a file's digest, the way that a changing file begins, and a sub-folder with a record of its own.
DIGEST, OPENING, FOLDER = "sha256:", "opening:", "folder"
# The signature and the IHDR chunk, with which every PNG begins.
PNG_HEADER_BYTES = 33
PNG_SIZE = slice(16, 24)


class Outputs:
    """The files that one command has written in a folder.

    The record has a line `[name, mark]` for each version of each file, and the line is on disk before the file is. So
    wherever a kill falls, the file that it leaves is in the record. A name may lie in a sub-folder, as `a/b.csv`. Its
    line is then in that sub-folder, so that the record of what is shared says nothing about what is not.
    """

    def __init__(
        self,
        folder: Path,
        command: str,
        unrecorded: Callable[[Path], Iterable[str]] = lambda folder: (),
        openings: Mapping[str, str] | None = None,
    ) -> None:
        """`unrecorded` names the command's files in a folder with no record, such as one from an earlier release.

        `openings` has the files that change in place, with the text that each begins with. Nothing is written yet.
        """
        self.folder, self._command, self._openings = folder, command, openings or {}
        self._record = f".fedminimax-{command}"
        self._marks: defaultdict[str, set[str]] = defaultdict(set)
        self._read()
        self._is_recorded = bool(self._marks)
        if not self._is_recorded:
            for name in unrecorded(folder):
                if (folder / name).is_file():
                    self._marks[name].add(self._opening_of(name) or _digest_of(folder / name))
                    if below := name.rpartition("/")[0]:
                        self._marks[below].add(FOLDER)

    def __contains__(self, name: str) -> bool:
        return name in self._marks

    def names(self) -> list[str]:
        return [name for name, marks in self._marks.items() if FOLDER not in marks]

    def owns(self, name: str) -> bool:
        """Whether the file is there, and as the command left it."""
        if not os.path.isfile(path := self.folder / name):  # noqa: PTH113 - never raises
            return False
        openings = [mark.removeprefix(OPENING) for mark in self._marks.get(name, ()) if mark.startswith(OPENING)]
        if any(may_begin_with(path, opening) for opening in openings):
            return True
        digest = _digest_of(path)
        if digest not in self._marks.get(name, ()):
            self._read()  # Another process may have just written it.
        return digest in self._marks.get(name, ())

    def check(self, *names: str) -> None:
        """Refuse to go on if someone else's file has one of these names."""
        for name in names:
            if not self.owns(name):
                check_replaceable(self.folder / name, self._command)
                check_replaceable((self.folder / name).with_name(self._record), self._command, is_own=_is_record)

    def claim(self, name: str) -> None:
        """For one of the `openings`, before the caller writes it bit by bit."""
        self.check(name)
        self._add(name, OPENING + self._openings[name])

    def write(self, name: str, content: bytes, *, locked: bool = False, private: bool = False) -> None:
        self.check(name)
        self._add(name, self._opening_of(name) or DIGEST + hashlib.sha256(content).hexdigest())
        write_atomically(self.folder / name, content, locked=locked, private=private)

    def remove(self, names: Iterable[str]) -> None:
        """Those that are the command's own. Any other file stays."""
        if not (recorded := [name for name in names if name in self._marks]):
            return
        for name in filter(self.owns, recorded):
            (self.folder / name).unlink(missing_ok=True)
        self._read()
        for name in recorded:
            del self._marks[name]
        self._rewrite()
        self._give_up_empty_folders()

    def _give_up_empty_folders(self) -> None:
        """Otherwise the files of a later run in such a sub-folder would count as this folder's."""
        in_use = {name.rpartition("/")[0] for name in self._marks}
        empty = [name for name, marks in self._marks.items() if FOLDER in marks and name not in in_use]
        for name in empty:
            del self._marks[name]
            with suppress(OSError):  # Unless the user keeps something there.
                (self.folder / name).rmdir()
        if empty:
            self._rewrite()

    def _opening_of(self, name: str) -> str:
        return OPENING + self._openings[name] if name in self._openings else ""

    def _read(self, below: str = "") -> None:
        path = self.folder / below / self._record
        check_replaceable(path, self._command, is_own=_is_record)
        for line in head(path, -1).splitlines():
            try:
                name, mark = map(str, json.loads(line))
            except (ValueError, TypeError):  # A kill or a full disk has cut the line short.
                continue
            if Path(name).name == name not in ("", ".."):
                self._marks[below + name].add(mark)
                if mark == FOLDER:
                    self._read(f"{below}{name}/")

    def _add(self, name: str, mark: str) -> None:
        if not self._is_recorded and self._marks:
            self._rewrite()
        below, _, leaf = name.rpartition("/")
        if below:
            self._add(below, FOLDER)
        (self.folder / below).mkdir(parents=True, exist_ok=True)
        if mark not in self._marks.get(name, ()):
            with (self.folder / below / self._record).open("ab") as file:
                file.write(_line(leaf, mark))
                file.flush()
                os.fsync(file.fileno())
            self._marks[name].add(mark)
        self._is_recorded = True

    def _rewrite(self) -> None:
        lines: dict[str, list[bytes]] = {name: [] for name, marks in self._marks.items() if FOLDER in marks} | {"": []}
        for name, marks in sorted(self._marks.items()):
            below, _, leaf = name.rpartition("/")
            lines[below] += (_line(leaf, mark) for mark in sorted(marks))
        for below, own in lines.items():
            if not own:
                (self.folder / below / self._record).unlink(missing_ok=True)
            elif (self.folder / below).is_dir():
                write_atomically(self.folder / below / self._record, b"".join(own))
        self._is_recorded = True


def check_replaceable(
    path: Path, command: str, is_own: Callable[[Path], object] = lambda path: False, option: str = "--out"
) -> None:
    """An empty file, such as `mktemp` makes, has nothing to lose."""
    if os.path.lexists(path) and not (path.is_file() and (not path.stat().st_size or is_own(path))):
        raise InputError(
            f"{path} would be replaced, but `fedminimax {command}` did not write it, or it has been changed since. "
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
    """What the folder holds whose whole name fits one of the regular expressions."""
    names = os.listdir(folder) if os.path.isdir(folder) else []  # noqa: PTH112, PTH208 - never raises
    return [folder / name for name in sorted(names) if any(re.fullmatch(pattern, name) for pattern in patterns)]


def head(path: Path, size: int = 256) -> bytes:
    """Empty if the file cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(size)
    return b""


def may_begin_with(path: Path, opening: str) -> bool:
    """Also if a crash has cut the file short within the opening, or left it as zeros."""
    return opening.encode().startswith(head(path, len(opening.encode())).rstrip(b"\0"))


def _is_record(path: Path) -> bool:
    return re.match(rb'\0|\n(\["|\[?\n|\[?$)', head(path)) is not None


def _is_same(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False


def _digest_of(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return DIGEST + hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _line(name: str, mark: str) -> bytes:
    """It begins with the line break, so that it never joins one that was cut short."""
    return b"\n" + json.dumps([name, mark]).encode()


def signed_png(png: bytes, command: str) -> bytes:
    return png[:PNG_HEADER_BYTES] + _signature(command) + png[PNG_HEADER_BYTES:]


def is_signed_png(path: Path, command: str) -> bool:
    return head(path)[PNG_HEADER_BYTES:].startswith(_signature(command))


def is_chart(path: Path, size: tuple[int, int] | None = None) -> bool:
    """Whether it is as Matplotlib saves them, with this width and height."""
    start = head(path)
    return b"tEXtSoftware\0Matplotlib" in start and (not size or start[PNG_SIZE] == struct.pack(">II", *size))


def _signature(command: str) -> bytes:
    text = f"Source\0fedminimax {command}".encode()
    return struct.pack(">I", len(text)) + b"tEXt" + text + struct.pack(">I", zlib.crc32(b"tEXt" + text))
