"""Signals that ask a run to stop."""

import functools
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from fedminimax.distributed.rank import under_torchrun

STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
# One key press can arrive twice: from the terminal, and passed on by a launcher.
SECONDS_BETWEEN_PRESSES = 1


class Interrupted(KeyboardInterrupt):
    """Its argument is the signal's number."""


class HeldSignals:
    """Holds a stopping signal back until the run can act on it. Only a second Ctrl-C goes through at once."""

    def __init__(self) -> None:
        self.received = 0
        self._time = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._hold) for number in STOPPING}
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        # The program then does what it would have done, had the signal come now.
        if error is None and self.received:
            signal.raise_signal(self.received)
        elif isinstance(error, Interrupted):
            signal.raise_signal(error.args[0])

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._time = number, time.monotonic()
        elif number == self.received == signal.SIGINT and time.monotonic() - self._time > SECONDS_BETWEEN_PRESSES:
            raise KeyboardInterrupt


def held_signal() -> int:
    """The signal that is being held back, or 0. A wait that has no end of its own must look for it."""
    holder = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return holder.received if isinstance(holder, HeldSignals) else 0


@functools.cache
def follow_torchrun() -> None:
    """Stop when torchrun is gone. SIGUSR1 and SIGKILL end it without a word to its ranks."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        if not isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), HeldSignals):
            os._exit(128 + signal.SIGTERM)  # There is nothing to save, and waiting for other ranks ignores signals.
        os.kill(os.getpid(), signal.SIGTERM)

    if under_torchrun():
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
