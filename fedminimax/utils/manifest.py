"""The manifest of what a command has written in a folder. A command replaces or removes only what is listed there."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self

from fedminimax.errors import InputError
from fedminimax.utils.files import write_atomically
from fedminimax.utils.outputs import check_replaceable, head, may_begin_with, named

# A manifest of format 1 has no line that says so.
FORMAT = 2


class Kind(StrEnum):
    # A file that is written whole. The value is its digest.
    WHOLE = "sha256"
    # A file that grows, or that may be edited. The value is the text with which it begins.
    CHANGING = "opening"
    # All the files that fit a regular expression, which may follow a sub-folder's name. The value is their opening.
    PATTERN = "pattern"
    # A sub-folder with a manifest of its own, so that what is shared says nothing about what is not.
    FOLDER = "folder"
    # Such a sub-folder that holds a whole run, such as a fold.
    PART = "part"


class Entry(NamedTuple):
    name: str
    kind: Kind
    value: str = ""

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """Return the entry for a file as it is now."""
        return cls(path.name, Kind.WHOLE, _digest_of(path))


# It takes a folder of an earlier release and the names listed there, and returns the entries that are missing.
Migration = Callable[[Path, Collection[str]], Iterable[Entry]]


class Manifest:
    """The file `.fedminimax-COMMAND`, which has a line `[name, "kind:value"]` for each version of each file.

    A line is on disk before its file is, so whatever a kill leaves behind is listed. Opening a manifest writes nothing.
    """

    def __init__(self, folder: Path, command: str, migration: Migration | None = None) -> None:
        self.folder = folder
        self._command = command
        self._path = folder / f".fedminimax-{command}"
        self._entries: dict[str, set[Entry]] = {}
        self._has_current_format = False
        self._read()
        if migration and not self._has_current_format:
            self._remember(migration(folder, set(self._entries)))

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def names(self, *kinds: Kind) -> list[str]:
        return sorted(name for name, entries in self._entries.items() if any(each.kind in kinds for each in entries))

    def files(self) -> list[str]:
        """Return the files that are listed by name, and those in the folder that fit a listed pattern."""
        fitting = [name for pattern in self.names(Kind.PATTERN) for name in self.fitting(pattern)]
        return [*self.names(Kind.WHOLE, Kind.CHANGING), *fitting]

    def fitting(self, pattern: str) -> list[str]:
        """Return the names in the folder that fit the pattern, whoever has written them."""
        subfolder, _, leaf = pattern.rpartition("/")
        return [path.relative_to(self.folder).as_posix() for path in named(self.folder / subfolder, leaf)]

    def owns(self, name: str) -> bool:
        """Return whether the file is there, and is what the manifest lists."""
        if not os.path.isfile(self.folder / name):  # noqa: PTH113 - never raises
            return False
        if self._is_as_listed(name):
            return True
        self._read()  # Another process may have just written it.
        return self._is_as_listed(name)

    def check(self, *names: str) -> None:
        """Refuse to go on if someone else's file has one of these names."""
        for name in names:
            if not self.owns(name):
                check_replaceable(self.folder / name, self._command)

    def add(self, *entries: Entry) -> None:
        """List what is about to be written. That is refused if someone else's file is in its place."""
        for entry in entries:
            if entry.kind == Kind.PATTERN:
                self.check(*self.fitting(entry.name))
            elif entry.kind in (Kind.WHOLE, Kind.CHANGING):
                self.check(entry.name)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.store()
        if new := [entry for entry in entries if entry not in self._entries.get(entry.name, ())]:
            self._append(new)

    def store(self) -> None:
        """Write down what a migration has found, or all of the list if someone has removed its file."""
        if self._entries and not (self._has_current_format and self._path.exists()):
            self._rewrite()

    def write(
        self, name: str, content: bytes, *, opening: str | None = None, locked: bool = False, private: bool = False
    ) -> None:
        """List a file and write it. With an `opening`, it may change later, as long as it begins with that text."""
        if opening is None:
            self.add(Entry(name, Kind.WHOLE, hashlib.sha256(content).hexdigest()))
        else:
            self.add(Entry(name, Kind.CHANGING, opening))
        write_atomically(self.folder / name, content, locked=locked, private=private)

    def remove(self, names: Collection[str]) -> None:
        """Delete, in this order, those of the files that are as listed. Any other file stays."""
        for name in filter(self.owns, names):
            (self.folder / name).unlink(missing_ok=True)
            if subfolder := name.rpartition("/")[0]:
                remove_if_empty(self.folder / subfolder)
        self.forget(names)

    def forget(self, names: Collection[str]) -> None:
        """Take the names off the list, and leave their files alone."""
        if not any(name in self for name in names):
            return
        self._read()
        for name in names:
            self._entries.pop(name, None)
        self._rewrite()

    def _is_as_listed(self, name: str) -> bool:
        path = self.folder / name
        entries = self._entries.get(name) or {
            entry
            for listed in self._entries.values()
            for entry in listed
            if entry.kind == Kind.PATTERN and re.fullmatch(entry.name, name)
        }
        if any(entry.kind in (Kind.CHANGING, Kind.PATTERN) and may_begin_with(path, entry.value) for entry in entries):
            return True
        return bool(entries) and Entry.of_file(path) in entries

    def _remember(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._entries.setdefault(entry.name, set()).add(entry)

    def _read(self) -> None:
        check_replaceable(self._path, self._command, is_own=_is_a_manifest)
        for line in head(self._path, -1).splitlines():
            try:
                parsed = json.loads(line)
            except ValueError:  # A kill or a full disk has cut the line short.
                continue
            self._read_line(parsed)

    def _read_line(self, line: object) -> None:
        match line:
            case {"format": number} if number != FORMAT:
                raise InputError(
                    f"{self._path} has format {number!r}, and this release reads {FORMAT}. Upgrade fedminimax."
                )
            case {"format": _}:
                self._has_current_format = True
            case [str(name), str(mark)] if not {"", ".", ".."} & set(name.split("/")):
                kind, _, value = mark.partition(":")
                with suppress(ValueError):  # The line is damaged.
                    self._remember([Entry(name, Kind(kind), value)])

    def _append(self, entries: list[Entry]) -> None:
        """Append even to begin the file, so that two processes that come at once lose none of each other's lines."""
        with self._path.open("ab") as file:
            file.write(_lines(entries, with_format=not self._has_current_format))
            file.flush()
            os.fsync(file.fileno())
        self._remember(entries)
        self._has_current_format = True

    def _rewrite(self) -> None:
        entries = sorted(entry for listed in self._entries.values() for entry in listed)
        if entries:
            write_atomically(self._path, _lines(entries, with_format=True))
        else:
            self._path.unlink(missing_ok=True)
        self._has_current_format = bool(entries)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _lines(entries: Iterable[Entry], with_format: bool) -> bytes:
    """Each line begins with its line break, so that it never joins one that was cut short."""
    lines: list[object] = [{"format": FORMAT}] if with_format else []
    lines += [[entry.name, f"{entry.kind}:{entry.value}"] for entry in entries]
    return "".join("\n" + json.dumps(line) for line in lines).encode()


def _is_a_manifest(path: Path) -> bool:
    """A crash may have cut it short, or left it as zeros."""
    return re.match(rb'\0|\n[\[{]?("|\n|$)', head(path)) is not None


def _digest_of(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
