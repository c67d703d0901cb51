"""Images too large for memory. They stay in the cache's files, and only a batch at a time is read."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.cache import Pixels, cached, file_of
from fedminimax.digest import digest

# Splitting in memory holds the rows twice, and the model needs room too.
HOST_SHARE, GPU_SHARE = 0.25, 0.5
BYTES_PER_BLOCK = 1 << 26


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 16 << 30
    with suppress(OSError, ValueError):  # A container may have less.
        return min(installed, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return installed


def fits(size: int, device: torch.device) -> bool:
    return size <= memory_of(device) * (GPU_SHARE if device.type == "cuda" else HOST_SHARE)


def is_streamed(values: Tensor) -> bool:
    return file_of(values) is not None and not fits(values.untyped_storage().nbytes(), values.device)


def taken(values: Tensor, rows: NDArray[np.int64]) -> Tensor:
    """values[rows]"""
    return _through_cache([(values, rows)]) if len(rows) and is_streamed(values) else values[rows]


def concatenated(first: Tensor, second: Tensor) -> Tensor:
    if is_streamed(first) and file_of(second):
        return _through_cache([(values, np.arange(len(values))) for values in (first, second)])
    return torch.cat([first, second])


def _through_cache(parts: Sequence[tuple[Tensor, NDArray[np.int64]]]) -> Tensor:
    def blocks() -> Iterator[Pixels]:
        for values, rows in parts:
            step = max(1, BYTES_PER_BLOCK // values[0].nbytes)
            yield from (values[rows[start : start + step]].numpy() for start in range(0, len(rows), step))

    files = [Path(str(file_of(values))) for values, _ in parts]
    places = [(values.storage_offset(), digest(torch.from_numpy(rows))) for values, rows in parts]
    return cached(files[0].parent, ["rows", [file.name for file in files], places], lambda: (blocks(), {}))[0]
