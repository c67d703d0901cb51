"""Synthetic scans, listed in a table."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

QUICK = {"rounds": 2, "local_steps": 2, "algorithm": "CODASCA", "device": "cpu", "charts": False}
LISTED = {"dataset": "scans.csv", "image_column": "path", "model": "linear", **QUICK, "strict": False}


def write_scans(count=120, side=8, table="scans.csv", folder="images", seed=0):
    """Grey images, two to a patient. `mass` brightens the top half and `fluid level` the bottom, if marked."""
    rng = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(count):
        mass, fluid = rng.random(2) < 0.4
        pixels = rng.integers(40, 160, (side, side)) + 25 * np.repeat([mass, fluid], side // 2)[:, None]
        Image.fromarray(pixels.astype(np.uint8)).save(path := f"{folder}/{index}.png")
        rows.append(
            {
                "path": path,
                "patient": f"p{index // 2}",
                "site": ("east", "north", "west")[index // 2 % 3],
                "age": 20 + index // 2,
                "split": "test" if index // 2 % 4 == 0 else "train",
                "fluid level": {3: "", 7: "-1.0"}.get(index % 11, str(float(fluid))),
                "mass": int(mass),
            }
        )
    write_rows(table, rows)
    return rows


def write_rows(path, rows):
    with Path(path).open("w", newline="") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(rows)


def marks(rows, name):
    """1, 0, or -1 for unknown."""
    return np.array([float(row[name] if row[name] != "" else -1) for row in rows])
