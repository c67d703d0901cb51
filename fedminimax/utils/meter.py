"""Showing how far long work has come, as a bar or as lines in a log, and saying things beside the bar."""

import sys
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Self, TypeVar

from filelock import FileLock, Timeout
from tqdm import tqdm

Block = TypeVar("Block", bound=Sized)

SECONDS_TO_BAR, SECONDS_TO_FIRST_LINE, SECONDS_BETWEEN_LINES = 2, 10, 60
SECONDS_BETWEEN_TRIES = 2


class Meter:
    # When any of this process's work last got further. Ranks that wait for it go by this.
    last_step = 0.0

    def __init__(self, label: str, total: int | None, unit: str = "B", done: int = 0) -> None:
        self._style = {"total": total, "initial": done, "unit": unit, "unit_scale": True}
        self._bar = tqdm(desc=label, delay=SECONDS_TO_BAR, leave=False, disable=None, **self._style)
        self._label, self.done, self._start = label, done, monotonic()
        self._next_line = self._start + SECONDS_TO_FIRST_LINE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def update(self, amount: int) -> None:
        self.done += amount
        self._bar.update(amount)
        Meter.last_step = now = monotonic()
        if self._bar.disable and now >= self._next_line:
            self._next_line = now + SECONDS_BETWEEN_LINES
            say(tqdm.format_meter(self.done, elapsed=now - self._start, ncols=0, prefix=self._label, **self._style))


def metered(blocks: Iterable[Block], label: str, total: int, unit: str = "images") -> Iterator[Block]:
    with Meter(label, total, f" {unit}") as meter:
        for block in blocks:
            yield block
            meter.update(len(block))


@contextmanager
def taking_turns(lock_file: Path, work: str) -> Iterator[None]:
    """Hold a lock on `work`. Waiting counts as progress, since the holder does that work for both."""
    lock, has_said = FileLock(lock_file), False
    while not lock.is_locked:
        try:
            lock.acquire(timeout=SECONDS_BETWEEN_TRIES)
        except Timeout:
            Meter.last_step = monotonic()
            if not has_said:
                say(f"Waiting for another process that is {work}.")
            has_said = True
    try:
        yield
    finally:
        lock.release()


def say(line: str) -> None:
    tqdm.write(line, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")
