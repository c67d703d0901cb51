"""Lengths, distances and sorted columns of a matrix whose rows may be as large as floats get.

The columns go through in pieces that stay in the cache. Squares are taken in float64, where 1e38² is finite.
"""

from collections.abc import Callable

import torch
from torch import Tensor

VALUES_PER_PIECE = {"cpu": 1 << 18, "cuda": 1 << 26}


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
