"""Images too large for memory. They stay in the cache's files, and only a batch at a time is read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.images.cache import BLOCK_BYTES, Notes, Pixels, cached, check_room, file_of
from fedminimax.utils.capacity import check_memory, memory_of
from fedminimax.utils.digest import digest
from fedminimax.utils.meter import metered

# Splitting in memory holds the rows twice, and the model needs room too.
HOST_SHARE, GPU_SHARE = 0.25, 0.5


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
