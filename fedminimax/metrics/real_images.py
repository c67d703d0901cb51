"""The real images that generated ones are scored against."""

import numpy as np
from torch import Tensor

from fedminimax.data.dataset import SPLIT_SEED
from fedminimax.errors import InputError
from fedminimax.models.sampler import as_pixels

FEWEST_IMAGES = 10  # The Inception Score is a mean over ten parts.


def check_images(values: Tensor, needed_by: str) -> None:
    if values.dim() != 4 or values.shape[1] not in (1, 3):
        raise InputError(
            f"{needed_by} needs images of shape (1 or 3, height, width), and the samples have shape "
            f"{tuple(values.shape[1:])}. Save them in that shape, or as uint8."
        )
    if values.is_floating_point() and max(-values.min(), values.max()) > 1.001:
        raise InputError(f"{needed_by} needs pixels in [−1, 1]. Scale them to that range, or save them as uint8.")
    if len(values) < FEWEST_IMAGES:
        raise InputError(f"{needed_by} needs at least {FEWEST_IMAGES} images, and has {len(values)}. Add some.")


def real_images(values: Tensor, most: int) -> Tensor:
    """Up to `most` of the images as bytes, the same ones in every run."""
    return as_pixels(values[np.sort(np.random.RandomState(SPLIT_SEED).permutation(len(values))[:most])])
