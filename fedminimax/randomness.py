"""Randomness as a function of what it is for.

Nothing draws from a global generator, so a draw depends neither on the number of ranks nor on what ran before it.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def stream(seed: int, purpose: str, *where: int | str) -> np.random.Generator:
    """The generator for one purpose at one place, such as (round, phase, client)."""
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in (purpose, *where)]
    return np.random.default_rng(np.array([seed, *words], dtype=np.uint32))


def seed_for(seed: int, purpose: str, *where: int | str) -> int:
    return int(stream(seed, purpose, *where).integers(2**32))


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the global generator that a module on `device` draws from. Call it inside `borrowed_generators`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


@contextmanager
def borrowed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which users' modules draw from, and hand them back unchanged."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            random.seed(seed)
            np.random.seed(seed)
            seed_torch(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def exact_kernels() -> Iterator[None]:
    """Make cuDNN repeat itself, and keep float32's full precision."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True, allow_tf32=False):
        yield
