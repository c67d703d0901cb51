"""A dataset from arrays of inputs and labels, and optionally of clients and further fields, for each split."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.config.starting import scaling_of
from fedminimax.data.dataset import TARGET, UNLABELLED, WEIGHT, Dataset, Samples
from fedminimax.data.images.decoding import resized
from fedminimax.data.labels import Labelled, as_numbers
from fedminimax.data.lazy import LazySamples, Loader
from fedminimax.data.source import NewRows
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_memory
from fedminimax.utils.inputs import Part, packed, parts_of

Array = NDArray[Any]

KEYS = ("x", "y", "client", "x_test", "y_test")
SUFFIXES = {"train": "", "validation": "_val", "test": "_test"}
SPELLINGS = {"x_train": "x", "y_train": "y", "clients": "client"}
LARGE_INPUT = 100
DARKEST_IMAGE = 16
# Rounding may be this share of an input's spread. A spread of this share of its level is a constant's own rounding.
MOST_ROUNDING, ROUNDING_OF_DOUBLES = 0.1, 1e-13
# An input has an offset if its spread is under this share of its level.
SPREAD_OF_AN_OFFSET = 0.1
ROWS_TO_CHECK = 500
# For a user's task, floats with more different values than this are no classes, though they are whole.
MOST_WHOLE_FLOATS = 1000
# What missing values turn into under .astype(str).
MISSING = ("", "nan", "None", "<NA>", "NaT")


class Lazy(NamedTuple):
    """Inputs that are loaded when they are needed."""

    size: int
    load: Callable[[int], Any]
    collate: Callable[[Sequence[Any]], tuple[Tensor, tuple[Part, ...]]]


class Arrays(NamedTuple):
    """One split, as the user holds it."""

    x: Array | Mapping[str, Array] | Lazy
    # Those of the rows that are `labelled`, which is None if all or none are.
    y: Array | None = None
    labelled: NDArray[np.bool_] | None = None
    client: Array | None = None
    fields: Mapping[str, Array] = {}

    @property
    def size(self) -> int:
        if isinstance(self.x, Lazy):
            return self.x.size
        return len(np.atleast_1d(next(iter(self.x.values()), ()) if isinstance(self.x, Mapping) else self.x))

    def check_lengths(self, suffix: str) -> None:
        columns = {"y": self.y if self.labelled is None else self.labelled, "client": self.client, **self.fields}
        for name, column in (columns | (dict(self.x) if isinstance(self.x, Mapping) else {})).items():
            if column is not None and len(np.atleast_1d(column)) != self.size:
                counts = f"x{suffix} has {self.size} rows and {name}{suffix} has {len(np.atleast_1d(column))}"
                raise InputError(f"{counts}. They need one row per sample each.")


def from_arrays(source: str, keys: Iterable[str], fetch: Callable[[str], Array], spec: DataSpec) -> Dataset:
    """`source` names the arrays' origin in warnings."""
    arrays, ignored = named_arrays(list(keys), fetch, {"x", "y"} if spec.columns.needs.requires_labels else {"x"})
    if ("x_test" in arrays) != ("y_test" in arrays) and "y" in arrays:
        raise InputError("x_test and y_test go together. Add the missing one, or remove both.")
    splits = {"train": Arrays(arrays["x"], arrays.get("y"), client=arrays.get("client"))}
    if "x_test" in arrays:
        splits["test"] = Arrays(arrays["x_test"], arrays.get("y_test"))
    return from_splits(source, splits, ignored, spec, keeps_integers=False)


