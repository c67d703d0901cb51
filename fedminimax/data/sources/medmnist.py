"""MedMNIST's archives (Yang et al., 2023): `train_images` and `train_labels`, and the same for val and test."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.labels import UNKNOWN, combined
from fedminimax.data.sources.arrays import Array, from_arrays
from fedminimax.errors import InputError

PARTS = ("train", "val", "test")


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
