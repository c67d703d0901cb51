"""CelebA (Liu, Luo, Wang, Tang), in torchvision's layout or Kaggle's."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch

from fedminimax.config.catalog import normalised
from fedminimax.data.dataset import Dataset, Indices, Samples, held_out_rows
from fedminimax.data.images.files import entries, is_image, read_images
from fedminimax.data.labels import Labelled, combined
from fedminimax.data.specs import (
    DEFAULT_SIDE,
    DataSpec,
)
from fedminimax.errors import InputError, describe, suggestion
from fedminimax.utils.text import some

IMAGES, ATTRIBUTES, SPLITS, IDENTITIES = (
    "img_align_celeba",
    "list_attr_celeba",
    "list_eval_partition",
    "identity_CelebA",
)
DEFAULT_LABEL = "Male"
TRAIN, VALIDATION, TEST = 0, 1, 2


def read_celeba(spec: DataSpec) -> Dataset:
    root, images, attribute_file, split_file = _find(Path(spec.data_dir))
    identity_file = _identity_file(root, spec)
    labels, classes, multilabel, _ = _labels(images, root, attribute_file, spec.columns.label or DEFAULT_LABEL)
    listed = _column(split_file, allowed=(TRAIN, VALIDATION, TEST))
    splits = _for_images(images, split_file, listed)
    owners = _for_images(images, identity_file, _column(identity_file)) if identity_file else None

    warnings = []
    if len(images) < len(listed):
        warnings.append(f"{root} holds {len(images):,} of the {len(listed):,} images that {split_file.name} lists.")
    train, test = np.flatnonzero(splits == TRAIN), np.flatnonzero(splits == TEST)
    if len(train) and not len(test):  # The test images are the last ones, so a subset often has none.
        held_out = held_out_rows(labels[train], None if owners is None else owners[train])
        train, test = train[~held_out], train[held_out]
        warnings.append(f"{root} holds none of the official test images, so training images are held out instead.")
    if not (len(train) and len(test)):
        raise InputError(f"{root} has too few images to train and test on. Add some marked 0 and 2 in {split_file}.")

    side = spec.images.image_size or DEFAULT_SIDE
    values, _ = read_images([images[row] for row in (*train, *test)], spec.images, (3, side, side))
    return Dataset(
        Samples(values[: len(train)], torch.from_numpy(labels[train]), None if owners is None else owners[train]),
        Samples(values[len(train) :], torch.from_numpy(labels[test])),
        classes=classes,
        warnings=tuple(warnings),
        data_dir=spec.data_dir,
        multilabel=multilabel,
    )


def _find(data_dir: Path) -> tuple[Path, list[Path], Path, Path]:
    """The dataset's folder, its images, and its lists of attributes and splits."""
    shortfalls = {}
    for root in (data_dir / "celeba", data_dir):
        images, attributes, splits = _images(root), _list_file(root, ATTRIBUTES), _list_file(root, SPLITS)
        if images and attributes and splits:
            return root, images, attributes, splits
        needed = {f"{IMAGES}/*.jpg": images, f"{ATTRIBUTES}.txt": attributes, f"{SPLITS}.txt": splits}
        shortfalls[root] = [name for name, found in needed.items() if not found]
    root = min(shortfalls, key=lambda root: len(shortfalls[root]))
    raise InputError(
        f"celeba is not in {data_dir}, and is never downloaded. Put {', '.join(shortfalls[root])} into {root}, with "
        f"{IDENTITIES}.txt for a client per identity, or point --data-dir at a folder that holds them. "
        "They are at https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html; Kaggle's copy, unzipped, works too."
    )


def _images(root: Path) -> list[Path]:
    for folder in (root / IMAGES / IMAGES, root / IMAGES):
        if folder.is_dir() and (images := [path for path in entries(folder) if is_image(path)]):
            return images
    return []


def _list_file(root: Path, stem: str) -> Path | None:
    return next((path for path in (root / f"{stem}.txt", root / f"{stem}.csv") if path.is_file()), None)


def _identity_file(root: Path, spec: DataSpec) -> Path | None:
    """The list of identities, if they are to be the clients."""
    if "partition" in spec.given and spec.deal.partition == "natural":
        return _required_identities(root, "--partition", "natural")
    return None if spec.given & {"clients", "partition", "label"} else _list_file(root, IDENTITIES)


def _required_identities(root: Path, flag: str, value: str) -> Path:
    if not (path := _list_file(root, IDENTITIES)):
        raise InputError(
            f"{flag} {value} needs {IDENTITIES}.txt, which Kaggle's copy lacks. "
            f"Put it into {root}, or choose another {flag}."
        )
    return path


def _labels(images: list[Path], root: Path, attribute_file: Path, label: str) -> Labelled:
    if normalised(label) != "identity":
        names = list(dict.fromkeys(name.strip() for name in label.split(",")))
        columns = [_for_images(images, attribute_file, _attribute(attribute_file, name)) for name in names]
        return combined(names, np.stack(columns, axis=1)) if len(names) > 1 else Labelled(columns[0], ("0", "1"))
    path = _required_identities(root, "--label", "identity")
    people, labels = np.unique(_for_images(images, path, _column(path)), return_inverse=True)
    return Labelled(labels, tuple(map(str, people)))


def _attribute(path: Path, label: str) -> dict[str, int]:
    # The original list opens with a count, and Kaggle's gives the column of file names a title.
    header = next((fields for _, fields in _lines(path) if len(fields) > 1), [])
    if not header or "." in header[0]:
        raise InputError(f"{path} has no line that names the attributes. Download it again.")
    names = header[1:] if header[0].lower() == "image_id" else header
    keys = [normalised(name) for name in names]
    if normalised(label) not in keys:
        raise InputError(
            f"--label {label} is not an attribute of celeba.{suggestion(label, names)} Choose from: {', '.join(names)}."
        )
    column = _column(path, keys.index(normalised(label)), len(names), allowed=(-1, 0, 1))
    return {name: int(value == 1) for name, value in column.items()}


def _column(path: Path, index: int = 0, width: int = 1, allowed: tuple[int, ...] = ()) -> dict[str, int]:
    """One of the `width` numbers after each file name, by the name without its extension."""
    column: dict[str, int] = {}
    for number, (name, *fields) in _lines(path):
        if "." not in name and not column:  # A header.
            continue
        stem, word = name.partition(".")[0], fields[index] if len(fields) == width else ""
        if stem in column or not word.removeprefix("-").isdecimal() or (allowed and int(word) not in allowed):
            raise InputError(f"line {number} of {path} is damaged or repeats an image. Download the file again.")
        column[stem] = int(word)
    return column


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if fields := re.findall(r'[^\s,;"]+', line):
                    yield number, fields
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} ({describe(error)}). Download it again.") from None


def _for_images(images: list[Path], path: Path, column: Mapping[str, int]) -> Indices:
    """Matched by name, since the images may be a subset and the lists in any order."""
    if missing := [image.name for image in images if image.stem not in column]:
        raise InputError(f"{path} has no line for {some(missing, 3)}. Download it again, or remove those images.")
    return np.array([column[image.stem] for image in images], dtype=np.int64)
