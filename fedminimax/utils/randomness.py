"""Randomness as a function of what it is for.

Nothing draws from a global generator, so a draw depends neither on the number of ranks nor on what ran before it.
"""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.utils.deterministic

T = TypeVar("T")


def stream(seed: int, purpose: str, *where: int | str) -> np.random.Generator:
    """The generator for one purpose at one place, such as (round, phase, client)."""
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in (purpose, *where)]
    return np.random.default_rng(np.array([seed, *words], dtype=np.uint32))


def seed_for(seed: int, purpose: str, *where: int | str) -> int:
    return int(stream(seed, purpose, *where).integers(2**32))


def device_in_use() -> torch.device:
    """Return the GPU that this process has begun to use, or else the processor. A user's code may draw on it."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else torch.device("cpu")


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the global generator that a module on `device` draws from. Call it inside `borrowed_generators`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def seed_all(seed: int, device: torch.device) -> None:
    """Likewise, and Python's and NumPy's too."""
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed, device)


def draws_from_torch(work: Callable[[], T], device: torch.device, seed: int = 0) -> tuple[T, bool]:
    """What `work` gives from this seed, and whether it drew anything. Call it inside `borrowed_generators`."""
    seed_torch(seed, device)
    untouched = torch.rand((), device=device)
    seed_torch(seed, device)
    return work(), bool(torch.rand((), device=device) != untouched)


@contextmanager
def borrowed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which users' modules draw from, and hand them back unchanged."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            seed_all(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def exact_kernels() -> Iterator[None]:
    """Make a GPU repeat itself, and keep float32's full precision."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:

        def change(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if torch.cuda.is_initialized() and not torch.are_deterministic_algorithms_enabled():
            # An operation that has no repeatable kernel still runs, and PyTorch names it in a warning.
            torch.use_deterministic_algorithms(True, warn_only=True)
            undo.callback(torch.use_deterministic_algorithms, False)
            change(torch.utils.deterministic, "fill_uninitialized_memory", False)
        change(cudnn, "benchmark", False)
        # Reading the older flag raises unless it agrees with these two, so it is set with them and never read.
        allowed = cudnn.conv.fp32_precision == "tf32"
        for operation in (cudnn.conv, cudnn.rnn):
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        undo.callback(setattr, cudnn, "allow_tf32", allowed)
        cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield
