"""The lock on a run's folder."""

import os
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import filelock

from fedminimax.errors import BusyError

LOCK = ".lock"
# Where there is no flock, a holder keeps renewing a lease, and counts as dead after so long a silence.
LEASE, SECONDS_OF_SILENCE = ".fedminimax.lease", 5


class FolderLock:
    """The system drops this lock when its process dies. `filelock.FileLock` would not, where there is no flock."""

    def __init__(self, folder: Path, seconds_to_wait: float) -> None:
        with ExitStack() as held:
            file = held.enter_context((folder / LOCK).open("a"))
            try:
                if not _flock(file.fileno(), seconds_to_wait):
                    lease = filelock.SoftFileLease(
                        folder / LEASE, lease_duration=SECONDS_OF_SILENCE, thread_local=False
                    )
                    held.enter_context(lease.acquire(timeout=seconds_to_wait + 2 * SECONDS_OF_SILENCE))
            except (BlockingIOError, filelock.Timeout):
                raise BusyError(f"another run is writing to {folder}. Stop it, or choose another --out.") from None
            # Other ranks look for this, to learn whether they see the same folder.
            self.token = uuid.uuid4().hex
            file.truncate(0)
            os.write(file.fileno(), self.token.encode())
            os.fsync(file.fileno())
            self._held = held.pop_all()

    def close(self) -> None:
        self._held.close()


def _flock(descriptor: int, seconds_to_wait: float) -> bool:
    """Lock the file, or return False if its file system has no flock. Raise BlockingIOError if it stays locked."""
    deadline = time.monotonic() + seconds_to_wait
    while True:
        try:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        except (ImportError, OSError):
            return False


def sees(folder: Path, token: str) -> bool:
    try:
        return (folder / LOCK).read_text() == token
    except OSError:
        return False
