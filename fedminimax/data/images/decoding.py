"""One image file as a viewer shows it: upright, over white, in 8 bits.

Files and arrays are scaled and cropped alike, with the geometry of torchvision's Resize followed by CenterCrop.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from fedminimax.data.images.cache import Pixels
from fedminimax.data.images.dicom import Levels, dicom_header, dicom_image, is_dicom

Shape = tuple[int, int, int]

LARGEST_KEPT_SIDE = 256
# JPEG can shrink while it decodes, far faster. Stopping at this multiple of the target leaves the result as sharp.
DRAFT_MARGIN = 4
VALUES_PER_BLOCK = 2**24


@dataclass(frozen=True)
class Header:
    grey: bool
    # Height and width once upright, or None for an image too large to keep its size.
    size: tuple[int, int] | None


def read_header(path: Path) -> Header:
    if is_dicom(path):
        grey, size = dicom_header(path)
        return Header(grey, size if max(size) <= LARGEST_KEPT_SIDE else None)
    with Image.open(path) as image:
        grey = _is_grey(image)
        if max(image.size) > LARGEST_KEPT_SIDE:
            return Header(grey, None)
        if image.width != image.height:
            ImageOps.exif_transpose(image, in_place=True)
        return Header(grey, (image.height, image.width))


def decode(path: Path, shape: Shape, levels: Levels = ()) -> Pixels:
    """`levels` are the values of black and white, in grey images of more than 8 bits and in grey DICOM."""
    channels, height, width = shape
    mode = "L" if channels == 1 else "RGB"
    if is_dicom(path):
        image = dicom_image(path, levels).convert(mode)
    else:
        with Image.open(path) as file:
            _shrink_jpeg(file, DRAFT_MARGIN * max(height, width))
            ImageOps.exif_transpose(file, in_place=True)
            image = _over_white(_in_8_bits(file, levels)).convert(mode)
    scaled, (left, top) = covering(image.size, (width, height))
    image = image.resize(scaled, Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def has_levels(path: Path) -> bool:
    """Whether `levels` have an effect on it."""
    if is_dicom(path):
        is_grey, _ = dicom_header(path)
        return is_grey
    with Image.open(path) as image:
        return image.mode.startswith(("I", "F"))


def _shrink_jpeg(file: Image.Image, least_side: int) -> None:
    most = math.gcd(*file.size, 8)  # A factor that leaves a remainder would pad the image and shift it.
    file.draft(None, (max(least_side, file.width // most), max(least_side, file.height // most)))


def _is_grey(image: Image.Image) -> bool:
    if image.mode not in ("P", "PA"):
        return Image.getmodebase(image.mode) == "L"
    palette = image.getpalette() or []
    return palette[0::3] == palette[1::3] == palette[2::3]


def _in_8_bits(image: Image.Image, levels: Levels) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, (black, white) = np.asarray(image), levels or (0, 1 if image.mode == "F" else 65535)
    if not black <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min()} to {values.max()}, not within {black:g} to {white:g}; "
            "see --pixel-range"
        )
    pixels = np.rint((values.astype(np.float64) - black) * (255 / (white - black))).astype(np.uint8)
    if "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    return Image.fromarray(pixels)


def _over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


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
