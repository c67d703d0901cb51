"""Generated images as a picture."""

import io

import numpy as np
from PIL import Image
from torch import Tensor

from fedminimax.runs.storage.contents import BESIDE, NEAREST
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.runs.storage.private_part import keep_apart
from fedminimax.utils.outputs import signed_png

PAIR_COLUMNS = 8


def keep_private_images(folder: RunFolder, images: Tensor | None, arrays: tuple[Tensor, Tensor] | None) -> None:
    if images is not None:
        keep_apart(folder, NEAREST, signed_png(grid_picture(images, PAIR_COLUMNS), "train"))
    if arrays is not None:
        from fedminimax.runs.logging.likeness import arrays_picture  # It imports matplotlib.

        keep_apart(folder, BESIDE, arrays_picture(dict(zip(("real", "generated"), arrays, strict=True))))


def grid_picture(images: Tensor, columns: int) -> bytes:
    """Images of bytes, [count, channels, height, width], in rows with white lines between them."""
    columns = min(columns, len(images))
    framed = np.pad(images.cpu().numpy(), [(0, -len(images) % columns), (0, 0), (0, 1), (0, 1)], constant_values=255)
    _, channels, height, width = framed.shape
    rows = framed.reshape(-1, columns, channels, height, width).transpose(0, 3, 1, 4, 2)
    pixels = rows.reshape(-1, columns * width, channels)[:-1, :-1]
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(content, format="png")
    return content.getvalue()
