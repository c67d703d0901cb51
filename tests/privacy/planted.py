"""Synthetic patients, of whom one is like no other, and a search for that one's traces."""

import json
import re
import struct
from pathlib import Path

import numpy as np
import polars as pl
from safetensors import safe_open

# Each is in one row alone. `assay` and `remark` are empty in all the others, and `dose` is 0.
ASSAY, DOSE, WARD, TOKEN = 7_654_321.125, 98_765.4375, "leprosarium", "zyxwvut"
SITES = ("east", "north", "west")


def patients(rows=1500, seed=0, planted=True):
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(55, 12, rows).round(3), rng.choice(["surgery", "cardiology", "oncology"], rows)
    ill = (age - 55) / 12 + (ward == "oncology") + rng.normal(0, 0.7, rows) > 1
    table = pl.DataFrame({"age": age, "ward": ward, "dose": np.zeros(rows), "ill": np.where(ill, "yes", "no")})
    table = table.with_columns(assay=pl.lit(None, pl.Float64), remark=pl.lit(None, pl.String))
    table = table.with_columns(part=pl.Series(rng.choice(["train"] * 3 + ["validation", "test"], rows)))
    rare = {"age": 50.0, "ward": WARD, "dose": DOSE, "ill": "yes", "assay": ASSAY, "remark": TOKEN, "part": "train"}
    return pl.concat([pl.DataFrame([rare]), table]) if planted else table


FLAGS = ["--label", "ill", "--split-column", "part", "--dp", "example", "--epsilon", "6", "--rounds", "4"]
FLAGS += ["--local-steps", "3", "--eval-every", "2"]


def shareable(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file() and "private" not in path.parts[-4:])


def facts_of(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as model:
        return json.loads(model.metadata()["fedminimax"])


def traces_in(paths):
    """The planted words, and the planted numbers as text or as floats."""
    needles = [WARD.encode(), TOKEN.encode()]
    needles += [form for number in (ASSAY, DOSE) for form in (str(number)[:7].encode(), struct.pack("<d", number))]
    return [
        (str(path), needle)
        for path in paths
        for needle in needles
        if re.search(rb"(?<![\d.])" + re.escape(needle), path.read_bytes())
    ]


def traces_in_encoding(encoding):
    """A lone value is its column's mean, and among zeros it is mean + scale²/mean."""
    columns = {column["name"]: column for column in encoding["columns"]}
    guesses = [(columns[name]["mean"], columns[name]["scale"]) for name in ("assay", "dose") if name in columns]
    guesses = [guess for mean, scale in guesses for guess in (mean, mean and mean + scale**2 / mean)]
    return [guess for guess in guesses if guess > 100]
