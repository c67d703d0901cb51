"""Rows as people hold them in Python: tensors, arrays or a `Dataset`, as one, by split or by client."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset

from fedminimax.config.user_code import call_part
from fedminimax.data.lazy import ROWS_COMPARED, Loader
from fedminimax.data.sources.arrays import SPELLINGS, SUFFIXES, Array, Arrays, Lazy, as_values
from fedminimax.errors import InputError, describe
from fedminimax.utils.meter import Meter

SPLITS = {"train": "train", "validation": "validation", "val": "validation", "valid": "validation", "test": "test"}
LABEL_KEYS = ("y", "label", "labels", "target")
FORMS = "Give (x, y), a dictionary with x and y, a Dataset, or a list or dictionary of those with one for each client."


class Row(NamedTuple):
    x: Any
    # The label under "y", and the other fields.
    rest: dict[str, Any]


def splits_of(given: Any, keeps_integers: bool) -> tuple[dict[str, Arrays], list[str]]:
    """Each split that is given, and the names of what is ignored."""
    ignored: list[str] = []
    if isinstance(given, Mapping) and "x" in (
        named := {SPELLINGS.get(str(k).lower(), str(k).lower()): k for k in given}
    ):
        if len(named) < len(given):
            raise InputError("two arrays stand for the same one, as x and x_train do. Keep one of them.")
        by_split: dict[str, Any] = {}
        for name, key in named.items():
            split = next(split for split, suffix in reversed(SUFFIXES.items()) if name.endswith(suffix))
            stem = name.removesuffix(SUFFIXES[split])
            by_split.setdefault(split, {})[stem if stem in ("x", "y", "client") else str(key)[: len(stem)]] = given[key]
    elif isinstance(given, Mapping) and "train" in given:
        if strange := [key for key in given if key not in SPLITS]:
            raise InputError(f"{strange[0]!r} stands beside train, and is no split. Use train, validation and test.")
        by_split = {SPLITS[key]: rows for key, rows in given.items()}
    else:
        by_split = {"train": given}
    splits = {split: _of_clients(rows, keeps_integers, ignored) for split, rows in by_split.items()}
    return splits, list(dict.fromkeys(ignored))


def _of_clients(given: Any, keeps_integers: bool, ignored: list[str]) -> Arrays:
    if isinstance(given, Mapping) and given and all(map(_is_a_whole, given.values())) and "x" not in given:
        clients = {str(name): rows for name, rows in given.items()}
    elif isinstance(given, list | tuple) and given and all(map(_is_a_whole, given)):
        clients = dict(enumerate(given))  # type: ignore[arg-type]
    else:
        return _of_one(given, keeps_integers, ignored)
    parts = []
    for name, rows in clients.items():
        try:
            parts.append(_of_one(rows, keeps_integers, ignored))
        except InputError as error:
            raise InputError(f"client {name}: {error}") from None
    return _joined(parts, keeps_integers)._replace(client=np.repeat(list(clients), [part.size for part in parts]))


def _is_a_whole(value: Any) -> bool:
    """Whether it is some client's rows, and not one column of them."""
    if isinstance(value, Mapping):
        return "x" in value
    if isinstance(value, list | tuple):
        return 1 <= len(value) <= 2 and all(isinstance(each, Mapping) or _has_rows(each) for each in value)
    return _is_dataset(value)


def _has_rows(value: Any) -> bool:
    return hasattr(value, "__array__") and np.ndim(value) > 0


def _is_dataset(value: Any) -> bool:
    is_plain = isinstance(value, str | bytes | Mapping | list | tuple) or hasattr(value, "__array__")
    return not is_plain and (hasattr(value, "__getitem__") or isinstance(value, IterableDataset))


