"""NumPy archives, with arrays named `x` and `y` or as in MedMNIST (Yang et al., 2023)."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedminimax.data.dataset import Dataset
from fedminimax.data.labels import UNKNOWN, combined
from fedminimax.data.source import LABEL, ArraySource, Inputs, NewRows
from fedminimax.data.sources.arrays import SPELLINGS, Array, as_in_training, as_inputs, from_arrays, named_arrays
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_memory
from fedminimax.utils.outputs import head

Fetch = Callable[[str], Array]

PARTS = ("train", "val", "test")


class NpzSource(ArraySource):
    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        with _opened(path := Path(spec.dataset)) as (keys, fetch):
            return (_read_medmnist if "train_images" in keys else from_arrays)(path.name, keys, fetch, spec)

    @classmethod
    def new_rows(cls, new: NewRows) -> Inputs:
        """All of `x`, in its order. Of MedMNIST's, or where labels are needed, the test rows if there are any."""
        with _opened(new.path) as (keys, fetch):
            if new.labelled:
                x, columns, part = _labelled(keys, fetch, new.multilabel)
            else:
                array = fetch("test_images") if "train_images" in keys else named_arrays(keys, fetch, {"x"})[0]["x"]
                x, columns, part = as_inputs("x", array, new.dtype == "int64"), {"row": np.arange(len(array))}, ""
            return Inputs(*new.among(columns, as_in_training(x, new)), [], part=part)


def _labelled(keys: list[str], fetch: Fetch, multilabel: Sequence[str]) -> tuple[Tensor, dict[str, Array], str]:
    """The inputs, as text the labels and the other arrays with a value for each, and which rows they are."""
    named = {SPELLINGS.get(key.lower(), key.lower()): key for key in keys}
    pairs = (("test_images", "test_labels"), ("x_test", "y_test"), ("x", "y"))
    if not (pair := next((pair for pair in pairs if set(pair) <= set(named)), None)):
        raise InputError(f"there are no arrays x and y, only: {', '.join(keys)}. Add the labels as y.")
    x, y, is_test = as_inputs("x", np.atleast_1d(fetch(named[pair[0]]))), fetch(named[pair[1]]), pair[0] != "x"
    if y.shape[:1] != x.shape[:1]:
        raise InputError(f"{pair[0]} has {len(x)} rows, and {pair[1]} has shape {y.shape}. Give a label for each.")
    # Beside a test set, `client` and the like belong to the training rows.
    own = [name for name in named if not name.startswith(("x", "y")) and ("test" in name or not is_test)]
    others = {named[name]: fetch(named[name]) for name in own if name not in pair}
    columns, y = {key: array for key, array in others.items() if array.shape == (len(x),)}, y.reshape(len(y), -1)
    if y.shape[1] == len(multilabel):
        columns |= dict(zip(multilabel, y.T, strict=True))
    elif y.shape[1] == 1 or (y.sum(axis=1) == 1).all():
        columns[LABEL] = y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1)
    else:
        raise InputError(f"it has {y.shape[1]} labels a row, unlike the run. Give labels like its own.")
    text = {name: (cells.astype(int) if cells.dtype == bool else cells).astype(str) for name, cells in columns.items()}
    return x, text, "its test rows" if is_test else ""


@contextmanager
def _opened(path: Path) -> Iterator[tuple[list[str], Fetch]]:
    try:
        if not (zipfile.is_zipfile(path) and head(path, 2) == b"PK"):
            raise InputError(
                "this is not a whole .npz archive. Save it again with numpy.savez(path, x=inputs, y=labels)."
            )
        with np.load(path, allow_pickle=False) as archive:
            yield archive.files, partial(_member, archive)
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


def _read_medmnist(source: str, keys: list[str], fetch: Fetch, spec: DataSpec) -> Dataset:
    if absent := [key for part in PARTS for key in (f"{part}_images", f"{part}_labels") if key not in keys]:
        raise InputError(f"it has MedMNIST's train_images, but no {', '.join(absent)}. Download it again.")
    images, labels = ([fetch(f"{part}_{kind}") for part in PARTS] for kind in ("images", "labels"))
    for part, x, y in zip(PARTS, images, labels, strict=True):
        fits = (x.shape[1:], x.dtype, y.shape[1:]) == (images[0].shape[1:], images[0].dtype, labels[0].shape[1:])
        if len(x) != len(y) or not fits:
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
    dataset = from_arrays(source, arrays, arrays.__getitem__, spec)
    train, rest = dataset.train, dataset.test
    if several:
        codes = train.labels.new_tensor(y)
        train, rest = replace(train, labels=codes[:count]), replace(rest, labels=codes[count:])
        dataset = replace(dataset, classes=several.classes, multilabel=several.multilabel)
    validation, test = map(rest.select, np.split(np.arange(len(rest)), [len(images[1])]))
    return replace(dataset, train=train, validation=validation or None, test=test)
