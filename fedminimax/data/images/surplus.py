"""What an image file holds beyond one picture in grey or colour."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from fedminimax.data.images.dicom import is_dicom

# TIFF's tags.
SUBFILE_TYPE, SAMPLES_PER_PIXEL = 254, 277
IS_THUMBNAIL = 1
FIX = "Save all as the channels of an .npz, or give --whole-files false to read {}"


def check_nothing_is_lost(path: Path) -> None:
    """DICOM's frames are counted as it is read."""
    if is_dicom(path):
        return
    with Image.open(path) as image:
        bands = getattr(image, "tag_v2", {}).get(SAMPLES_PER_PIXEL, 0)
        if bands > (read := len(set(image.getbands()) - {"X"})):
            raise ValueError(f"it has {bands} bands, and a picture has {read}. {FIX.format('only those')}")
        if _alpha_is_a_measurement(image):
            raise ValueError(
                f"its last band is marked as transparency, but varies like a picture. {FIX.format('it so')}"
            )
        if (pages := _pages(image)) > 1:
            raise ValueError(f"it has {pages} pages or frames, and a sample is one. {FIX.format('only the first')}")


def _pages(image: Image.Image) -> int:
    if image.format == "MPO":  # A camera's JPEG, followed by its previews.
        return 1
    if image.format == "TIFF":
        kinds = [page.getexif().get(SUBFILE_TYPE, 0) for page in ImageSequence.Iterator(image)]
        return 1 + sum(not kind & IS_THUMBNAIL for kind in kinds[1:])
    return getattr(image, "n_frames", 1)


def _alpha_is_a_measurement(image: Image.Image) -> bool:
    """A cut-out is opaque but for its edge, and a drawing has one ink. Laid over white, both keep what they show."""
    if image.mode not in ("RGBA", "LA"):
        return False
    pixels = np.asarray(image)
    colours, alpha = pixels[..., :-1], pixels[..., -1]
    veiled = (alpha > 0) & (alpha < 255)
    varies = veiled.any() and np.ptp(alpha) > 0 and np.ptp(colours[veiled], axis=0).any()
    return bool(varies and veiled.sum() > (alpha == 255).sum())
