"""Scaling and centre-cropping, with the geometry of torchvision's Resize followed by CenterCrop."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

VALUES_PER_BLOCK = 2**24


def covering(size: tuple[int, int], target: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
    """The least size of these proportions that covers `target`, and the offset that centres `target` in it."""
    scaled = max(target[0], target[1] * size[0] // size[1]), max(target[1], target[0] * size[1] // size[0])
    return scaled, (round((scaled[0] - target[0]) / 2), round((scaled[1] - target[1]) / 2))


def resized(samples_values: Tensor, side: int) -> Tensor:
    """[N, C, H, W] bytes or floats as [N, C, side, side] of the same type."""
    if samples_values.shape[2:] == (side, side):
        return samples_values
    return torch.cat(list(resized_blocks(samples_values, side)))


def resized_blocks(images: Tensor, side: int) -> Iterator[Tensor]:
    """In blocks, because bytes are scaled as floats, which take four times the memory."""
    _, channels, height, width = images.shape
    scaled, (top, left) = covering((height, width), (side, side))
    values_per_image = channels * max(height * width, scaled[0] * scaled[1])
    for block in images.split(max(1, VALUES_PER_BLOCK // values_per_image)):
        floats = block.to(torch.promote_types(images.dtype, torch.float32))
        floats = functional.interpolate(floats, scaled, mode="bilinear", antialias=True)
        floats = floats[..., top : top + side, left : left + side]
        yield (floats if images.is_floating_point() else floats.round()).to(images.dtype)
