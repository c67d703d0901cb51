"""Folders of images: `CLASS/*`, `train|test/CLASS/*`, or flat."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedminimax.config.catalog import DATASETS
from fedminimax.config.data_kinds import IMAGE_SUFFIXES
from fedminimax.data.dataset import Dataset, Samples, held_out_rows
from fedminimax.data.images.decoding import Shape
from fedminimax.data.images.files import (
    entries,
    files_below,
    is_image,
    read_images,
)
from fedminimax.data.source import LABEL, ArraySource, Inputs, NewRows
from fedminimax.data.specs import DataSpec, ImageSpec
from fedminimax.errors import InputError, suggestion
from fedminimax.utils.text import some

# The images of each class, by its name.
Classes = dict[str, list[Path]]

FLOATS = "the model trained on floats, and pixels reach it in [−1, 1]. For another scale, give an .npz."
ONLY_CLASS = "image"
TRAIN = ("train", "training")
TEST = ("test", "testing", "val", "valid", "validation")  # In order of preference.
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(TRAIN + TEST)})(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class FolderLayout:
    train: Classes
    # Empty if the folder brings no test set.
    test: Classes
    warnings: list[str]


def layout_of(folder: Path, images: list[Path]) -> FolderLayout:
    subfolders = _by_subfolder(folder, images)
    train_names, test_names = _named(TRAIN, subfolders), _named(TEST, subfolders)
    if test_names and len(test_names) == len(subfolders):
        raise InputError(
            f"{folder} has {', '.join(test_names)} but no train folder with images. "
            "Add one, or point --dataset at the folder that holds the classes."
        )
    if not train_names or (not test_names and _is_one_of_the_classes(folder / train_names[0], subfolders)):
        classes, warnings = _classes(folder, images)
        return FolderLayout(classes, {}, warnings + _doubts(folder, subfolders))

    train_name = train_names[0]
    train, warnings = _classes(folder / train_name, subfolders[train_name])
    test: Classes = {}
    # Competitions ship a test folder without labels, which cannot serve a training set that has them.
    flat = list(train) == [ONLY_CLASS]
    test_name = next((name for name in test_names if flat or _by_subfolder(folder / name, subfolders[name])), None)
    if test_name:
        test, test_warnings = _classes(folder / test_name, subfolders[test_name])
        warnings += test_warnings
    if unknown := [name for name in test if name not in train]:
        raise InputError(
            f"{folder / str(test_name)} has classes that {train_name} lacks: {some(unknown, 3)}."
            f"{suggestion(unknown[0], train)} Name the class folders alike in both."
        )
    if unused := [path.name for path in entries(folder) if path.is_dir() and path.name not in (train_name, test_name)]:
        tested_on = test_name or "a fifth of it"
        warnings.append(f"{folder}: ignored {', '.join(unused)}. Training on {train_name}, testing on {tested_on}.")
    return FolderLayout(train, test, warnings + _loose(folder, images))


def _by_subfolder(folder: Path, images: list[Path]) -> Classes:
    groups: Classes = {}
    depth = len(folder.parts)
    for image in images:
        if len(image.parts) > depth + 1:
            groups.setdefault(image.parts[depth], []).append(image)
    return groups


def _named(spellings: tuple[str, ...], subfolders: Classes) -> list[str]:
    return [name for spelling in spellings for name in subfolders if name.lower() == spelling]


def _is_one_of_the_classes(train: Path, subfolders: Classes) -> bool:
    """As in bus/, car/, train/: it has neighbours, and it holds images rather than folders of them."""
    images = subfolders[train.name]
    return len(subfolders) > 1 and 2 * sum(image.parent == train for image in images) > len(images)


def _classes(folder: Path, images: list[Path]) -> tuple[Classes, list[str]]:
    if not (classes := _by_subfolder(folder, images)):
        return {ONLY_CLASS: images}, []
    empty = [path.name for path in entries(folder) if path.is_dir() and path.name not in classes]
    warnings = [f"{folder}: ignored folders without images: {some(empty, 3)}."] if empty else []
    return classes, warnings + _loose(folder, images)


def _loose(folder: Path, images: list[Path]) -> list[str]:
    names = [image.name for image in images if image.parent == folder]
    return [f"{folder}: ignored images that are in no class's folder: {some(names, 3)}."] if names else []


def _doubts(folder: Path, classes: Classes) -> list[str]:
    """Signs that the subfolders were not meant as classes."""
    inner = sorted({image.parent for images in classes.values() for image in images})
    if len(classes) == 1 and len(inner) > 1:
        return [f"{folder / next(iter(classes))} is read as one class. If it holds the classes, point --dataset at it."]
    if suspect := next((path for path in inner if SPLIT_WORD.search(str(path.relative_to(folder)))), None):
        return [f"{suspect} is read as images of a class. If it is a split, arrange the folder as train|test/CLASS/*."]
    return []


class ImageFolderSource(ArraySource):
    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        images, strays = _images_and_strays(folder := Path(spec.dataset))
        layout = layout_of(folder, images)
        codes = {name: code for code, name in enumerate(layout.train)}
        rows = [(path, codes[name]) for part in (layout.train, layout.test) for name in part for path in part[name]]
        labels = np.array([code for _, code in rows])
        if layout.test:
            in_test = np.arange(len(rows)) >= sum(map(len, layout.train.values()))
        else:
            in_test = held_out_rows(labels * spec.split.stratified)
        if not in_test.any():
            raise InputError(f"{folder} has too few images to hold a test set out. Add images, or a test folder.")

        # Training rows come first in the cache, so that each part is a slice of it and not a copy.
        order, count = np.argsort(in_test, kind="stable"), int((~in_test).sum())
        values, size_warnings = read_images([rows[row][0] for row in order], spec.images, spec.images.image_size)
        ordered_labels = torch.from_numpy(labels[order])
        train, test = (Samples(values[part], ordered_labels[part]) for part in (slice(count), slice(count, None)))
        warnings = (*layout.warnings, *size_warnings, *_strays(folder, strays))
        return Dataset(train, test, tuple(codes), own_test=bool(layout.test), warnings=warnings)

    @classmethod
    def new_rows(cls, new: NewRows) -> Inputs:
        """Where labels are needed, a subfolder names the class, and a test folder's images are the only ones."""
        path, shape, part = new.path, new.image_shape, ""
        folder, (images, strays) = (path, _images_and_strays(path)) if path.is_dir() else (path.parent, ([path], []))
        names = [image.relative_to(folder).as_posix().encode(errors="backslashreplace").decode() for image in images]
        columns: dict[str, Sequence[str | None]] = {"file": names}
        if new.labelled and path.is_dir():
            layout = layout_of(path, images)
            classes, part = (layout.test, "those of its test folder") if layout.test else (layout.train, "")
            if [name.lower() for name in classes] == [ONLY_CLASS]:
                raise InputError(
                    f"{path} has no subfolder for each class. Arrange it so, or give a table that lists the images."
                )
            class_of = {image: name for name, own in classes.items() for image in own}
            columns[LABEL] = [class_of.get(image) for image in images]
        cells, chosen = new.select(columns)
        if LABEL in columns:
            chosen = chosen & cells[LABEL].is_not_null().to_numpy()
        values, notes = read_images(list(compress(images, chosen)), new.images, shape)
        warnings = _strays(folder, strays)
        if new.dtype == "float32" and new.run_dataset not in DATASETS:
            warnings.append(FLOATS)
        return Inputs(cells.filter(chosen), values, [*warnings, *notes], ("pixel_range", "whole_files"), part=part)


def read_all_images(
    folder: Path, spec: ImageSpec, shape: Shape | int = 0, fallback: int = 0
) -> tuple[Tensor, tuple[str, ...]]:
    """Every image below `folder` in the order of their paths, and any warnings. See `read_images`."""
    if isinstance(shape, tuple) and shape[0] not in (1, 3):
        raise InputError(f"the images in {folder} cannot be given {shape[0]} channels. Use data that has 1 or 3.")
    return read_images(_images_and_strays(folder)[0], spec, shape, fallback)


def _images_and_strays(folder: Path) -> tuple[list[Path], list[Path]]:
    files = list(files_below(folder))
    if not (images := [path for path in files if is_image(path)]):
        found = f", only {some([path.name for path in files], 3)}" if files else ""
        raise InputError(
            f"{folder} holds no images{found}. Name a folder with files ending in {', '.join(IMAGE_SUFFIXES)}."
        )
    return images, [path for path in files if not is_image(path)]


def _strays(folder: Path, strays: list[Path]) -> list[str]:
    names = some([str(path.relative_to(folder)) for path in strays], 3)
    return [f"{folder}: ignored files that are not images, {len(strays):,} in all: {names}."] if strays else []
