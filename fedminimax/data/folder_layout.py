"""What the subfolders of an image folder stand for: classes, or splits that hold classes."""

import re
from dataclasses import dataclass
from pathlib import Path

from fedminimax.data.image_files import entries, first_few
from fedminimax.errors import InputError, suggestion

# The images of each class, by its name.
Classes = dict[str, list[Path]]

ONLY_CLASS = "image"
TRAIN = ("train", "training")
TEST = ("test", "testing", "val", "valid", "validation")  # In order of preference.
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(TRAIN + TEST)})(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    train: Classes
    # Empty if the folder brings no test set.
    test: Classes
    warnings: list[str]


def layout_of(folder: Path, images: list[Path]) -> Layout:
    subfolders = _by_subfolder(folder, images)
    train_names, test_names = _named(TRAIN, subfolders), _named(TEST, subfolders)
    if test_names and len(test_names) == len(subfolders):
        raise InputError(
            f"{folder} has {', '.join(test_names)} but no train folder with images. "
            "Add one, or point --dataset at the folder that holds the classes."
        )
    if not train_names or (not test_names and _is_one_of_the_classes(folder / train_names[0], subfolders)):
        classes, warnings = _classes(folder, images)
        return Layout(classes, {}, warnings + _doubts(folder, subfolders))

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
            f"{folder / str(test_name)} has classes that {train_name} lacks: {first_few(unknown)}."
            f"{suggestion(unknown[0], train)} Name the class folders alike in both."
        )
    if unused := [path.name for path in entries(folder) if path.is_dir() and path.name not in (train_name, test_name)]:
        tested_on = test_name or "a fifth of it"
        warnings.append(f"{folder}: ignored {', '.join(unused)}. Training on {train_name}, testing on {tested_on}.")
    return Layout(train, test, warnings + _loose(folder, images))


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
    warnings = [f"{folder}: ignored folders without images: {first_few(empty)}."] if empty else []
    return classes, warnings + _loose(folder, images)


def _loose(folder: Path, images: list[Path]) -> list[str]:
    names = [image.name for image in images if image.parent == folder]
    return [f"{folder}: ignored images that are in no class's folder: {first_few(names)}."] if names else []


def _doubts(folder: Path, classes: Classes) -> list[str]:
    """Signs that the subfolders were not meant as classes."""
    inner = sorted({image.parent for images in classes.values() for image in images})
    if len(classes) == 1 and len(inner) > 1:
        return [f"{folder / next(iter(classes))} is read as one class. If it holds the classes, point --dataset at it."]
    if suspect := next((path for path in inner if SPLIT_WORD.search(str(path.relative_to(folder)))), None):
        return [f"{suspect} is read as images of a class. If it is a split, arrange the folder as train|test/CLASS/*."]
    return []
