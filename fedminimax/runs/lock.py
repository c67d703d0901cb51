"""The lock on a run's folder."""

import os
import time
import uuid
from pathlib import Path

from fedminimax.errors import BusyError

LOCK = ".lock"


class FolderLock:
    """The system drops it when its process dies. Where there is no flock, filelock would leave a marker that stays."""

    def __init__(self, folder: Path, seconds_to_wait: float) -> None:
        self._file = (folder / LOCK).open("a")
        self.works = True
        deadline = time.monotonic() + seconds_to_wait
        while not self._try_to_take():
            if time.monotonic() > deadline:
                self.close()
                raise BusyError(f"another run is writing to {folder}. Stop it, or choose another --out.")
            time.sleep(0.1)
        # Other ranks look for this, to learn whether they see the same folder.
        self.token = uuid.uuid4().hex
        self._file.truncate(0)
        os.write(self._file.fileno(), self.token.encode())
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _try_to_take(self) -> bool:
        try:
            import fcntl

            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except (ImportError, OSError):
            self.works = False
        return True


def sees(folder: Path, token: str) -> bool:
    try:
        return (folder / LOCK).read_text() == token
    except OSError:
        return False
