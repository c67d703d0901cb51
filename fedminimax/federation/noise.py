"""Gaussian noise for a group of clients."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.utils.memory import upload

VALUES_WORTH_A_THREAD = 10_000


class Noise:
    """Each client draws from a generator of its own, so the grouping does not matter."""

    def __init__(self, clients: Sequence[int], generator_of: Callable[[int], np.random.Generator]) -> None:
        self._clients, self._generator_of = clients, functools.cache(generator_of)
        self.seconds = 0.0

    def added(self, rows: Tensor, deviations: Sequence[float]) -> Tensor:
        started, noise = time.perf_counter(), np.empty((len(rows), rows.shape[1:].numel()), np.float32)
        threads = torch.get_num_threads()
        spread = _pool(threads).map if threads > 1 and noise.shape[1] >= VALUES_WORTH_A_THREAD else map
        list(spread(_draw, map(self._generator_of, self._clients), deviations, noise))
        noisy = rows + upload(noise, rows.device).view(rows.shape)
        self.seconds += time.perf_counter() - started
        return noisy


def _draw(generator: np.random.Generator, deviation: float, out: NDArray[np.float32]) -> None:
    generator.standard_normal(dtype=np.float32, out=out)
    out *= deviation


_pool = functools.cache(ThreadPoolExecutor)


def clipping(rows: Tensor, bound: float) -> Tensor:
    """For each row of a matrix, the factor that clips it. Rows that are not finite are set to zero, in place."""
    lengths = torch.linalg.vector_norm(rows, dim=1)
    rows.nan_to_num_(0, 0, 0)
    return (bound / lengths.clamp(min=bound)).nan_to_num_(0)
