"""Many quiet runs side by side, one thread each."""

import contextlib
import io
import math
import multiprocessing
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from fedminimax import Config, DivergedError, train


def auc_curves(runs: Iterable[dict[str, Any]], jobs: int) -> Iterator[list[float]]:
    """Each run's AUC at every evaluation, in order. A run that diverges gives NaN."""
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(_auc_curve, runs)


def _auc_curve(settings: dict[str, Any]) -> list[float]:
    torch.set_num_threads(1)
    silence = io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
        try:
            return [row["auc"] for row in train(Config(**settings, out=out, charts=False, checkpoints=False)).metrics]
        except DivergedError:
            return [math.nan]
