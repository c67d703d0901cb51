"""A synthetic consortium over two years."""

import json
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax.cli import main
from tests.sites.support import NAMES

QUICK = ["--rounds", 4, "--eval-every", 2, "--model", "linear", "--label", "ill"]


def patients(seed, rows=400, shift=0.0, year=2024, older=0):
    rng = np.random.default_rng([seed, year])
    age, sex = rng.normal(60 + older, 12, rows).round(), rng.integers(2, size=rows)
    dose, ward = rng.normal(5, 1, rows).round(4), rng.choice(["surgery", "cardiology", "oncology"], rows)
    risk = (age - 60) / 10 + 0.5 * sex + 0.8 * (dose - 5) - 1.5 + shift
    columns = {"age": age, "sex": np.array(["Male", "Female"])[sex], "dose": dose, "ward": ward}
    columns["seen"] = [f"{year}-{month:02}-15" for month in rng.choice([1, 4, 7, 10], rows)]
    columns["stay"] = (3 + risk + rng.normal(size=rows)).round(3)
    columns["grade"] = np.array(["low", "middle", "high"])[np.digitize(risk + rng.normal(size=rows), [-2, -0.5])]
    return pl.DataFrame(columns | {"ill": (rng.logistic(size=rows) < risk).astype(int)})


def write_year(names=NAMES, year=2024, change=lambda site, rows: rows, **options):
    """A site that has a file gets the year's rows added to it."""
    Path("data").mkdir(exist_ok=True)
    for seed, site in enumerate(names):
        path, rows = Path(f"data/{site}.csv"), change(site, patients(seed, year=year, **options))
        earlier = [pl.read_csv(path, schema=rows.schema)] if path.exists() else []
        pl.concat([*earlier, rows]).write_csv(path)


def hold(programs, *words, sites=NAMES, out="run", of_site=lambda site: ()):
    programs.serve(*words, out=out)
    for site in sites:
        programs.join(site, *of_site(site))
    programs.finish()


def first_study(programs, *words, **options):
    hold(programs, *QUICK, "--drop-columns", "seen,stay,grade", *words, **options)


def read_json(path):
    return json.loads(Path(path).read_text())


def records(folder):
    return {
        (each["by"], each["subgroup"].lower(), each["label"]): each
        for each in read_json(f"{folder}/evaluation.json")["figures"]
    }


def evaluated_pooled(run, *words):
    assert main(["evaluate", run, "data", "--rows", "all", "--resamples", "400", "--out", "pooled", *words]) == 0
    return records("pooled")
