"""Downloads that are checked, atomic, and safe when several ranks start them at once."""

import http.client
import os
import urllib.request
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from filelock import FileLock

from fedminimax.errors import InputError
from fedminimax.files import write_atomically
from fedminimax.outputs import check_replaceable

TIMEOUT_SECONDS = 30
ELSEWHERE = "--data-dir at a folder that holds them"


def download(
    mirror: str, checks: Mapping[str, Callable[[bytes], bool]], folder: Path, instead: str = ELSEWHERE
) -> None:
    """Put the files named in `checks` into `folder`, keeping those that are there and pass their check."""
    mirror = os.environ.get("FEDMINIMAX_MIRROR", mirror)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".fedminimax.lock"):
            for name, check in checks.items():
                path = folder / name
                if not (path.is_file() and _passes(check, path.read_bytes())):
                    check_replaceable(path, "download", option="folder")
                    write_atomically(path, _fetch(f"{mirror.rstrip('/')}/{name}", check))
    except InputError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"downloading from {mirror} failed ({error}). Put {', '.join(checks)} into {folder}, or point {instead}."
        ) from None


def _fetch(url: str, check: Callable[[bytes], bool]) -> bytes:
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
        content = response.read()
    if not _passes(check, content):
        raise ValueError(f"{url} does not have the published checksum")
    return content


def _passes(check: Callable[[bytes], bool], content: bytes) -> bool:
    try:
        return check(content)
    except (OSError, EOFError, zlib.error):
        return False