def from_splits(
    source: str, splits: Mapping[str, Arrays], ignored: Sequence[str], spec: DataSpec, keeps_integers: bool
) -> Dataset:
    dataset = _dataset(splits, spec, keeps_integers)
    warnings = [f"ignored {', '.join(ignored)}. The arrays read are {', '.join(KEYS)}."] if ignored else []
    values = dataset.train.fingerprint()
    if dataset.train.is_lazy and not torch.equal(values, dataset.train.fingerprint()):
        raise InputError(
            "the Dataset gives other inputs from the same seeds, so no run could be repeated or resumed. Let its "
            "transforms draw from the global generators of torch, numpy or random."
        )
    if spec.fits_scale and isinstance(x := splits["train"].x, np.ndarray):
        _check_offsets(x)
    if not (spec.fits_scale or scaling_of(spec.init)):
        warnings += _of_unscaled(values)
    if unseen := _only_in(dataset.test, dataset.train, dataset.classes):
        warnings.append(f"no training row has the test label {unseen}.")
    return replace(dataset, warnings=tuple(f"{source}: {warning}" for warning in warnings))


def _check_offsets(x: Array) -> None:
    """A network scales its inputs only once they are float32, which keeps about seven digits."""
    if np.can_cast(x.dtype, np.float32):
        return
    rows = x[:: len(x) // ROWS_TO_CHECK + 1]
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    levels, spreads = rows.mean(0), rows.std(0)
    has_offset = (ROUNDING_OF_DOUBLES * np.abs(levels) < spreads) & (spreads < SPREAD_OF_AN_OFFSET * np.abs(levels))
    is_lost = has_offset & ((rows - rows.astype(np.float32)).std(0) > MOST_ROUNDING * spreads)
    if is_lost.any():
        place = is_lost.argmax()
        raise InputError(
            f"input {place} of x varies by {spreads[place]:.3g} around {levels[place]:.3g}, and float32 has too few "
            "digits for that. Subtract the offset from it, here and in any new rows."
        )


def _of_unscaled(values: Tensor) -> list[str]:
    """Warn of inputs that reach the network as given, on a scale at which it may not learn."""
    if values.is_floating_point() and (largest := max(-values.min().item(), values.max().item())) > LARGE_INPUT:
        return [f"x reaches {largest:.3g} and is used as given. Standardise it if training fails."]
    if values.dtype == torch.uint8 and values.max() <= DARKEST_IMAGE:
        return ["x is uint8, so 0 to 255 is scaled to [−1, 1]. If it is no image, save floats."]
    return []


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
    return arrays, ignored


def _dataset(splits: Mapping[str, Arrays], spec: DataSpec, keeps_integers: bool) -> Dataset:
    for split, arrays in splits.items():
        arrays.check_lengths(SUFFIXES[split])
    labelled = _all_labels(splits, spec)
    classes, parts, start = labelled.classes, {}, 0
    for split, arrays in splits.items():
        suffix, fields = SUFFIXES[split], {name: _field(name, column) for name, column in arrays.fields.items()}
        if lacking := splits["train"].fields.keys() - {*fields, WEIGHT}:
            raise InputError(f"only the training rows have {min(lacking)}. Give it to the {split} rows too.")
        owners = None if arrays.client is None else _column(f"client{suffix}", arrays.client)
        rows = slice(start, start + arrays.size)
        start = rows.stop
        samples = inputs_of(f"x{suffix}", arrays, keeps_integers, torch.from_numpy(labelled.labels[rows]))
        if numbers := labelled.numbers:
            assert arrays.y is not None
            fields[TARGET] = torch.from_numpy(numbers.targets[rows]).view(-1, *arrays.y.shape[1:])
            samples = replace(samples, deciles=numbers.deciles[rows])
        if isinstance(samples, LazySamples) and spec.columns.needs.in_memory:
            samples = samples.in_memory()
        parts[split] = replace(samples, owners=owners, fields=fields)
    train = parts["train"]
    if WEIGHT in train.fields:
        train = replace(train, fields={**train.fields, WEIGHT: _weights(train.fields[WEIGHT], spec)})
    for split, part in parts.items():
        if (part.shape, part.dtype, part.parts) != (train.shape, train.dtype, train.parts):
            x, other = (
                f"{str(each.dtype).removeprefix('torch.')} of shape {(len(each), *each.shape)}"
                for each in (train, part)
            )
            raise InputError(f"x is {x} but x{SUFFIXES[split]} is {other}. Prepare both in the same way.")
    if test := parts.get("test"):
        if (unseen := _only_in(test, train, classes)) and (untested := _only_in(train, test, classes)):
            raise InputError(
                f"only y has {untested}, and only y_test has {unseen}. Write the labels the same way in both."
            )
        dataset = Dataset(train, test, classes)
    elif not len((dataset := Dataset.split(train, classes, spec.split.stratified)).test):
        raise InputError("there are too few rows to hold a test set out. Add rows, or x_test and y_test.")
    dataset = replace(dataset, validation=parts.get("validation"), deciles=labelled.decile_names)
    return replace(dataset, lacks_labels=UNLABELLED in train.labels)


def _all_labels(splits: Mapping[str, Arrays], spec: DataSpec) -> Labelled:
    """Return the labels of all the splits' rows, one split after the other."""
    train, needs = splits["train"], spec.columns.needs
    if train.y is None and not needs.requires_labels:
        return Labelled(np.zeros(sum(arrays.size for arrays in splits.values()), np.int64), ("0",))
    for split, arrays in splits.items():
        if arrays.y is None or (arrays.labelled is not None and (split != "train" or needs.requires_labels)):
            raise InputError(
                f"{'no' if arrays.y is None else 'not every'} row has a label, y{SUFFIXES[split]}. "
                "Give each one. Only a GAN, or a task of your own that sets no label_kind, can train on rows without."
            )
    if train.labelled is not None and not spec.split.stratified:
        raise InputError("which rows have a label is more than --epsilon covers. Give --statistics-epsilon 0.")
    given = {f"y{SUFFIXES[split]}": np.atleast_1d(arrays.y) for split, arrays in splits.items() if arrays.y is not None}
    has_label = np.concatenate(
        [np.ones(arrays.size, bool) if arrays.labelled is None else arrays.labelled for arrays in splits.values()]
    )
    if needs.label == "number" or (needs.label == "any" and not all(map(_are_classes, given.values()))):
        return as_numbers(_spread(_targets(given), has_label, np.nan), spec.split.stratified)
    columns = [_labels(key, y) for key, y in given.items()]
    if len({column.dtype.kind for column in columns}) > 1:
        raise InputError("one of y and y_test holds text and the other numbers. Write the labels the same way in both.")
    names, codes = np.unique(np.concatenate(columns), return_inverse=True)
    return Labelled(_spread(codes.astype(np.int64), has_label, UNLABELLED), tuple(map(str, names)))


def _targets(given: Mapping[str, Array]) -> Array:
    """Return the splits' numbers as one array of floats: [rows, targets]."""
    count = math.prod(given["y"].shape[1:])
    for key, y in given.items():
        if y.size != len(y) * count:
            raise InputError(f"y has shape {given['y'].shape}, and {key} has {y.shape}. Give both the same targets.")
    targets = np.concatenate([_real(key, y).reshape(len(y), count) for key, y in given.items()])
    return targets if targets.dtype.kind == "f" else targets.astype(np.float64)


def _are_classes(y: Array) -> bool:
    if y.dtype.kind != "f":
        return y.size == len(y) or _is_one_hot(y)
    return _is_one_hot(y) or (
        y.size == len(y) and bool((y == y.round()).all()) and len(np.unique(y)) <= MOST_WHOLE_FLOATS
    )


def _spread(values: Array, labelled: NDArray[np.bool_], blank: float) -> Array:
    result = np.full((len(labelled), *values.shape[1:]), blank, values.dtype)
    result[labelled] = values
    return result


def _real(key: str, array: Array) -> Array:
    if array.dtype.kind not in "fiub":
        raise InputError(
            f"{key} must hold numbers to predict, and holds {array.dtype}. For classes, use --task classify."
        )
    if not (finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise InputError(f"{key}[{finite.argmin()}] is missing or infinite. Fill or drop such rows.")
    return array.astype(np.float32) if array.dtype.kind == "b" else array


def _field(name: str, column: Array) -> Tensor:
    if name == TARGET:
        raise InputError(f"{TARGET} stands beside y, and means the label too. Rename it.")
    return torch.from_numpy(column.astype({"f": np.float32, "b": bool}.get(column.dtype.kind, np.int64)))


def _weights(given: Tensor, spec: DataSpec) -> Tensor:
    """With a mean of 1, so that no rate depends on their unit."""
    weights = given.float().flatten()
    if len(weights) != len(given) or not (weights.isfinite().all() and weights.min() >= 0 and weights.any()):
        raise InputError(f"{WEIGHT} must hold a number for each row, with none negative or missing, and not all 0.")
    return weights / weights.mean() if spec.scales_weights else weights


def inputs_of(key: str, arrays: Arrays, keeps_integers: bool, labels: Tensor) -> Samples:
    if not isinstance(lazy := arrays.x, Lazy):
        values, parts = as_values(key, lazy, keeps_integers)
        return Samples(values, labels, parts=parts)
    like, parts = Loader(lazy.load, lazy.collate)([0], [None])
    loader = Loader(lazy.load, lambda rows: lazy.collate(rows)[0])
    return LazySamples(torch.arange(lazy.size), labels, parts=parts, loader=loader, like=like[0])


def as_values(key: str, x: Array | Mapping[str, Array], keeps_integers: bool) -> tuple[Tensor, tuple[Part, ...]]:
    """As `Samples` holds them."""
    if not isinstance(x, Mapping):
        return as_inputs(key, np.atleast_1d(x), keeps_integers), ()
    named = {}
    for name, array in x.items():
        is_float = array.dtype.kind not in "iub"
        named[name] = as_inputs(name, array).view(array.shape) if is_float else _field("", array)
    return packed(named), parts_of(named)


def as_in_training(values: Tensor, new: NewRows) -> Tensor:
    if new.images.image_size and values.dim() == 4:
        values = resized(values, new.images.image_size)
    if values.shape[1:] != new.shape:
        shapes = f"has shape {tuple(values.shape[1:])}, and the model takes {new.shape}"
        raise InputError(f"a row of x {shapes}. Prepare it as the training rows were.")
    # Bytes are scaled to [−1, 1] and floats are not, so the wrong type would give wrong scores with no sign of it.
    dtype = str(values.dtype).removeprefix("torch.")
    if new.dtype != dtype and new.run_dataset != "digits":
        raise InputError(f"x is {dtype}, and the model trained on {new.dtype}. Convert it.")
    return values


def _only_in(first: Samples, second: Samples, classes: tuple[str, ...]) -> str:
    return ", ".join(classes[label] for label in np.setdiff1d(first.labels, [*second.labels.unique(), UNLABELLED])[:5])


def as_inputs(key: str, array: Array, keeps_integers: bool = False) -> Tensor:
    if array.dtype.kind not in "fiub" or not array.size:
        raise InputError(f"{key} must hold numbers, and holds {array.size} values of type {array.dtype}.")
    if array.dtype == np.uint8 and array.ndim in (3, 4):
        return torch.from_numpy(np.ascontiguousarray(_channels_first(array)))
    if keeps_integers and array.dtype.kind in "iu":
        return torch.from_numpy((array[:, None] if array.ndim == 1 else array).astype(np.int64, order="C"))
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


def _is_one_hot(array: Array) -> bool:
    is_table = array.ndim == 2 and array.shape[1] > 1 and array.dtype.kind in "fiub"
    return bool(is_table and np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all())


def _labels(key: str, array: Array) -> Array:
    if _is_one_hot(array):
        return array.argmax(axis=1)
    column = _column(key, array)
    if column.dtype.kind == "U":
        return column
    if (fractional := column != column.astype(np.int64)).any():
        row = fractional.argmax()
        raise InputError(
            f"{key}[{row}] is {column[row]}, and labels are classes. Use whole numbers or text, or --task regress."
        )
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
