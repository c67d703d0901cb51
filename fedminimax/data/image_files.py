"""Finding image files, and reading many of them into one tensor through the cache."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError
from torch import Tensor
from tqdm import tqdm

from fedminimax.config.data_kinds import IMAGE_SUFFIXES
from fedminimax.data.cache import Notes, Pixels, cached, stamps
from fedminimax.data.decoding import LARGEST_KEPT_SIDE, Header, Shape, decode, read_header
from fedminimax.errors import InputError, describe

Result = TypeVar("Result")

LITTER = ("__macosx", "thumbs.db", "desktop.ini")
DEFAULT_SIDE = 64
# Every thread holds a whole photograph, and no more than a block of results waits to be written.
MOST_THREADS = 8
FILES_PER_BLOCK = 64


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
    return path.suffix.lower() in IMAGE_SUFFIXES


def first_few(names: Sequence[object], most: int = 3) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def read_images(
    paths: Sequence[Path], cache_dir: Path, shape: Shape | int, fallback: int = DEFAULT_SIDE
) -> tuple[Tensor, tuple[str, ...]]:
    """The images and any warnings. A number for `shape` is the side, and 0 leaves that to the images too.

    Images that are large or differ in size then get the side `fallback`.
    """

    def decode_all() -> tuple[Iterator[Pixels], Notes]:
        chosen, warnings = _choose_shape(paths, shape, fallback) if isinstance(shape, int) else (shape, [])
        return _decoded(paths, chosen), {"warnings": warnings}

    images, notes = cached(cache_dir, ["files", shape, fallback, stamps(paths)], decode_all)
    return images, tuple(notes["warnings"])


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


def _decoded(paths: Sequence[Path], shape: Shape) -> Iterator[Pixels]:
    failures: list[str] = []
    for block in _in_blocks(partial(decode, shape=shape), paths):
        failures += [result for result in block if isinstance(result, str)]
        if not failures:
            yield np.stack(block)
    if failures:
        raise InputError(
            f"cannot read {len(failures):,} of the {len(paths):,} images: {first_few(failures)}. "
            "Replace or remove them."
        )


def _in_blocks(read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[list[Result | str]]:
    """What `read` gives for each file, or else the file's name and fault."""

    def attempt(path: Path) -> Result | str:
        try:
            return read(path)
        except UnidentifiedImageError:
            return f"{path} (not an image)"
        except Exception as error:  # Each of Pillow's formats fails in its own way.
            return f"{path} ({describe(error)})"

    Image.init()  # Left to the threads, one could find the list of formats half filled.
    with (
        ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool,
        tqdm(desc="Reading images", total=len(paths), delay=2, leave=False, disable=None) as bar,
    ):
        for start in range(0, len(paths), FILES_PER_BLOCK):
            block = paths[start : start + FILES_PER_BLOCK]
            yield list(pool.map(attempt, block))
            bar.update(len(block))
