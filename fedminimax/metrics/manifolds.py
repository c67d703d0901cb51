"""Precision and recall of generated images (Kynkäänniemi et al., NeurIPS 2019), as torch-fidelity defines them.

A set's manifold is the union of the balls that reach from each of its points to the third nearest. Every pair of points
is measured, so the ranks share the rows, and each holds one tile of distances at a time.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedminimax.distributed.communicator import Communicator
from fedminimax.utils.randomness import exact_kernels

NEIGHBOURS = 3
TILE_SIDE = 2048


class Manifold(NamedTuple):
    points: Tensor
    radii: Tensor

    @classmethod
    @exact_kernels()
    def around(cls, points: Tensor, communicator: Communicator) -> Self:
        """Every rank gives the same points."""
        points, rank = points.to(communicator.device), NEIGHBOURS + 1  # The nearest is the point itself.

        def radii(rows: slice) -> Tensor:
            tiles = (torch.cdist(points[rows], others) for others in points.split(TILE_SIDE))
            nearest = [tile.topk(min(rank, tile.shape[1]), largest=False).values for tile in tiles]
            return torch.cat(nearest, dim=1).sort().values[:, rank - 1]

        return cls(points, communicator.map_rows(radii, len(points), TILE_SIDE))


@exact_kernels()
def precision_and_recall(generated: Manifold, real: Manifold, communicator: Communicator) -> tuple[float, float]:
    """The share of each set's points that lie in the other's manifold."""
    precise, recalled = (torch.zeros_like(each.radii) for each in (generated, real))
    for rows in communicator.my_pieces(len(precise), TILE_SIDE):
        for start in range(0, len(recalled), TILE_SIDE):
            columns = slice(start, start + TILE_SIDE)
            tile = torch.cdist(generated.points[rows], real.points[columns])
            precise[rows] += (tile <= real.radii[columns]).any(1)
            recalled[columns] += (tile <= generated.radii[rows, None]).any(0)
    precision, recall = (int(communicator.sum(hits).count_nonzero()) / len(hits) for hits in (precise, recalled))
    return precision, recall
