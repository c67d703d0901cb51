"""False alerts and predicted cases at each of four masked sites, by the study's threshold and by the site's own.

The rows are synthetic. The sites differ in their patients' ages and in a risk that no column shows, so that the
outcome's prevalence runs from 2% to 13%.
"""

import argparse
import contextlib
import math
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

import fedminimax
from benchmarks.options import parse
from benchmarks.sites import federate
from fedminimax.runs.logging.rendering import table
from fedminimax.utils.text import csv_file

MAX_FPR, NEW_ROWS = 0.1, 20_000
# For each site: its rows, its patients' mean age, and its hidden log-odds.
SITES = {"east": (600, 50, -3.75), "north": (1500, 56, -3.45), "south": (900, 62, -3.1), "west": (1200, 68, -2.95)}


def patients(site: str, rows: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    _, mean_age, hidden = SITES[site]
    age, pressure, smokes = rng.normal(mean_age, 10, rows), rng.normal(130, 15, rows), rng.random(rows) < 0.3
    risk = hidden + (age - 60) / 15 + (pressure - 130) / 25 + 0.6 * smokes
    columns = {"age": age.round(), "pressure": pressure.round(), "smokes": np.where(smokes, "yes", "no")}
    return columns | {"stroke": (rng.logistic(size=rows) < risk).astype(int)}


def on_new_rows(model: str, rows: pl.DataFrame) -> list[float]:
    """Return the false-positive rate, and the predicted cases over the observed ones."""
    scored = fedminimax.load(model).predict(rows)
    is_ill = rows["stroke"].to_numpy() == 1
    return [float((scored["prediction"].to_numpy()[~is_ill] == "1").mean()), scored["probability"].sum() / is_ill.sum()]


def study(seed: int, settings: dict[str, object]) -> list[list[float]]:
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for site, (rows, _, _) in SITES.items():
            columns = patients(site, rows, rng)
            Path(f"{site}.csv").write_bytes(csv_file([list(columns), *zip(*columns.values(), strict=True)]))
        federate(list(SITES), {"max_fpr": MAX_FPR, "seed": seed, **settings}, ".csv")
        figures = []
        for site in SITES:
            new = pl.DataFrame(patients(site, NEW_ROWS, rng))
            models = (str(Path("run").absolute()), str(Path("runs", site).absolute()))
            figures.append(
                [new["stroke"].sum() / NEW_ROWS, *(each for model in models for each in on_new_rows(model, new))]
            )
    return figures


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--seeds", type=int, default=20)
    flags.add_argument("--rounds", type=int, default=40)
    options = parse(flags, seeds=1, rounds=1)
    # A process that has used polars cannot be forked, so each study has one of its own.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        found = np.array(list(pool.map(partial(study, settings={"rounds": options.rounds}), range(options.seeds))))
    means, errors = found.mean(0), found.std(0) / math.sqrt(max(1, options.seeds - 1))
    header = [
        "site",
        "prevalence",
        "false alerts",
        "predicted/observed",
        "own: false alerts",
        "own: predicted/observed",
    ]
    rows = [
        [site, f"{own[0]:.1%}", *(f"{x:.3f} ± {e:.3f}" for x, e in zip(own[1:], error[1:], strict=True))]
        for site, own, error in zip(SITES, means, errors, strict=True)
    ]
    print(table(header, rows))


if __name__ == "__main__":
    main()
