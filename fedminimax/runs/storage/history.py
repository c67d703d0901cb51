"""The rows of metrics as checkpoints hold them. A save appends the new ones, and its manifest seals the file so far.

metrics.csv cannot serve, since users edit it. Saves take turns between two files, so that one damaged file never
costs both of the checkpoints that are kept.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fedminimax.utils.files import Sealed

NAMES = ("metrics-a.jsonl", "metrics-b.jsonl")


class Mark(NamedTuple):
    """How far a file has been written."""

    file: Sealed
    rows: int

    @classmethod
    def start_of(cls, name: str) -> "Mark":
        return cls(Sealed(name, 0, 0), 0)


class History:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next, self._last = map(Mark.start_of, NAMES)

    def save(self, rows: Sequence[Mapping[str, float]]) -> Sealed:
        """`rows` are all of the run's so far."""
        mark = self._next
        with (self._folder / mark.file.name).open("ab") as file:
            if file.tell() < mark.file.size:  # Someone has removed it.
                mark = Mark.start_of(mark.file.name)
            name, size, crc32 = mark.file
            lines = "".join(json.dumps(row) + "\n" for row in rows[mark.rows :]).encode()
            file.truncate(size)  # A save that was killed may have left more.
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        self._next, self._last = self._last, Mark(Sealed(name, size + len(lines), zlib.crc32(lines, crc32)), len(rows))
        return self._last.file

    def is_whole(self, file: Sealed) -> bool:
        try:
            content = self._content(file)
        except OSError:
            return False
        return (len(content), zlib.crc32(content)) == (file.size, file.crc32)

    def restore(self, file: Sealed) -> list[dict[str, float]]:
        rows = [json.loads(line) for line in self._content(file).splitlines()]
        other = next(name for name in NAMES if name != file.name)
        self._next, self._last = Mark.start_of(other), Mark(file, len(rows))
        return rows

    def _content(self, file: Sealed) -> bytes:
        return (self._folder / file.name).read_bytes()[: file.size]
