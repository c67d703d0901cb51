"""Images decoded once into a file that the ranks of a node share by memory map.

Those too large for memory stay in that file, and only a batch at a time is read.
"""

import hashlib
import json
import mmap
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_disk, check_mapping, check_memory, memory_of
from fedminimax.utils.digest import digest
from fedminimax.utils.files import atomic_file
from fedminimax.utils.meter import Meter, metered, say, taking_turns
from fedminimax.utils.text import in_bytes

Pixels = NDArray[np.uint8]
# What a reader needs besides the pixels, in values that JSON can hold.
Notes = dict[str, Any]
Decoder = Callable[[], tuple[Iterable[Pixels], Notes]]

# Raise it when the layout changes, or when the same files would decode to other pixels.
FORMAT_VERSION = 1
# A file is the pixels, their description in JSON, and then these: the pixels' length and a checksum.
FOOTER = struct.Struct("<QI")
# Without it, Linux refuses a writable map that is larger than the memory.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
BLOCK_BYTES = 1 << 26
WORTH_ANNOUNCING = 10**9

# The files that are mapped, by the address of their first pixel.
_files: dict[int, Path] = {}
# Splitting in memory holds the rows twice, and the model needs room too.
HOST_SHARE, GPU_SHARE = 0.25, 0.5


def cached(cache_dir: Path, key: Sequence[object], decode: Decoder) -> tuple[Tensor, Notes]:
    """The [N, C, H, W] images that `decode` yields block by block. It runs only if nothing is stored under `key`."""
    path = cache_dir / f"{hashlib.sha256(json.dumps([FORMAT_VERSION, key]).encode()).hexdigest()[:32]}.images"
    with suppress(OSError, ValueError):
        return _map(path)
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with taking_turns(path.with_suffix(".lock"), f"decoding these images into {cache_dir}"):
            with suppress(FileNotFoundError, PermissionError, ValueError):  # Another rank may have written it by now.
                return _map(path)
            for remnant in cache_dir.glob(f"{path.name}*"):  # Damaged or unfinished, it takes room that is needed.
                remnant.unlink()
            _write(path, *decode())
        return _map(path)
    except OSError as error:
        raise InputError(
            f"cannot keep the decoded images in {cache_dir} ({error.strerror or error}). "
            "Point --cache-dir at a writable folder with room for them."
        ) from None


def check_room(cache_dir: Path, size: int) -> None:
    """For a decoder to call before it starts on `size` bytes of pixels."""
    work = "keeping the decoded images"
    check_disk(work, size, cache_dir, "Lower --image-size, or point --cache-dir at a larger disk.")
    check_mapping(work, size, "Lower --image-size, or raise that limit, which counts mapped files too.")
    if size >= WORTH_ANNOUNCING:
        say(f"The decoded images take {in_bytes(size)} in {cache_dir}, where they stay for later runs.")


def file_of(images: Tensor) -> Path | None:
    """The cache file that these images are read from, if any."""
    return _files.get(images.untyped_storage().data_ptr()) if images.is_cpu else None


def stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """The part of a key that changes when a file does."""
    try:
        return [(str(path.absolute()), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths]
    except OSError as error:
        raise InputError(f"cannot read {error.filename} ({error.strerror}). Replace or remove it.") from None


def _write(path: Path, blocks: Iterable[Pixels], notes: Notes) -> None:
    with atomic_file(path, locked=True) as file:
        checksum = 0
        for block in map(np.ascontiguousarray, blocks):
            file.write(block.data)
            checksum = zlib.crc32(block.data, checksum)
        length, description = file.tell(), json.dumps([block.shape[1:], notes]).encode()
        file.write(description + FOOTER.pack(length, zlib.crc32(description, checksum)))


def _checksum(content: Pixels) -> int:
    checksum = 0
    with Meter("Checking the cached images", len(content)) as meter:
        for start in range(0, len(content), BLOCK_BYTES):
            block = content[start : start + BLOCK_BYTES]
            checksum = zlib.crc32(block.data, checksum)
            meter.update(len(block))
    return checksum


def _map(path: Path) -> tuple[Tensor, Notes]:
    # Copy-on-write: torch wants writable memory, and nothing that it writes may reach the file.
    with path.open("rb") as file:
        if sys.platform == "linux":
            memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | MAP_NORESERVE)
        else:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    content = np.frombuffer(memory, np.uint8)
    body, footer = content[: -FOOTER.size], content[-FOOTER.size :]
    length, checksum = FOOTER.unpack(footer.tobytes().rjust(FOOTER.size))
    if length >= len(body) or _checksum(body) != checksum:
        raise ValueError(f"{path} is damaged")
    shape, notes = json.loads(body[length:].tobytes())
    pixels = body[:length].reshape(-1, *shape)
    _files[pixels.ctypes.data] = path
    weakref.finalize(pixels, _files.pop, pixels.ctypes.data, None)
    return torch.from_numpy(pixels), notes


def fits(size: int, device: torch.device) -> bool:
    return size <= memory_of(device) * (GPU_SHARE if device.type == "cuda" else HOST_SHARE)


def is_streamed(values: Tensor) -> bool:
    return file_of(values) is not None and not fits(values.untyped_storage().nbytes(), values.device)


def taken(values: Tensor, rows: NDArray[np.int64]) -> Tensor:
    """values[rows]"""
    if len(rows) and is_streamed(values):
        return _through_cache([(values, rows)])
    _check_copy(len(rows) * values[:1].nbytes, values.device)
    return values[rows]


def concatenated(first: Tensor, second: Tensor) -> Tensor:
    if is_streamed(first) and file_of(second):
        return _through_cache([(values, np.arange(len(values))) for values in (first, second)])
    _check_copy(first.nbytes + second.nbytes, first.device)
    return torch.cat([first, second])


def _check_copy(size: int, device: torch.device) -> None:
    if size > BLOCK_BYTES:
        check_memory("splitting the rows", size, "Keep fewer rows, or get more memory.", device)


def _through_cache(parts: Sequence[tuple[Tensor, NDArray[np.int64]]]) -> Tensor:
    def blocks() -> Iterator[Pixels]:
        for values, rows in parts:
            step = max(1, BLOCK_BYTES // values[0].nbytes)
            yield from (values[rows[start : start + step]].numpy() for start in range(0, len(rows), step))

    def copy() -> tuple[Iterator[Pixels], Notes]:
        check_room(files[0].parent, sum(len(rows) * values[0].nbytes for values, rows in parts))
        return metered(blocks(), "Splitting the images", sum(len(rows) for _, rows in parts)), {}

    files = [Path(str(file_of(values))) for values, _ in parts]
    places = [(values.storage_offset(), digest(torch.from_numpy(rows))) for values, rows in parts]
    return cached(files[0].parent, ["rows", [file.name for file in files], places], copy)[0]
