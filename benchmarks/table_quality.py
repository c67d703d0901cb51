"""Default settings on tables, beside scikit-learn on the same split: python -m benchmarks.table_quality FOLDER

FOLDER holds heart/, and tables/ with the other public files. --cards names a synthetic table of payments, with the
columns bank and fraud. --recall compares the losses at a false-positive rate of 0.05.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.options import parse
from benchmarks.runs import table
from fedminimax import Config, train
from fedminimax.tasks.scoring import default_positive
from fedminimax.training.build import read_data
from fedminimax.training.references import references

Settings = dict[str, Any]
LOSSES = {"square": {}, "cross-entropy": {"task": "classify"}, "partial AUC": {"loss": "partial_auc"}}
# One plain network keeps the thirty runs short.
FOR_RECALL = {"max_fpr": 0.05, "model": "table-net"}


def tables_in(folder: Path, cards: Path | None) -> dict[str, Settings]:
    files = folder / "tables"
    found: dict[str, Settings] = {
        "heart": {"dataset": folder / "heart", "positive": "1,2,3,4"},
        "bank": {"dataset": files / "bank-full.csv", "client_column": "job"},
        "mammography": {"dataset": files / "mammography.csv"},
        "adult": {"dataset": files / "adult-train.csv.gz", "test_data": files / "adult-test.csv.gz"},
        "phishing": {"dataset": files / "phishing.libsvm"},
    }
    return found | ({"cards": {"dataset": cards, "client_column": "bank"}} if cards else {})


def federated(settings: Settings) -> list[float]:
    """The test AUC, average precision and recall, and the seconds."""
    torch.set_num_threads(1)
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        train(Config(**settings, out=Path(out, "run"), baselines=False, charts=False, quiet=True))
        test = json.loads(Path(out, "run/report.json").read_text())["test"]
    return [test["auc"], test["average_precision"], test.get("recall_at_fpr", 0), time.perf_counter() - start]


def pooled(settings: Settings) -> list[float]:
    config = Config(**settings)
    dataset = read_data(config)
    with threadpool_limits(1):
        models = references(dataset, config.positive or default_positive(dataset), 0)
        return [x for _, *own in models.rows(models.figures) for x in own]


def quality(tables: dict[str, Settings], seeds: range, apply: Any) -> Iterator[list[object]]:
    runs = [own | {"seed": seed} for own in tables.values() for seed in seeds]
    ours = np.reshape(apply(federated, runs), (len(tables), len(seeds), -1))
    for name, own, theirs in zip(tables, ours, apply(pooled, tables.values()), strict=True):
        (auc, precision, _, _), aucs = own.mean(0).tolist(), own[:, 0]
        cell = f"{auc:.3f} ({aucs.min():.3f} to {aucs.max():.3f})"
        yield [name, cell, *theirs[::2], precision, *theirs[1::2], f"{own[:, 3].max():.0f}"]


def recall(tables: dict[str, Settings], seeds: range, apply: Any) -> Iterator[list[object]]:
    for name, own in tables.items():
        runs = [own | loss | FOR_RECALL | {"seed": seed} for loss in LOSSES.values() for seed in seeds]
        recalls = np.reshape(apply(federated, runs), (len(LOSSES), len(seeds), -1))[..., 2]
        yield [name, *(f"{each.mean():.3f} ± {each.std():.3f}" for each in recalls)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cards", type=Path)
    parser.add_argument("--recall", action="store_true")
    options = parse(parser)
    tables, seeds = tables_in(options.folder, options.cards), range(21, 26 if options.recall else 24)
    header = ["AUC: mean (range)", "Linear", "Trees", "Average precision", "Linear", "Trees", "Slowest, s"]
    compare, header = (recall, list(LOSSES)) if options.recall else (quality, header)
    if options.quick:
        quick = {"heart": tables["heart"] | {"rounds": 2}}
        table(["Table", *header], compare(quick, seeds[:1], lambda function, runs: list(map(function, runs))))
        return
    chosen = {name: own for name, own in tables.items() if name in ("bank", "cards") or not options.recall}
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        table(["Table", *header], compare(chosen, seeds, lambda function, runs: pool.map(function, runs, 1)))


if __name__ == "__main__":
    main()