def _of_one(given: Any, keeps_integers: bool, ignored: list[str]) -> Arrays:
    if type(given) is TensorDataset:
        given = given.tensors
    if _is_dataset(given):
        return _of_dataset(given, keeps_integers, ignored)
    if not (isinstance(given, Mapping | list | tuple) or _has_rows(given)):
        raise InputError(f"the data is a {type(given).__name__}. {FORMS}")
    x, rest = _row(given)
    x = {name: _array(name, each) for name, each in x.items()} if isinstance(x, Mapping) else _array("x", x)
    arrays = Arrays(x)
    for name in [name for name in rest if name not in ("y", "client")]:
        if not (_has_rows(rest[name]) or isinstance(rest[name], list)) or len(rest[name]) != arrays.size:
            ignored.append(name)
            del rest[name]
    return _with_columns(arrays, {name: _array(name, column) for name, column in rest.items()}, ignored)


def _row(given: Any) -> Row:
    """One row of a Dataset, or all the rows as columns: they have the same forms."""
    if isinstance(given, Mapping):
        label = next((key for key in LABEL_KEYS if key in given), None)
        rest = {"y" if key == label else str(key): value for key, value in given.items()}
        if "x" in rest:
            return Row(rest.pop("x"), rest)
        inputs = {
            key: rest.pop(key) for key in list(rest) if key not in ("y", "client", "weight") and not _is_text(rest[key])
        }
        if not inputs:
            raise InputError(
                f"a row has no numbers to learn from, only: {', '.join(rest)}. Turn text into tokens first."
            )
        return Row(inputs if len(inputs) > 1 else next(iter(inputs.values())), rest)
    if not isinstance(given, list | tuple):
        return Row(given, {})
    if len(given) > 3 or not given or (len(given) == 3 and not isinstance(given[2], Mapping)):
        raise InputError(
            f"a row has {len(given)} parts, and only (x, y) needs no names. Give a dictionary, as in "
            '{"x": x, "y": y, "domain": domain}, with a dictionary as x for several inputs.'
        )
    x, *others = given
    return Row(x, ({"y": others[0]} if others else {}) | dict(*others[1:]))


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, str)


def _array(key: str, value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} is no array ({describe(error)}). Give its rows one shape.") from None
    # A data frame's column of text arrives as objects.
    return array.astype(str) if array.dtype == object and key not in ("x", "y") else array


def _with_columns(arrays: Arrays, columns: dict[str, Array], ignored: list[str]) -> Arrays:
    y, client, labelled = columns.pop("y", None), columns.pop("client", None), None
    if y is not None and y.dtype == object:
        labelled = np.array([each is not None for each in y.reshape(-1)])
        y = np.array(y.reshape(-1)[labelled].tolist()) if labelled.any() else None
    fields = {name: column for name, column in columns.items() if column.dtype.kind in "fiub"}
    ignored += columns.keys() - fields.keys()
    return arrays._replace(
        y=y, labelled=None if labelled is None or labelled.all() else labelled, client=client, fields=fields
    )


