"""Folders of images: `CLASS/*`, `train|test/CLASS/*`, or flat."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.data_kinds import IMAGE_SUFFIXES
from fedminimax.data.dataset import Dataset, Samples, held_out_rows
from fedminimax.data.decoding import Shape
from fedminimax.data.folder_layout import layout_of
from fedminimax.data.image_files import DEFAULT_SIDE, fallback_side, files_below, first_few, is_image, read_images
from fedminimax.data.splitting import is_stratified
from fedminimax.errors import InputError


def read_image_folder(folder: Path, config: Config) -> Dataset:
    images, strays = _images_and_strays(folder)
    layout = layout_of(folder, images)
    codes = {name: code for code, name in enumerate(layout.train)}
    rows = [(path, codes[name]) for part in (layout.train, layout.test) for name in part for path in part[name]]
    labels = np.array([code for _, code in rows])
    if layout.test:
        in_test = np.arange(len(rows)) >= sum(map(len, layout.train.values()))
    else:
        in_test = held_out_rows(labels * is_stratified(config))
    if not in_test.any():
        raise InputError(f"{folder} has too few images to hold a test set out. Add images, or a test folder.")

    # Training rows come first in the cache, so that each part is a slice of it and not a copy.
    order, count = np.argsort(in_test, kind="stable"), int((~in_test).sum())
    paths, levels = [rows[row][0] for row in order], tuple(config.pixel_range)
    values, size_warnings = read_images(
        paths, Path(config.cache_dir), config.image_size, fallback_side(config), levels, config.whole_files
    )
    ordered_labels = torch.from_numpy(labels[order])
    train, test = (Samples(values[part], ordered_labels[part]) for part in (slice(count), slice(count, None)))
    warnings = [*layout.warnings, *size_warnings]
    if strays:
        names = first_few([path.relative_to(folder) for path in strays])
        warnings.append(f"{folder}: ignored files that are not images, {len(strays):,} in all: {names}.")
    return Dataset(train, test, tuple(codes), own_test=bool(layout.test), warnings=tuple(warnings))


def read_all_images(
    folder: Path, cache_dir: Path, shape: Shape | int = 0, fallback: int = DEFAULT_SIDE, whole: bool = True
) -> tuple[Tensor, tuple[str, ...]]:
    """Every image below `folder` in the order of their paths, and any warnings. See `read_images`."""
    if isinstance(shape, tuple) and shape[0] not in (1, 3):
        raise InputError(f"the images in {folder} cannot be given {shape[0]} channels. Use data that has 1 or 3.")
    return read_images(_images_and_strays(folder)[0], cache_dir, shape, fallback, whole=whole)


def _images_and_strays(folder: Path) -> tuple[list[Path], list[Path]]:
    files = list(files_below(folder))
    if not (images := [path for path in files if is_image(path)]):
        found = f", only {first_few([path.name for path in files])}" if files else ""
        raise InputError(
            f"{folder} holds no images{found}. Name a folder with files ending in {', '.join(IMAGE_SUFFIXES)}."
        )
    return images, [path for path in files if not is_image(path)]
