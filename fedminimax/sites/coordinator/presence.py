"""Who is there, in a file that `fedminimax status` reads."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedminimax.runs.storage.presence import FILE, FORMAT, SECONDS_BETWEEN_BEATS
from fedminimax.sites import masks
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.utils.files import write_atomically


@contextmanager
def telling_presence(manager: ClientManager) -> Iterator[None]:
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(SECONDS_BETWEEN_BEATS):
            _write(manager, is_serving=True)

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        _write(manager, is_serving=False)


def _write(manager: ClientManager, is_serving: bool) -> None:
    if not manager.folder:
        return
    present, keys = manager.proxies() if is_serving else {}, {member.name: member.key for member in manager.roster()}
    sites = {name: {"connected": name in present, **manager.news.get(name, {})} for name in sorted(manager.invited())}
    content = {"format": FORMAT, "time": time.time(), "serving": is_serving, "sites": sites}
    content |= {"roster": masks.fingerprint(keys) if keys else ""}
    with suppress(OSError):  # A full disk is for the checkpoint to report.
        write_atomically(Path(manager.folder, FILE), json.dumps(content).encode())