def _of_dataset(dataset: Any, keeps_integers: bool, ignored: list[str]) -> Arrays:
    """Labels and fields are read now, and inputs whenever they are needed."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError("rows are drawn by their numbers, so a Dataset needs __getitem__ and __len__. Add them.")
    if not (count := len(dataset)):
        raise InputError("the Dataset has no rows. Add some, or leave it out.")

    def row(number: int) -> Row:
        return _row(call_part("dataset", dataset.__getitem__, number))

    rest_of = Loader(lambda number: row(number).rest, _columns)
    some = range(0, count, max(1, count // ROWS_COMPARED))
    first, second = (rest_of(some, [draw] * len(some)) for draw in (0, 1))
    if changing := [name for name in first if not _are_equal(first[name], second[name])]:
        raise InputError(f"the Dataset draws {changing[0]} at random, and only inputs are loaded anew. Fix its value.")
    listed = _listed_labels(dataset)
    if list(first) == ["y"] and listed.shape == (count,) and _are_equal(listed[some], first["y"]):
        columns = {"y": listed}
    else:
        with Meter("Reading the labels", count, " rows") as meter:

            def counted(number: int) -> dict[str, Any]:
                meter.update(1)
                return row(number).rest

            columns = Loader(counted, _columns)(range(count), [0] * count)
    lazy = Lazy(count, lambda number: row(number).x, partial(_collated, keeps_integers))
    return _with_columns(Arrays(lazy), columns, ignored)


def _listed_labels(dataset: Any) -> Array:
    """As torchvision's datasets have them, which saves loading every row. They may be other than the rows' own."""
    if type(dataset) is Subset:
        listed = _listed_labels(dataset.dataset)
        return listed[np.asarray(dataset.indices)] if len(listed) else listed
    is_known = type(dataset).__getitem__.__module__.startswith("torchvision.") and not dataset.__dict__.get(
        "target_transform"
    )
    return _array("y", getattr(dataset, "targets", ()) if is_known else ())


def _are_equal(first: Array, second: Array) -> bool:
    return np.array_equal(first.astype(str), second.astype(str))


def _columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    def cell(name: str, value: Any) -> Any:
        return None if value is None else _array(name, value).tolist()

    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _array(name, [cell(name, row.get(name)) for row in rows]) for name in names}


def _collated(keeps_integers: bool, rows: Sequence[Any]) -> Any:
    def stacked(key: str, values: Sequence[Any]) -> Array:
        arrays = [_array(key, value) for value in values]
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise InputError(f"the Dataset's {key} has the shapes {min(shapes)} and {max(shapes)}. Crop or pad to one.")
        return np.stack(arrays)

    if isinstance(rows[0], Mapping):
        return as_values("x", {name: stacked(name, [row[name] for row in rows]) for name in rows[0]}, keeps_integers)
    return as_values("x", stacked("x", rows), keeps_integers)


def _joined(parts: Sequence[Arrays], keeps_integers: bool) -> Arrays:
    if unlike := [part for part in parts if part.fields.keys() != parts[0].fields.keys()]:
        name = min(unlike[0].fields.keys() ^ parts[0].fields.keys())
        raise InputError(f"only some clients' rows have {name}. Give it to all, or to none.")
    for part in parts:
        part.check_lengths("")
    fields = {name: _concatenated(name, [part.fields[name] for part in parts]) for name in parts[0].fields}
    labels = [part.y for part in parts if part.y is not None]
    if len({column.dtype.kind in "US" for column in labels}) > 1:
        raise InputError("some clients' labels are text, and others' numbers. Write them the same way at all.")
    masks = [np.full(part.size, part.y is not None) if part.labelled is None else part.labelled for part in parts]
    labelled, y = np.concatenate(masks), _concatenated("y", labels) if labels else None
    inputs = _joined_inputs([part.x for part in parts], keeps_integers)
    return Arrays(inputs, y, None if y is None or labelled.all() else labelled, None, fields)


def _joined_inputs(inputs: Sequence[Any], keeps_integers: bool) -> Any:
    if not any(isinstance(x, Lazy) for x in inputs):
        if len({tuple(x) if isinstance(x, Mapping) else () for x in inputs}) > 1:
            raise InputError("the clients' inputs have unlike names. Give all the same.")
        if isinstance(inputs[0], Mapping):
            return {name: _concatenated(name, [x[name] for x in inputs]) for name in inputs[0]}
        return _concatenated("x", inputs)
    ends = list(accumulate(Arrays(x).size for x in inputs))

    def load(number: int) -> Any:
        part = bisect_right(ends, number)
        x, row = inputs[part], number - (ends[part - 1] if part else 0)
        if isinstance(x, Lazy):
            return x.load(row)
        return {name: each[row] for name, each in x.items()} if isinstance(x, Mapping) else x[row]

    return Lazy(ends[-1], load, partial(_collated, keeps_integers))


def _concatenated(key: str, arrays: Sequence[Array]) -> Array:
    if len(shapes := {array.shape[1:] for array in arrays}) > 1:
        raise InputError(f"a row of {key} has the shape {min(shapes)} at one client, and {max(shapes)} at another.")
    if len({array.dtype == np.uint8 for array in arrays}) > 1 and key == "x":
        raise InputError("x holds bytes at only some clients, and bytes are scaled as pixels. Give all one type.")
    return np.concatenate(arrays)
