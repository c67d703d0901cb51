"""Finding image files, and reading many of them into one tensor through the cache."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar
from warnings import catch_warnings

import numpy as np
from PIL import Image, ImageSequence, UnidentifiedImageError
from torch import Tensor

from fedminimax.config.data_kinds import IMAGE_SUFFIXES
from fedminimax.data.images.cache import Notes, Pixels, cached, check_room, stamps
from fedminimax.data.images.decoding import LARGEST_KEPT_SIDE, Header, Shape, decode, has_levels, read_header
from fedminimax.data.images.dicom import Levels, is_dicom
from fedminimax.data.specs import ImageSpec
from fedminimax.errors import InputError, describe
from fedminimax.utils.meter import Meter
from fedminimax.utils.text import some

Result = TypeVar("Result")

LITTER = ("__macosx", "thumbs.db", "desktop.ini", "dicomdir")
# Twelve bits in a 16-bit file span this many grey levels.
FAINT = 16
# Black and white in the files on which --pixel-range has no effect.
LEVELS_OF_BYTES = (0, 255)
# Every thread holds a whole photograph, and no more than a block of results waits to be written.
MOST_THREADS = 8
FILES_PER_BLOCK = 64
# TIFF's tags.
SUBFILE_TYPE, SAMPLES_PER_PIXEL = 254, 277
IS_THUMBNAIL = 1
FIX = "Save all as the channels of an .npz, or give --whole-files false to read {}"


class Fault(NamedTuple):
    path: Path
    reason: str


class UnreadableImagesError(InputError):
    faults: dict[Path, str]


def entries(folder: Path) -> list[Path]:
    """What `folder` holds, in order, without hidden files and what file managers leave behind."""
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot list {folder} ({error.strerror}). Check the path and its permissions.") from None
    return [folder / name for name in names if not name.startswith(".") and name.lower() not in LITTER]


def files_below(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (target := folder.resolve()) in ancestors:  # A link that leads back up.
        return
    for path in entries(folder):
        yield from files_below(path, (*ancestors, target)) if path.is_dir() else [path]


def is_image(path: Path) -> bool:
    # A scanner names its files IM0001, or by a number with dots in it.
    may_be_dicom = not path.suffix.strip(".0123456789") and path.is_file() and os.access(path, os.R_OK)
    return path.suffix.lower() in IMAGE_SUFFIXES or (may_be_dicom and is_dicom(path))


def read_images(
    paths: Sequence[Path], spec: ImageSpec, shape: Shape | int = 0, fallback: int = 0
) -> tuple[Tensor, tuple[str, ...]]:
    """The images and any warnings. A number for `shape` is the side, and 0 leaves that to the images too.

    Images that are large or differ in size then get the side `fallback`, or else the spec's.
    """
    cache_dir, levels, fallback = Path(spec.cache_dir), tuple(spec.pixel_range), fallback or spec.fallback_side
    if spec.insists_on_range:
        _check_levels(paths, levels)

    def decode_all() -> tuple[Iterator[Pixels], Notes]:
        chosen, warnings = _choose_shape(paths, shape, fallback) if isinstance(shape, int) else (shape, [])
        check_room(cache_dir, len(paths) * math.prod(chosen))
        return _decoded(paths, chosen, levels, spec.whole_files), {"warnings": warnings}

    images, notes = cached(cache_dir, ["files", shape, fallback, stamps(paths), *levels, spec.whole_files], decode_all)
    return images, (*notes["warnings"], *_faintness(paths, images))


def _check_levels(paths: Sequence[Path], levels: Levels) -> None:
    """One file that honours them is enough, since a folder may mix kinds. An unreadable one is named later."""
    if levels in ((), LEVELS_OF_BYTES) or any(any(block) for block in _in_blocks(has_levels, paths)):
        return
    raise InputError(
        "--pixel-range needs grey DICOM files or grey images of more than 8 bits, and none of these images is one. "
        "Leave it out, or give --pixel-range 0,255 to read them as they are. A site may give that to join."
    )


def _faintness(paths: Sequence[Path], images: Tensor) -> list[str]:
    some = images[:: max(1, len(images) // FILES_PER_BLOCK)]
    span = int(some.max() - some.min())
    if span > FAINT or not has_levels(paths[0]):
        return []
    return [f"the images span {span + 1} of 256 grey levels. If their files use few of their bits, give --pixel-range."]


def _choose_shape(paths: Sequence[Path], side: int, fallback: int) -> tuple[Shape, list[str]]:
    # A file that fails here fails again in decoding, where all such files are named together.
    headers = {header for block in _in_blocks(read_header, paths) for header in block if isinstance(header, Header)}
    channels = 1 if all(header.grey for header in headers) else 3
    if side:
        return (channels, side, side), []
    sizes = {header.size for header in headers}
    if len(sizes) == 1 and (size := next(iter(sizes))):
        return (channels, *size), []
    cause = "differ in size" if len(sizes) > 1 else f"have a side above {LARGEST_KEPT_SIDE}"
    warning = f"the images {cause}, and are scaled and cropped to {fallback}×{fallback}."
    return (channels, fallback, fallback), [f"{warning} Choose the side with --image-size."]


def _decoded(paths: Sequence[Path], shape: Shape, levels: Levels, whole: bool) -> Iterator[Pixels]:
    def read(path: Path) -> Pixels:
        if whole:
            check_nothing_is_lost(path)
        return decode(path, shape, levels)

    faults: list[Fault] = []
    for block in _in_blocks(read, paths):
        faults += [result for result in block if isinstance(result, Fault)]
        if not faults:
            yield np.stack([result for result in block if not isinstance(result, Fault)])
    if faults:
        named = some((f"{path} ({reason})" for path, reason in faults), 3)
        error = UnreadableImagesError(
            f"cannot read {len(faults):,} of the {len(paths):,} images: {named}. Replace or remove them."
        )
        error.faults = dict(faults)
        raise error


def _in_blocks(read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[list[Result | Fault]]:
    """What `read` gives for each file, or else its fault."""

    def attempt(path: Path) -> Result | Fault:
        try:
            return read(path)
        except (InputError, MemoryError):
            raise
        except UnidentifiedImageError:
            return Fault(path, "not an image")
        except Exception as error:  # Each format fails in its own way.
            return Fault(path, str(error) if type(error) is ValueError else describe(error))

    Image.init()  # Left to the threads, one could find the list of formats half filled.
    with (
        ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool,
        Meter("Reading images", len(paths), " images") as bar,
    ):
        for start in range(0, len(paths), FILES_PER_BLOCK):
            block = paths[start : start + FILES_PER_BLOCK]
            with catch_warnings(action="ignore", category=UserWarning):  # pydicom remarks on every odd tag.
                results = list(pool.map(attempt, block))
            yield results
            bar.update(len(block))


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
