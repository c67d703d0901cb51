"""Synthetic rows from three unlike sites: fedminimax --dataset examples/dataset.py:three_sites"""

from typing import Any

import numpy as np


def three_sites() -> dict[str, Any]:
    rng = np.random.default_rng(0)
    site = rng.integers(3, size=3000)
    x = rng.normal(size=(3000, 8)) + site[:, None] / 2
    risk = x[:, 0] - x[:, 1] * x[:, 2] + rng.normal(scale=0.3, size=3000)
    return {"x": x, "y": risk > 2, "client": np.array(["north", "south", "west"])[site]}
