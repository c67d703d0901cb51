"""A default study, with masks, on the split of FLamby's heart benchmark: python -m benchmarks.flamby public-data"""

import argparse
import contextlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import torch
from sklearn.model_selection import train_test_split

from benchmarks.options import parse
from benchmarks.runs import table
from benchmarks.sites import federate
from fedminimax import load

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("data", type=Path, help="holds heart/, with UCI's four processed.*.data files")
    flags.add_argument("--seeds", type=int, nargs="+", default=[21, 22])
    options = parse(flags, seeds=[21])
    tables = {name: as_in_flamby(options.data / f"heart/processed.{name}.data") for name in HOSPITALS}
    more = {"rounds": 2} if options.quick else {}
    table(["Seed", "All test rows", "Mean over the hospitals"], (study(tables, seed, more) for seed in options.seeds))


def as_in_flamby(path: Path) -> pl.DataFrame:
    rows = pl.read_csv(path, has_header=False, null_values="?", infer_schema_length=None)
    rows = rows.drop(rows.columns[10:13]).drop_nulls()
    ill = (rows[:, -1] > 0).to_numpy().astype(int)
    strata = ill if np.bincount(ill, minlength=2).min() > 2 else None
    train, _ = train_test_split(np.arange(len(rows)), train_size=0.66, test_size=0.34, random_state=43, stratify=strata)
    split = np.where(np.isin(np.arange(len(rows)), train), "train", "test")
    return rows.drop(rows.columns[-1]).with_columns(split=split, ill=ill)


def study(tables: dict[str, pl.DataFrame], seed: int, more: dict[str, int]) -> list[object]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, rows in tables.items():
            rows.write_csv(f"{name}.csv")
        # The study's processes are forks, and polars hangs in a fork of a process that has used it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as fresh:
            fresh.submit(federate, list(tables), {"split_column": "split", "seed": seed, **more}, ".csv").result()
        model, tests = load("run"), [rows.filter(split="test") for rows in tables.values()]
        right = [(model.predict(rows)["prediction"].cast(int) == rows["ill"]).to_numpy() for rows in tests]
    return [seed, float(np.concatenate(right).mean()), float(np.mean([each.mean() for each in right]))]


if __name__ == "__main__":
    main()
