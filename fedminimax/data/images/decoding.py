"""One image file, as a viewer shows it: upright, over white, in 8 bits."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedminimax.data.images.cache import Pixels
from fedminimax.data.images.dicom import Levels, dicom_header, dicom_image, is_dicom
from fedminimax.data.images.resizing import covering

Shape = tuple[int, int, int]

LARGEST_KEPT_SIDE = 256
# JPEG can shrink while it decodes, far faster. Stopping at this multiple of the target leaves the result as sharp.
DRAFT_MARGIN = 4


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
    """`levels` are the values of black and white, in images of more than 8 bits and in DICOM."""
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
        return True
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
