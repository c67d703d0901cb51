"""What Guerraoui, Gupta, Pinot, Rouault and Stephan (2021) log of each step."""

import itertools
import math

import torch
from torch import Tensor


def observed(honest: Tensor, hostile: Tensor, aggregate: Tensor) -> dict[str, float]:
    """Lengths, largest coordinates, cosines and spreads. NaN where a side has no rows."""
    groups = {"honest": honest.double(), "attack": hostile.double()}
    vectors = {name: rows.mean(0) for name, rows in groups.items()} | {"aggregate": aggregate.double()}
    lengths = {name: vector.norm() for name, vector in vectors.items()}
    figures = {f"{name}_norm": length for name, length in lengths.items()}
    figures |= {f"{name}_max": vector.abs().max() for name, vector in vectors.items()}
    for one, other in itertools.combinations(vectors, 2):
        figures[f"{one}_{other}_cosine"] = vectors[one] @ vectors[other] / (lengths[one] * lengths[other])
    for name, rows in groups.items():
        figures[f"{name}_spread"] = (rows - vectors[name]).norm() / math.sqrt(max(0, len(rows) - 1))
    return dict(zip(figures, torch.stack(list(figures.values())).tolist(), strict=True))
