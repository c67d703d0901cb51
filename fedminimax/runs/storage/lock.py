"""The lock on a run's folder."""

import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from fedminimax.errors import BusyError
from fedminimax.utils.outputs import head

LOCK = ".lock"
# Where there is no flock, a holder touches the file so often, and counts as dead after so long a silence.
SECONDS_BETWEEN_BEATS, SECONDS_OF_SILENCE = 0.5, 5


class FolderLock:
    """The system drops it when its process dies. Where there is no flock, filelock would leave a marker that stays."""

    def __init__(self, folder: Path, seconds_to_wait: float) -> None:
        self._path = folder / LOCK
        self._file = self._path.open("a")
        self._has_flock, self._closing = True, threading.Event()
        self._heart: threading.Thread | None = None
        busy = BusyError(f"another run is writing to {folder}. Stop it, or choose another --out.")
        deadline = time.monotonic() + seconds_to_wait
        while not self._try_to_take():
            if time.monotonic() > deadline:
                self._file.close()
                raise busy
            time.sleep(0.1)
        # Other ranks look for this, to learn whether they see the same folder.
        self.token = uuid.uuid4().hex
        self._file.truncate(0)
        os.write(self._file.fileno(), self.token.encode())
        os.fsync(self._file.fileno())
        if not self._has_flock:
            time.sleep(SECONDS_BETWEEN_BEATS)  # Of two that came at once, the later token stands.
            if head(self._path)[-len(self.token) :] != self.token.encode():
                self._file.close()
                raise busy
            self._heart = threading.Thread(target=self._beat, daemon=True)
            self._heart.start()

    def close(self) -> None:
        if self._heart and not self._file.closed:
            self._closing.set()
            self._heart.join()
            with suppress(OSError):
                self._file.truncate(0)  # The next one need not listen for a beat.
        self._file.close()

    def _try_to_take(self) -> bool:
        try:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except (ImportError, OSError):
            self._has_flock = False
            return not self._has_a_living_holder()
        return True

    def _has_a_living_holder(self) -> bool:
        """By whether the file's time moves, since the nodes' clocks may differ."""
        last_beat, deadline = self._last_beat(), time.monotonic() + SECONDS_OF_SILENCE
        while head(self._path) and time.monotonic() < deadline:
            time.sleep(0.1)
            if self._last_beat() != last_beat:
                return True
        return False

    def _last_beat(self) -> int:
        with self._path.open() as file:  # Opening makes NFS ask the server.
            return os.fstat(file.fileno()).st_mtime_ns

    def _beat(self) -> None:
        while not self._closing.wait(SECONDS_BETWEEN_BEATS):
            with suppress(OSError):
                os.utime(self._path)


def sees(folder: Path, token: str) -> bool:
    try:
        return (folder / LOCK).read_text() == token
    except OSError:
        return False
