"""NumPy archives, with arrays named `x` and `y` or as in MedMNIST (Yang et al., 2023)."""

import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.labels import UNKNOWN, combined
from fedminimax.data.sources.arrays import SPELLINGS, Array, from_arrays, inputs_from_arrays
from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_memory
from fedminimax.utils.outputs import head

PARTS = ("train", "val", "test")


def read_npz(path: Path, needs_labels: bool = True, stratified: bool = True) -> Dataset:
    with _opened(path) as archive:
        if is_medmnist(archive.files):
            return read_medmnist(path.name, archive.files, partial(_member, archive))
        return from_arrays(path.name, archive.files, partial(_member, archive), needs_labels, stratified)


def read_inputs(path: Path) -> Tensor:
    """All of `x`, in its order; of MedMNIST's, the test images."""
    with _opened(path) as archive:
        if is_medmnist(archive.files):
            return inputs_from_arrays(["x"], lambda _: _member(archive, "test_images"))
        return inputs_from_arrays(archive.files, partial(_member, archive))


def read_labelled(path: Path) -> tuple[Tensor, Array, dict[str, Array], bool]:
    """Inputs, labels, other arrays with a value for each, and whether they are test rows: all rows, if it has none."""
    with _opened(path) as archive:
        keys = {SPELLINGS.get(key.lower(), key.lower()): key for key in archive.files}
        pairs = (("test_images", "test_labels"), ("x_test", "y_test"), ("x", "y"))
        if not (pair := next((pair for pair in pairs if set(pair) <= set(keys)), None)):
            raise InputError(f"there are no arrays x and y, only: {', '.join(archive.files)}. Add the labels as y.")
        x, y = inputs_from_arrays(["x"], lambda _: _member(archive, keys[pair[0]])), _member(archive, keys[pair[1]])
        if y.shape[:1] != x.shape[:1]:
            raise InputError(f"{pair[0]} has {len(x)} rows, and {pair[1]} has shape {y.shape}. Give a label for each.")
        # Beside a test set, `client` and the like belong to the training rows.
        own = [name for name in keys if not name.startswith(("x", "y")) and (pair[0] == "x" or "test" in name)]
        others = {keys[name]: _member(archive, keys[name]) for name in own if name not in pair}
        return x, y, {key: array for key, array in others.items() if array.shape == (len(x),)}, pair[0] != "x"


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        if not (zipfile.is_zipfile(path) and head(path, 2) == b"PK"):
            raise InputError(
                "this is not a whole .npz archive. Save it again with numpy.savez(path, x=inputs, y=labels)."
            )
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _member(archive: Any, key: str) -> Array:
    size = sum(member.file_size for member in archive.zip.infolist() if member.filename.removesuffix(".npy") == key)
    check_memory(f"unpacking {key}", size, "Keep fewer rows, or get more memory. Image files need not fit in it.")
    try:
        return archive[key]
    except (KeyError, ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{key} holds Python objects, which are never unpickled. Save it with .astype(float) or .astype(str)."
            ) from None
        raise InputError(f"{key} is damaged ({error}). Save the file again.") from None


def is_medmnist(keys: Collection[str]) -> bool:
    return "train_images" in keys


def read_medmnist(source: str, keys: Collection[str], fetch: Callable[[str], Array]) -> Dataset:
    if absent := [key for part in PARTS for key in (f"{part}_images", f"{part}_labels") if key not in keys]:
        raise InputError(f"it has MedMNIST's train_images, but no {', '.join(absent)}. Download it again.")
    images, labels = ([fetch(f"{part}_{kind}") for part in PARTS] for kind in ("images", "labels"))
    for part, x, y in zip(PARTS, images, labels, strict=True):
        if (len(x), x.shape[1:], x.dtype, y.shape[1:]) != (
            len(y),
            images[0].shape[1:],
            images[0].dtype,
            labels[0].shape[1:],
        ):
            raise InputError(
                f"{part}_images {x.shape} and {part}_labels {y.shape} do not fit the rest. Download it again."
            )
    y, several = np.concatenate(labels), None
    if y.ndim == 2 and y.shape[1] > 1:
        if not np.isin(y, (UNKNOWN, 0, 1)).all():
            raise InputError("its labels have several columns, so each value must be 1, 0, or −1 for unknown.")
        several = combined([str(column) for column in range(y.shape[1])], y.astype(np.int64))
        y = several.labels
    count = len(images[0])
    arrays = {"x": images[0], "y": y[:count], "x_test": np.concatenate(images[1:]), "y_test": y[count:]}
    if several:
        # Rare combinations are in one part only, which is no fault of spelling.
        arrays |= {"y": np.zeros(count), "y_test": np.zeros(len(y) - count)}
    dataset = from_arrays(source, arrays, arrays.__getitem__, needs_labels=True)
    train, rest = dataset.train, dataset.test
    if several:
        codes = train.labels.new_tensor(y)
        train, rest = replace(train, labels=codes[:count]), replace(rest, labels=codes[count:])
        dataset = replace(dataset, classes=several.classes, multilabel=several.multilabel)
    cuts = (slice(len(images[1])), slice(len(images[1]), None))
    validation, test = (Samples(rest.values[cut], rest.labels[cut]) for cut in cuts)
    return replace(dataset, train=train, validation=validation or None, test=test)
