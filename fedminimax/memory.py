"""Keeping allocation and transfers off the clock."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# The options of glibc's mallopt.
TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BLOCK = 32 << 20  # glibc allows no more.


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed tensors' pages for the next step. glibc would hand them back, and each would fault in anew."""
    # Python's collector need not walk through the million objects that importing torch has left.
    gc.freeze()
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if libc:
        libc.malloc_trim(0)
        libc.mallopt(MMAP_THRESHOLD, LARGEST_REUSED_BLOCK)
        libc.mallopt(TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        gc.unfreeze()
        if libc:
            libc.mallopt(TRIM_THRESHOLD, 2 * LARGEST_REUSED_BLOCK)  # Where glibc's own tuning ends up.
            libc.malloc_trim(0)


def upload(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain copy to a GPU would wait for all the work that is queued there."""
    tensor = torch.from_numpy(array).to(dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
