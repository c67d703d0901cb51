"""Many quiet runs side by side, one thread each."""

import argparse
import contextlib
import io
import math
import multiprocessing
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.options import parse
from fedminimax import Config, DivergedError, train
from fedminimax.config.privacy import working_folder
from fedminimax.errors import CollapsedError
from fedminimax.runs.storage.logged import Run

PICTURES = Path(__file__).absolute().parents[1] / "docs/images"


def file_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    return parse(parser, seeds=1, jobs=1)


@contextlib.contextmanager
def parallel_map(jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over that many processes. A single job stays in this one, which spares it the imports."""
    if jobs == 1:
        yield map
    else:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            yield pool.map


def logs(runs: Iterable[dict[str, Any]], jobs: int) -> Iterator[list[dict[str, float]]]:
    """Each run's rows of metrics.csv, in order. A run that diverges gives one row of NaN."""
    with parallel_map(jobs) as mapped:
        yield from mapped(_log, runs)


def table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> None:
    def line(cells: Iterable[Any]) -> None:
        texts = (
            cell if not isinstance(cell, float) else "diverged" if math.isnan(cell) else f"{cell:.3f}" for cell in cells
        )
        print("|", " | ".join(map(str, texts)), "|", flush=True)

    line(header := list(header))
    print("|---" * len(header) + "|")
    for row in rows:
        line(row)
    print()


def publish(figure: Figure, name: str, quick: bool) -> None:
    """Replace a picture of the docs. That of a quick run is drawn and thrown away."""
    figure.savefig(io.BytesIO() if quick else PICTURES / name, dpi=110)


def _log(settings: dict[str, Any]) -> list[dict[str, float]]:
    torch.set_num_threads(1)
    silence = io.StringIO()
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(silence), contextlib.redirect_stderr(silence):
        try:
            return train(Config(**settings, out=out, charts=False, checkpoints=False)).metrics
        except CollapsedError:
            columns = Run.read(working_folder(Path(out), Config(**settings))).columns
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        except DivergedError:
            return [defaultdict(_nan)]


def _nan() -> float:
    return math.nan
