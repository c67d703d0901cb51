"""What happens to the sites: on the terminal, and in the run's sites.log."""

import sys
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from fedminimax.utils.text import shown

FILE = "sites.log"
MOST_CHARACTERS = 600
# Of one site's events of one kind, these are all told. After that, only every power of two is.
ALWAYS_TOLD = 8


class Journal:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._unwritten: deque[str] = deque(maxlen=10_000)
        self._seen: Counter[tuple[str, str]] = Counter()

    def keep_in(self, folder: Path) -> None:
        with self._lock:
            self._path = folder / FILE
            self._flush()

    def say(self, text: str, warning: bool = False) -> None:
        text = shown(text, MOST_CHARACTERS)  # Parts of it come from the sites.
        with self._lock:
            with suppress(OSError):
                tqdm.write(f"warning: {text}" if warning else text, file=sys.stderr if warning else sys.stdout)
                sys.stdout.flush()
            self._unwritten.append(f"{time.strftime('%Y-%m-%dT%H:%M:%S%z')} {text}\n")
            self._flush()

    def note(self, site: str, event: str, detail: str = "", warning: bool = True) -> None:
        self._seen[site, event] += 1
        count = self._seen[site, event]
        if count <= ALWAYS_TOLD or count.bit_count() == 1:
            again = f" ({count:,} times so far)" if count >= ALWAYS_TOLD else ""
            self.say(f"{site} {event}{again}{': ' if detail else ''}{detail.removesuffix('.')}.", warning)

    def _flush(self) -> None:
        if self._path:
            # A full disk is for the checkpoint to report.
            with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
                file.writelines(self._unwritten)
            self._unwritten.clear()
