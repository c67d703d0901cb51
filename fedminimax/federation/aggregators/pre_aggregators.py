"""The pre-aggregators. Each turns rows into rows that a rule tells apart more easily when clients' data differ."""

import math

import numpy as np
import torch
from torch import Tensor

from fedminimax.federation.aggregators.geometry import inner_products, means_of, norms, shrinkage, squared_distances


def nnm(rows: Tensor, f: int) -> Tensor:
    """Allouah et al., 2023: each row becomes the mean of its n − f nearest, itself among them."""
    return means_of(rows, squared_distances(inner_products(rows)).argsort(stable=True)[:, : len(rows) - f])


def bucketing(rows: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """Karimireddy, He, Jaggi, 2022: the means of shuffled groups."""
    buckets = rng.permutation(len(rows)) // size
    shares = 1 / np.bincount(buckets)[buckets]
    means = rows.new_zeros((math.ceil(len(rows) / size), rows.shape[1]))
    for row, bucket, share in zip(rows, buckets.tolist(), shares.tolist(), strict=True):
        means[bucket].add_(row, alpha=share)
    return means


def arc(rows: Tensor, f: int) -> Tensor:
    """Allouah et al., 2025: the ⌊2f(n − f)/n⌋ longest rows are clipped to the length of the next."""
    n, lengths = len(rows), norms(rows)
    radius = lengths.sort(descending=True).values[2 * f * (n - f) // n]
    return torch.mul(rows, shrinkage(lengths, radius).to(rows.dtype)[:, None])
