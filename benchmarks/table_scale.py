"""Time and peak memory on a synthetic CSV, and on one with a tenth of its rows: python -m benchmarks.table_scale"""

import argparse
import contextlib
import io
import multiprocessing
import operator
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.options import parse
from fedminimax import Config, train
from fedminimax.training.build import read_data


def write_table(path: Path, rows: int) -> None:
    """Twelve numbers, four categories, a date, an identifier, a site and a rare label; some cells are missing."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(12, rows)).round(4)
    columns: dict[str, Any] = {"customer_id": rng.permutation(rows), "site": rng.integers(20, size=rows)}
    for place, values in enumerate(numbers):
        columns[f"number {place}"] = pl.Series(np.where(rng.random(rows) < 0.01, np.nan, values), nan_to_null=True)
    for size in (2, 4, 8, 16):
        columns[f"one of {size}"] = pl.Series([f"kind {kind}" for kind in range(size)])[rng.integers(size, size=rows)]
    columns["joined"] = np.datetime64("2020-01-01") + rng.integers(2000, size=rows)
    columns["label"] = (numbers[0] + numbers[1] * numbers[2] + rng.normal(size=rows) > 2.5).astype(int)
    pl.DataFrame(columns).write_csv(path)


def measure(path: Path, rounds: int) -> tuple[float, float, float]:
    """Seconds to read, seconds for a whole run with its own reading, and peak GB."""
    config = Config(dataset=str(path), client_column="site", model="mlp", rounds=rounds, out=path.with_suffix(""))
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        train(config)
    trained, peak = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    read_data(config)
    return time.perf_counter() - trained, trained - start, peak / 1e9


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A process's peak memory never falls, and a child starts from its parent's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the larger table")
    parser.add_argument("--rounds", type=int, default=200)
    options = parse(parser, rows=5000, rounds=1)

    call = operator.call if options.quick else in_fresh_process
    results = []
    print(f"{'rows':>10} {'read, s':>9} {'run, s':>9} {'peak, GB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (options.rows // 10, options.rows):
            path = Path(folder, f"synthetic-{rows}.csv")
            call(write_table, path, rows)
            results.append(call(measure, path, options.rounds))
            print(f"{rows:>10,}", *(f"{figure:>9.2f}" for figure in results[-1]))
    print(f"{'ratio':>10}", *(f"{large / small:>9.1f}" for small, large in zip(*results, strict=True)))


if __name__ == "__main__":
    main()
