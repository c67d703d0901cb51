"""Whether a generator gives its training images away.

An image's closeness is its distance in pixels to the nearest training image, over its mean distance to the ten nearest
(Carlini et al., USENIX Security 2023). A blurred image is near to many at once, and so is not close to any. An image
counts as memorised if it is closer than all but a hundredth of the held-out images are.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fedminimax.distributed.communicator import Communicator
from fedminimax.models.sampler import as_pixels
from fedminimax.utils.randomness import exact_kernels

NEIGHBOURS = 10
BY_CHANCE = 0.01
# A generator is flagged above this share, which leaves room for the noise of few held-out images.
MOST_MEMORISED = 0.1
FEWEST_HELD_OUT = 30
PAIRS = 20
VALUES_PER_TILE = 1 << 23


class Memorisation(NamedTuple):
    share: float
    # The closest generated images as bytes, each followed by its nearest training image.
    pairs: Tensor


def memorisation(generated: Tensor, held_out: Tensor, train: Tensor, communicator: Communicator) -> Memorisation:
    """Every rank gives the same images, and searches its share of `train` a tile at a time."""
    distances, nearest = _nearest(torch.cat([generated, held_out]), train, communicator)
    closeness = distances[:, 0] / distances.mean(1).clamp(min=1e-9)
    own, usual = closeness.split([len(generated), len(held_out)])
    # Held-out images that repeat a training image must not set the bar at 0, where nothing would pass it.
    share = (own <= usual.quantile(BY_CHANCE, interpolation="lower").clamp(min=0.25)).double().mean().item()
    closest = own.argsort(stable=True)[:PAIRS]
    pairs = torch.stack([generated[closest], as_pixels(train[nearest[closest]]).cpu()], dim=1)
    return Memorisation(share, pairs.flatten(0, 1))


def copying(share: float) -> str:
    """What to say of a generator with that share of memorised images, if it is too high."""
    is_high = share > MOST_MEMORISED
    return f"{share:.0%} of its images nearly copy a training image, so it must not be shared" if is_high else ""


@exact_kernels()
def _nearest(images: Tensor, train: Tensor, communicator: Communicator) -> tuple[Tensor, Tensor]:
    """Each image's distances to its nearest training images, and which is the very nearest."""
    queries = _as_points(images, communicator.device)
    # One row for each neighbour, so that the ranks' candidates can be put one after another.
    distances = queries.new_full((NEIGHBOURS, len(queries)), torch.inf)
    places = torch.zeros_like(distances, dtype=torch.int64)
    for rows in communicator.my_pieces(len(train), max(1, VALUES_PER_TILE // max(queries.shape))):
        tile = torch.cdist(_as_points(train[rows], queries.device), queries)
        numbers = torch.arange(rows.start, rows.start + len(tile), device=tile.device)[:, None].expand_as(tile)
        distances, places = _least(torch.cat([distances, tile]), torch.cat([places, numbers]))
    distances, places = _least(communicator.concatenate(distances), communicator.concatenate(places))
    return distances.T.cpu(), places[0].cpu()


def _least(distances: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    least, order = distances.topk(NEIGHBOURS, dim=0, largest=False)
    return least, places.gather(0, order)


def _as_points(images: Tensor, device: torch.device) -> Tensor:
    return as_pixels(images.to(device)).flatten(1) / 127.5 - 1
