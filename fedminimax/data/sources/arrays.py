"""A dataset from arrays: `x` and `y`, and optionally `client`, `x_test` and `y_test`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_memory

Array = NDArray[Any]

KEYS = ("x", "y", "client", "x_test", "y_test")
SPELLINGS = {"x_train": "x", "y_train": "y", "clients": "client"}
LARGE_INPUT = 100
DARKEST_IMAGE = 16
# What missing values turn into under .astype(str).
MISSING = ("", "nan", "None", "<NA>", "NaT")


def from_arrays(source: str, keys: Iterable[str], fetch: Callable[[str], Array], spec: DataSpec) -> Dataset:
    """`source` names the arrays' origin in warnings."""
    arrays, ignored = named_arrays(list(keys), fetch, {"x"} if spec.columns.task == "gan" else {"x", "y"})
    dataset = _dataset(arrays, spec.split.stratified)
    warnings = [f"ignored {', '.join(ignored)}. The arrays read are {', '.join(KEYS)}."] if ignored else []
    values = dataset.train.values
    if values.is_floating_point() and (largest := max(-values.min().item(), values.max().item())) > LARGE_INPUT:
        warnings.append(f"x reaches {largest:.3g} and is used as given. Standardise it if training fails.")
    if values.dtype == torch.uint8 and values.max() <= DARKEST_IMAGE:
        warnings.append("x is uint8, so 0 to 255 is scaled to [−1, 1]. If it is no image, save floats.")
    if unseen := _only_in(dataset.test, dataset.train, dataset.classes):
        warnings.append(f"no training row has the test label {unseen}.")
    return replace(dataset, warnings=tuple(f"{source}: {warning}" for warning in warnings))


def named_arrays(
    keys: list[str], fetch: Callable[[str], Array], required: set[str]
) -> tuple[dict[str, Array], list[str]]:
    arrays: dict[str, Array] = {}
    ignored = []
    for key in keys:
        name = SPELLINGS.get(key.lower(), key.lower())
        if name in arrays:
            raise InputError(f"{key} and another array both stand for {name}. Keep one of them.")
        if name in KEYS:
            arrays[name] = np.atleast_1d(fetch(key))
        else:
            ignored.append(key)
    if missing := required - set(arrays):
        raise InputError(
            f"there is no array named {' or '.join(sorted(missing))}, only: {', '.join(keys)}. "
            "Name the inputs x and the labels y, as in numpy.savez(path, x=inputs, y=labels)."
        )
    if "y" not in arrays:
        arrays |= {key.replace("x", "y"): np.zeros(len(arrays[key])) for key in ("x", "x_test") if key in arrays}
    return arrays, ignored


def _dataset(arrays: dict[str, Array], stratified: bool) -> Dataset:
    if ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError("x_test and y_test go together. Add the missing one, or remove both.")
    for first, second in (("x", "y"), ("x", "client"), ("x_test", "y_test")):
        if second in arrays and len(arrays[first]) != len(arrays[second]):
            counts = f"{first} has {len(arrays[first])} rows and {second} has {len(arrays[second])}"
            raise InputError(f"{counts}. They need one row per sample each.")
    owners = _column("client", arrays["client"]) if "client" in arrays else None
    inputs = as_inputs("x", arrays["x"])
    labels = [_labels(key, arrays[key]) for key in ("y", "y_test") if key in arrays]
    if len({column.dtype.kind for column in labels}) > 1:
        raise InputError("one of y and y_test holds text and the other numbers. Write the labels the same way in both.")
    names, indices = np.unique(np.concatenate(labels), return_inverse=True)
    classes, codes = tuple(map(str, names)), torch.from_numpy(indices).long()
    train = Samples(inputs, codes[: len(inputs)], owners)
    if "x_test" not in arrays:
        dataset = Dataset.split(train, classes, stratified)
        if not len(dataset.test):
            raise InputError("there are too few rows to hold a test set out. Add rows, or x_test and y_test.")
        return dataset
    test = Samples(as_inputs("x_test", arrays["x_test"]), codes[len(inputs) :])
    if (test.shape, test.values.dtype) != (train.shape, train.values.dtype):
        x, x_test = (f"{arrays[key].dtype} of shape {arrays[key].shape}" for key in ("x", "x_test"))
        raise InputError(f"x is {x} but x_test is {x_test}. Prepare both in the same way.")
    if (unseen := _only_in(test, train, classes)) and (untested := _only_in(train, test, classes)):
        raise InputError(f"only y has {untested}, and only y_test has {unseen}. Write the labels the same way in both.")
    return Dataset(train, test, classes)


def _only_in(first: Samples, second: Samples, classes: tuple[str, ...]) -> str:
    return ", ".join(classes[label] for label in np.setdiff1d(first.labels, second.labels)[:5])


def as_inputs(key: str, array: Array) -> Tensor:
    if array.dtype.kind not in "fiub" or not array.size:
        raise InputError(f"{key} must hold numbers, and holds {array.size} values of type {array.dtype}.")
    if array.dtype == np.uint8 and array.ndim in (3, 4):
        return torch.from_numpy(np.ascontiguousarray(_channels_first(array)))
    if array.dtype != np.float32:
        check_memory(f"turning {key} into floats", 4 * array.size, "Keep fewer rows, or get more memory.")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(array[:, None] if array.ndim == 1 else array, dtype=np.float32)
    finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
    if not finite.all():
        raise InputError(f"{key}[{finite.argmin()}] holds NaN or an infinite value. Fill or drop such rows.")
    return torch.from_numpy(values)


def _channels_first(images: Array) -> Array:
    if images.ndim == 3:
        return images[:, None]
    return images.transpose(0, 3, 1, 2) if images.shape[3] <= 4 < images.shape[1] else images


def _labels(key: str, array: Array) -> Array:
    is_table = array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "fiub"
    if is_table and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all():
        return array.argmax(axis=1)
    column = _column(key, array)
    if column.dtype.kind == "U":
        return column
    if (fractional := column != column.astype(np.int64)).any():
        row = fractional.argmax()
        raise InputError(f"{key}[{row}] is {column[row]}, and labels are classes. Use whole numbers or text.")
    return column.astype(np.int64)


def _column(key: str, array: Array) -> Array:
    if array.size != len(array) or array.dtype.kind not in "fiubUS":
        raise InputError(f"{key} must hold one number or name per row, and is {array.dtype} of shape {array.shape}.")
    column = array.reshape(-1)
    if column.dtype.kind == "S":
        column = np.char.decode(column, "utf-8", "backslashreplace")
    if column.dtype.kind == "U":
        column = np.char.strip(column)
    missing = np.isin(column, MISSING) if column.dtype.kind == "U" else ~np.isfinite(column)
    if missing.any():
        row = missing.argmax()
        raise InputError(f"{key}[{row}] is missing ({str(column[row])!r}). Fill, rename or drop such rows.")
    if column.dtype.kind == "U":
        _check_spelling(key, np.unique(column).tolist())
    return column


def _check_spelling(key: str, names: list[str]) -> None:
    first_spellings: dict[str, str] = {}
    for name in names:
        # Single letters may well be different classes.
        if len(name) > 1 and (first := first_spellings.setdefault(name.lower(), name)) != name:
            raise InputError(f"{key} has both {first!r} and {name!r}. Spell them alike, with numpy.char.lower.")
