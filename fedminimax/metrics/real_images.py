"""The real images that generated ones are scored against."""

import numpy as np
from torch import Tensor

from fedminimax.data.dataset import SPLIT_SEED
from fedminimax.errors import InputError
from fedminimax.models.sampler import as_pixels

FEWEST_IMAGES = 10  # The Inception Score is a mean over ten parts.


def check_images(values: Tensor, name: str) -> list[str]:
    """Refuse what cannot be generated or scored, and return any warnings."""
    check_shape(tuple(values.shape[1:]), len(values), name)
    return check_range(values, name)


def check_shape(shape: tuple[int, ...], count: int, name: str) -> None:
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(
            f"a GAN or a score needs images of shape (1 or 3, height, width), and {name} has samples of shape "
            f"{shape}. Save them in that shape, or as uint8."
        )
    if count < FEWEST_IMAGES:
        raise InputError(f"a score needs at least {FEWEST_IMAGES} images, and {name} has {count}. Add some.")


def check_range(values: Tensor, name: str) -> list[str]:
    if not values.is_floating_point():
        return []
    if max(-values.min(), values.max()) > 1.001:
        raise InputError(f"a GAN or a score needs pixels in [−1, 1]. Scale {name} to that range, or save it as uint8.")
    return [f"{name} has no negative pixel, and −1 is black. If 0 is, save 2·x − 1."] if values.min() >= 0 else []


def real_images(values: Tensor, most: int) -> Tensor:
    """Up to `most` of the images as bytes, the same ones in every run."""
    return as_pixels(values[np.sort(np.random.RandomState(SPLIT_SEED).permutation(len(values))[:most])])
