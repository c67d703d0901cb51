"""Whether generated rows lie beside the training rows more often than beside held-out ones."""

import torch
from torch import Tensor

VALUES_PER_TILE = 1 << 22
# Held-out rows that get few votes by luck also show too little variance, so that of so many more votes is added.
DOUBTFUL_VOTES = 2


def excess_of_copies(
    generated: Tensor, train: Tensor, held_out: Tensor, radius: float, p: float
) -> tuple[float, float]:
    """Return the share of the generated rows that are copies, and its variance. `p` is that of `torch.cdist`.

    A generated row that has real rows within the `radius` shares one vote among the nearest. A generator that has not
    seen single rows gives a training row as many votes as a held-out one, also where real rows repeat each other.
    """
    real = torch.cat([train, held_out])
    votes = torch.zeros(len(real), dtype=torch.float64)
    for tile in generated.split(max(1, VALUES_PER_TILE // len(real))):
        distances = _distances(tile, real, p)
        least = distances.amin(1, keepdim=True)
        near = least[:, 0] <= radius
        is_nearest = (distances[near] <= least[near]).float()
        votes += (is_nearest / is_nearest.sum(1, keepdim=True)).sum(0) / len(generated)
    own, others = votes.split([len(train), len(held_out)])
    # Chance goes by the held-out rows alone, or many copies of one row would pass for luck.
    variance = len(train) * (1 + len(train) / len(held_out)) * others.var(correction=0)
    variance += DOUBTFUL_VOTES * (len(real) / len(held_out) / len(generated)) ** 2
    return float(own.sum() - len(train) * others.mean()), float(variance)


def _distances(tile: Tensor, real: Tensor, p: float) -> Tensor:
    if p:
        return torch.cdist(tile, real, p)
    # Column by column on small integers, this is many times as fast as `cdist`.
    different = torch.zeros(len(tile), len(real), dtype=torch.uint8)
    for ours, theirs in zip(tile.T.short(), real.T.short().contiguous(), strict=True):
        different += ours[:, None] != theirs
    return different
