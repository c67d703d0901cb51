"""A synthetic table of admissions, written as people write such files."""

from datetime import date, timedelta
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax import Config, train

QUICK = {"task": "gan", "rounds": 4, "eval_every": 4, "score_samples": 200, "clients": 4, "charts": False}
FLAGS = ["--task", "gan", "--rounds", 4, "--eval-every", 2, "--score-samples", 200]


def admissions(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    age, ward = rng.integers(18, 90, rows), rng.choice(["Surgery", "ICU", "Day Clinic"], rows)
    is_ill = (age - 55) / 8 + 2 * (ward == "ICU") + rng.logistic(size=rows) > 1
    days, minutes = rng.integers(0, 700, rows), rng.integers(6 * 60, 22 * 60, rows)
    columns = {
        "patient_id": [f"P-{seed}-{row:05}" for row in range(rows)],
        "age": age,
        "ward": ward,
        "fee": [f"${fee:,.2f}" for fee in rng.lognormal(7, 1, rows)],
        "weight": [f"{kg:.1f} kg" if kg < 95 else "NA" for kg in rng.normal(78, 12, rows)],
        "admitted": [f"{date(2022, 1, 1) + timedelta(int(day)):%d.%m.%Y}" for day in days],
        "at": [f"{minute // 60:02}:{minute % 60:02}" for minute in minutes],
        "oxygen": [f"{share}%" for share in rng.integers(85, 100, rows)],
        "debt": np.where(rng.random(rows) < 0.7, 0, rng.integers(-500, 90_000, rows)),
        "country": ["PT"] * rows,
        "note": [f"seen by the doctor of shift {seed} in room {row} today" for row in range(rows)],
        "outcome": np.where(is_ill, "Ill", "Well"),
    }
    return pl.DataFrame(columns)


def trained(rows, out="run", **settings):
    rows.write_csv("rows.csv")
    return train(Config(dataset="rows.csv", out=out, **QUICK | settings))


def as_text(path):
    return pl.read_csv(Path(path), infer_schema=False)
