"""The robust rules and their pre-aggregators.

A rule turns n finite rows, at most f of them hostile, into one. A pre-aggregator turns rows into rows that a rule tells
apart more easily when clients' data differ. Rows may be as large as floats get, so squares are taken in float64.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

WEISZFELD_ITERATIONS = 100
WEISZFELD_SMOOTHING = 1e-6  # of a typical distance between rows
DISTANCES_AT_ONCE = 1 << 20
# The columns go through in pieces that stay in the cache.
VALUES_PER_PIECE = {"cpu": 1 << 18, "cuda": 1 << 26}


def mean(rows: Tensor, f: int) -> Tensor:
    return means_of(rows, torch.arange(len(rows), device=rows.device))


def median(rows: Tensor, f: int) -> Tensor:
    """Yin, Chen, Ramchandran, Bartlett, 2018."""
    return per_sorted_column(rows, _middle)


def trimmed_mean(rows: Tensor, f: int) -> Tensor:
    """Yin et al., 2018: per coordinate, the mean without the f lowest and the f highest."""
    return per_sorted_column(rows, lambda values: values[:, f : len(rows) - f].mean(1))


def meamed(rows: Tensor, f: int) -> Tensor:
    """Xie, Koyejo, Gupta, 2018: per coordinate, the mean of the n − f values nearest the median."""
    kept = len(rows) - f

    def around_median(values: Tensor) -> Tensor:
        # They are a run of the sorted values, so they hold just one of the i-th and the (i + n − f)-th.
        low, high, middle = values[:, :f], values[:, kept:], _middle(values)[:, None]
        return (values[:, f:kept].sum(1) + torch.where(middle - low > high - middle, high, low).sum(1)) / kept

    return per_sorted_column(rows, around_median)


def krum(rows: Tensor, f: int) -> Tensor:
    """Blanchard, El Mhamdi, Guerraoui, Stainer, 2017: the row closest to its n − f − 2 nearest."""
    return rows[_krum_ranking(rows, f)[0]].clone()


def multi_krum(rows: Tensor, f: int) -> Tensor:
    return means_of(rows, _krum_ranking(rows, f)[: len(rows) - f])


def mda(rows: Tensor, f: int) -> Tensor:
    """El Mhamdi, Guerraoui, Rouault, 2018: the mean of the n − f rows with the smallest diameter."""
    distances, subsets = squared_distances(inner_products(rows)), _subsets(len(rows), len(rows) - f).to(rows.device)
    diameters, totals = [], []
    for some in subsets.split(max(1, DISTANCES_AT_ONCE // len(rows) ** 2)):
        within = distances[some[:, :, None], some[:, None, :]].flatten(1)
        diameters.append(within.amax(1))
        totals.append(within.sum(1))
    # One pair sets a diameter, so subsets often tie. The tightest wins, and not the one that comes first.
    diameter = torch.cat(diameters)
    return means_of(rows, subsets[torch.where(diameter == diameter.min(), torch.cat(totals), torch.inf).argmin()])


def geometric_median(rows: Tensor, f: int) -> Tensor:
    """Pillutla, Kakade, Harchaoui, 2022. Each iterate is a mix of the rows, so only its n weights are iterated."""
    products = inner_products(rows).nan_to_num_()
    distances = squared_distances(products).sqrt().kthvalue(len(rows) // 2 + 1).values
    floor = (WEISZFELD_SMOOTHING * distances.min()).clamp(min=1e-100)
    for _ in range(WEISZFELD_ITERATIONS):
        weights = 1 / distances.clamp(min=floor)
        weights /= weights.sum()
        along = products @ weights
        distances = (products.diagonal() - 2 * along + weights @ along).clamp(min=0).sqrt()
    return weights.to(rows.dtype) @ rows


def centered_clipping(rows: Tensor, f: int, centre: Tensor | None = None, radius: float = 0) -> Tensor:
    """Karimireddy, He, Jaggi, 2021: v + mean clip(row − v, radius). With no radius, the median distance from v."""
    distances = norms(rows, centre)
    weights = (shrinkage(distances, radius or distances.median()) / len(rows)).to(rows.dtype)
    return weights @ rows if centre is None else weights @ rows + (1 - weights.sum()) * centre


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


def norms(rows: Tensor, centre: Tensor | None = None) -> Tensor:
    """Each row's distance from `centre`, or from zero."""
    squares = rows.new_zeros(len(rows), dtype=torch.float64)
    for columns in _pieces(rows):
        piece = rows[:, columns].double()
        squares += torch.linalg.vector_norm(piece if centre is None else piece - centre[columns], dim=1).square()
    return squares.sqrt()


def inner_products(rows: Tensor) -> Tensor:
    products = rows.new_zeros((len(rows), len(rows)), dtype=torch.float64)
    for columns in _pieces(rows):
        piece = rows[:, columns].double()
        products.addmm_(piece, piece.T)
    return products


def squared_distances(products: Tensor) -> Tensor:
    squares = products.diagonal()
    distances = squares[:, None] + squares[None] - (products + products.T)
    return distances.nan_to_num_(nan=torch.inf, posinf=torch.inf).clamp_(min=0).fill_diagonal_(0)


def means_of(rows: Tensor, chosen: Tensor) -> Tensor:
    """The mean of the rows that each line of `chosen` lists. Dividing first keeps the sum finite."""
    weights = rows.new_zeros((*chosen.shape[:-1], len(rows)))
    return weights.scatter_(-1, chosen, 1 / chosen.shape[-1]) @ rows


def shrinkage(lengths: Tensor, radius: Tensor | float) -> Tensor:
    """The factors that clip vectors of these lengths to `radius`."""
    return torch.where(lengths > radius, radius / lengths, 1)


def per_sorted_column(rows: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`reduce` takes a [columns, n] matrix with each line in ascending order, and gives a number for each line."""
    result = rows.new_empty(rows.shape[1])
    for columns in _pieces(rows):
        piece = rows[:, columns].T.clone(memory_format=torch.contiguous_format)
        if piece.is_cpu:
            piece.numpy().sort()  # NumPy's sort is vectorised, and torch's is not.
        else:
            piece = piece.sort().values
        result[columns] = reduce(piece)
    return result


def _pieces(rows: Tensor) -> list[slice]:
    width = max(1, VALUES_PER_PIECE["cpu" if rows.is_cpu else "cuda"] // max(1, len(rows)))
    return [slice(start, start + width) for start in range(0, rows.shape[1], width)]


def _middle(values: Tensor) -> Tensor:
    count = values.shape[1]
    return values[:, (count - 1) // 2] / 2 + values[:, count // 2] / 2


def _krum_ranking(rows: Tensor, f: int) -> Tensor:
    nearest_first = squared_distances(inner_products(rows)).sort().values  # The first is the row itself.
    return nearest_first[:, 1 : len(rows) - f - 1].sum(1).argsort(stable=True)


@functools.lru_cache(maxsize=16)
def _subsets(count: int, size: int) -> Tensor:
    return torch.tensor(list(itertools.combinations(range(count), size)))
