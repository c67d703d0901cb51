"""Reading a file that may be packed, and stopping early if it unpacks to more than memory holds."""

import io
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedminimax.config.data_kinds import open_unpacked
from fedminimax.utils.capacity import check_memory
from fedminimax.utils.meter import Meter
from fedminimax.utils.text import in_bytes, shown

BLOCK_BYTES = 1 << 24
# A packed file does not reliably state its size. Once this much is out, the rest is taken to pack about as well.
SAMPLE_BYTES = 1 << 27
MARGIN = 0.9


def read_unpacked(path: Path, copies: float, fix: str, check: Callable[[int], None] = lambda size: None) -> bytes:
    content = io.BytesIO()
    with open_if_it_fits(path, copies, fix, check) as file:
        shutil.copyfileobj(file, content, 1 << 20)
    return content.getvalue()


def open_if_it_fits(
    path: Path, copies: float, fix: str, check: Callable[[int], None] = lambda size: None
) -> io.BufferedReader:
    """Reading it takes `copies` times its unpacked size in memory. `check` may refuse that size too."""
    return io.BufferedReader(WatchedFile(path, copies, fix, check))


class WatchedFile(io.RawIOBase):
    def __init__(self, path: Path, copies: float, fix: str, check: Callable[[int], None]) -> None:
        self._exits = ExitStack()
        self._name, self._copies, self._fix, self._check = shown(path.name, 80), copies, fix, check
        self._packed = path.stat().st_size
        self._unpacked = self._next_check = 0
        self._file = self._exits.enter_context(open_unpacked(path))
        self._meter = self._exits.enter_context(Meter(f"Reading {self._name}", self._packed))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)
        self._unpacked += count
        if self._unpacked >= self._next_check or not count:
            self._next_check = self._unpacked + BLOCK_BYTES
            self._meter.update(os.lseek(self._file.fileno(), 0, os.SEEK_CUR) - self._meter.done)
            self._check_size()
        return count

    def close(self) -> None:
        self._exits.close()
        super().close()

    def _check_size(self) -> None:
        expected = self._unpacked * self._packed / self._meter.done if self._unpacked >= SAMPLE_BYTES else 0
        size = max(self._packed, self._unpacked, int(MARGIN * expected))
        # What has been read is in memory already.
        further = int(self._copies * size - min(self._copies, 1) * self._unpacked)
        check_memory(f"reading {self._name}, which holds {in_bytes(size)} or more,", further, self._fix)
        self._check(size)
