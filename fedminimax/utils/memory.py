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

# Options of glibc's mallopt, each with its value while training, and with the value at which glibc's own tuning ends.
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4
MALLOC = {TRIM_THRESHOLD: (1 << 30, 64 << 20), MMAP_THRESHOLD: (32 << 20, 32 << 20), MMAP_MAX: (0, 65_536)}


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed tensors' pages for the next step. glibc would hand them back, and each would fault in anew."""
    # Python's collector need not walk through the million objects that importing torch has left.
    gc.freeze()
    _tune_malloc(training=True)
    try:
        yield
    finally:
        gc.unfreeze()
        _tune_malloc(training=False)


def _tune_malloc(training: bool) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, (while_training, otherwise) in MALLOC.items():
            libc.mallopt(option, while_training if training else otherwise)
        libc.malloc_trim(0)


def upload(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A plain copy to a GPU would wait for all the work that is queued there."""
    tensor = torch.from_numpy(array).to(dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
