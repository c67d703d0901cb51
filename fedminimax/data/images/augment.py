"""Crop-and-flip augmentation."""

import numpy as np
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.utils.memory import upload


def crop_and_flip(images: Tensor, streams: list[np.random.Generator]) -> Tensor:
    """Shift each of [clients, samples, channels, height, width] by up to an eighth of its sides, and mirror half.

    The edge pixels are repeated into the gap, since no one colour is blank in every dataset.
    """
    _, samples, _, height, width = images.shape
    most = np.array([height // 8, width // 8, 1])
    draws = np.array([rng.integers(most * [-1, -1, 0], most + 1, (samples, 3)) for rng in streams], dtype=np.int64)
    down, right, mirrored = draws.reshape(-1, samples, 3, 1).transpose(2, 0, 1, 3)
    rows = np.clip(np.arange(height) + down, 0, height - 1)
    columns = np.clip(np.where(mirrored, np.arange(width)[::-1], np.arange(width)) + right, 0, width - 1)
    return _take(_take(images, rows[:, :, None, :, None], dim=3), columns[:, :, None, None, :], dim=4)


def _take(images: Tensor, indices: Indices, dim: int) -> Tensor:
    return images.take_along_dim(upload(indices, images.device), dim)
