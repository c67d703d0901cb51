"""Synthetic tables beside those of CTGAN, TVAE and MST on the pooled rows, and a ring of Gaussians."""

import argparse
import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks import environments
from benchmarks.options import parse
from benchmarks.runs import table
from benchmarks.sites import federate
from benchmarks.synthetic import tables
from benchmarks.synthetic.judging import judged, utility
from fedminimax import Config, load, train

HEADER = ["Table", "Rows from", "AUC of trees trained on them", "AUC of trees that tell them apart", "Seconds"]
EPSILON, SITES = 3, 4
MODES, RADIUS, DEVIATION, POINTS = 8, 2, 0.02, 8000
QUICK = {"rounds": 1, "local_steps": 1, "score_samples": 100}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["tables", "private", "ring"])
    parser.add_argument("--data", type=Path, default="public-data", help="the folder with tables/ and heart/")
    parser.add_argument("--work", type=Path, default="runs/synthetic", help="it keeps the peers' rows, which take long")
    parser.add_argument("--tables", nargs="+", choices=tables.CLIENTS, default=list(tables.CLIENTS))
    parser.add_argument("--model", help="in the place of the default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parse(parser, tables=["heart"], seeds=[1])
    torch.set_num_threads(1)
    options.work = options.work.absolute()
    options.work.mkdir(parents=True, exist_ok=True)
    settings = {"task": "gan"} | ({"model": options.model} if options.model else {}) | (QUICK if options.quick else {})
    if options.case == "ring":
        table(
            ["Seed", "Modes covered", "Within three deviations", "Their spread over the real one", "Seconds"],
            _ring(options, settings),
        )
    else:
        table(HEADER, (_private if options.case == "private" else _tables)(options, settings))


def _tables(options: argparse.Namespace, settings: dict[str, Any]) -> Iterator[list[Any]]:
    for name in options.tables:
        files = tables.write(name, options.data, options.work)
        real, test = map(pd.read_csv, files)
        yield [name, "the real table", utility(real, test), "", ""]
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as out:
                seconds = _trained(settings | tables.CLIENTS[name], files.train, seed, out)
                yield [name, f"ours, seed {seed}", *judged(_rows_of(out, len(real)), real, test), seconds]
        for peer in () if options.quick else ("TVAE", "CTGAN"):
            yield _of_peer(peer, name, files)


def _private(options: argparse.Namespace, settings: dict[str, Any]) -> Iterator[list[Any]]:
    """The sites are forks, so every study is held before this process starts any threads."""
    name = "heart" if options.quick else "adult"
    files, names = tables.write(name, options.data, options.work), [f"site{site}" for site in range(SITES)]
    real, test = map(pd.read_csv, files)
    settings = settings | {"dp": "example", "epsilon": 30 if options.quick else EPSILON}
    with tempfile.TemporaryDirectory() as folder:
        seconds = {}
        for seed in options.seeds:
            Path(folder, str(seed)).mkdir()
            with contextlib.chdir(Path(folder, str(seed))):
                for site, rows in zip(names, _skewed(real, seed), strict=True):
                    rows.to_csv(f"{site}.csv", index=False)
                start = time.perf_counter()
                federate(names, settings | {"seed": seed}, suffix=".csv")
                seconds[seed] = round(time.perf_counter() - start)
        for seed in options.seeds:
            made = _rows_of(f"{folder}/{seed}/run", len(real))
            yield [name, f"ours, seed {seed}", *judged(made, real, test), seconds[seed]]
    if not options.quick:
        yield _of_peer("MST", name, files, str(EPSILON))


def _skewed(rows: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    """Deal the commonest label evenly, and any other in the proportions 1 : 2 : 3 : 4."""
    rng, label, rising = np.random.default_rng(seed), rows.iloc[:, -1], np.arange(1, SITES + 1)
    evenly, unevenly = (rng.choice(SITES, len(rows), p=shares) for shares in (None, rising / rising.sum()))
    sites = np.where(label == label.mode()[0], evenly, unevenly)
    return [rows[sites == site] for site in range(SITES)]


def _ring(options: argparse.Namespace, settings: dict[str, Any]) -> Iterator[list[Any]]:
    """A mode is covered if it has a quarter of its share of the points."""
    angles, modes = 2 * np.pi * np.arange(MODES) / MODES, np.arange(POINTS) % MODES
    centres, file = RADIUS * np.column_stack([np.cos(angles), np.sin(angles)]), options.work / "ring.npz"
    for seed in options.seeds:
        np.savez(file, x=np.random.default_rng(seed).normal(centres[modes], DEVIATION), client=modes)
        with tempfile.TemporaryDirectory() as out:
            seconds = _trained(settings, file, seed, out)
            distances = np.linalg.norm(load(out).sample(POINTS)[:, None] - centres, axis=2)
        is_near = distances.min(1) < 3 * DEVIATION
        counts = np.bincount(distances.argmin(1)[is_near], minlength=MODES)
        spread = float(np.sqrt(np.square(distances.min(1)[is_near]).sum() / max(1, 2 * is_near.sum())) / DEVIATION)
        yield [seed, int((counts >= POINTS / MODES / 4).sum()), float(is_near.mean()), spread, seconds]


def _trained(settings: dict[str, Any], dataset: Path, seed: int, out: str) -> int:
    """Return the processor's seconds for the whole run."""
    start = time.process_time()
    train(Config(dataset=dataset, seed=seed, out=out, quiet=True, **settings))
    return round(time.process_time() - start)


def _rows_of(run: str, count: int) -> pd.DataFrame:
    return pd.DataFrame(load(run).sample(count).to_dict(as_series=False))


def _of_peer(peer: str, name: str, files: tables.Files, *epsilon: str) -> list[Any]:
    out = files.train.with_name(f"{name}-{peer}.csv")
    if not out.exists():
        program = [environments.python("dpmm" if epsilon else "ctgan"), Path(__file__).with_name("peer.py")]
        subprocess.run([*program, peer, files.train, out, *epsilon], check=True, stdout=subprocess.DEVNULL)
    figures = judged(*map(pd.read_csv, (out, *files)))
    return [name, f"{peer}, pooled", *figures, out.with_suffix(".seconds").read_text()]


if __name__ == "__main__":
    main()
