"""Downloads that resume, are checked, and are safe when several ranks start them at once."""

import os
import time
import urllib.request
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

from fedminimax.config.data_kinds import UNREADABLE
from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_disk
from fedminimax.utils.files import PARTIAL, make_durable
from fedminimax.utils.meter import Meter, taking_turns
from fedminimax.utils.text import in_bytes

# Whether a file is the published one.
Check = Callable[[Path], bool]

TIMEOUT_SECONDS = 30
# The waits before each new try, for as long as none gets further than the ones before.
PAUSES = (0, 2, 10)
BLOCK_BYTES = 1 << 20
ELSEWHERE = "--data-dir at a folder that holds them"


def download(mirror: str, checks: Mapping[str, Check], folder: Path, why: str, instead: str = ELSEWHERE) -> list[Path]:
    """Put the files named in `checks` into `folder`, unless they are there. `why` starts the message of a failure."""
    mirror = os.environ.get("FEDMINIMAX_MIRROR", mirror)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with taking_turns(folder / ".fedminimax.lock", f"downloading to {folder}"):
            for name, check in checks.items():
                if not (path := folder / name).exists():
                    _fetch(f"{mirror.rstrip('/')}/{name}", path, check)
                elif not _passes(check, path):
                    raise InputError(f"{path} is not the published file. Move or delete it, and it is downloaded.")
    except InputError as error:
        raise InputError(f"{why}, and {error}") from None
    except (OSError, ValueError, HTTPException) as error:
        kept = sum(_size(_partial(folder / name)) for name in checks)
        again = f"Try again to go on from the {in_bytes(kept)} that came. Or put" if kept else "Put"
        raise InputError(
            f"{why}, and downloading from {mirror} failed ({error}). {again} {', '.join(checks)} into {folder}, "
            f"or point {instead}."
        ) from None
    return [folder / name for name in checks]


def _fetch(url: str, path: Path, check: Check) -> None:
    partial = _partial(path)
    # What an earlier launch left may be damaged, or from another mirror. Then the second pass starts afresh.
    for _ in range(2 if _size(partial) else 1):
        _complete(url, partial, f"Downloading {path.name}")
        if _passes(check, partial):
            make_durable(partial)
            partial.replace(path)
            return
        partial.unlink(missing_ok=True)
    raise ValueError(f"{url} does not have the published checksum")


def _complete(url: str, partial: Path, label: str) -> None:
    # A server that has never answered is not asked again: the machine is most likely offline.
    furthest, pauses = _size(partial), list[int]()
    while True:
        try:
            return _append(url, partial, label)
        except (OSError, HTTPException):
            if _size(partial) > furthest:
                furthest, pauses = _size(partial), list(PAUSES)
            if not pauses:
                raise
            time.sleep(pauses.pop(0))


def _append(url: str, partial: Path, label: str) -> None:
    start = _size(partial)
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # Nothing is left.
            return
        raise
    with response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:  # The server sends it all.
            start = 0
            partial.unlink(missing_ok=True)
        length = int(response.headers.get("Content-Length", 0))
        check_disk(f"downloading {url}", length, partial.parent, "Free some space, or choose another folder.")
        with partial.open("ab") as file, Meter(label, start + length if length else None, done=start) as meter:
            while block := response.read1(BLOCK_BYTES):
                file.write(block)
                file.flush()
                meter.update(len(block))
    if meter.done < start + length:
        raise ConnectionError(f"the connection closed at {in_bytes(meter.done)} of {in_bytes(start + length)}")


def _partial(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


def _size(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0  # noqa: PTH113 - never raises


def _passes(check: Check, path: Path) -> bool:
    try:
        return check(path)
    except UNREADABLE:
        return False
