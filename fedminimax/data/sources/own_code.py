"""Rows that are given from Python, or that a user's function returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedminimax.config import user_code
from fedminimax.config.code_digests import is_own
from fedminimax.config.data_kinds import GIVEN_AS_OBJECTS, is_frame
from fedminimax.data.dataset import SPLIT_SEED, Dataset
from fedminimax.data.lazy import LazySamples
from fedminimax.data.source import ArraySource, Inputs, NewRows
from fedminimax.data.sources.arrays import as_in_training, from_splits, inputs_of
from fedminimax.data.sources.objects import splits_of
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError, describe
from fedminimax.utils.inputs import packed, unpacked
from fedminimax.utils.randomness import borrowed_generators, device_in_use


class CodeSource(ArraySource):
    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        is_given, given = spec.dataset in GIVEN_AS_OBJECTS, user_code.load(spec.dataset)
        name = "the data" if is_given else Path(spec.dataset).name
        given = given if is_given else _called(given, name)
        # Built-in networks take floats, and so does any network on a function's plain arrays, as on an .npz.
        is_plain = not is_given and _are_plain_arrays(given)
        keeps_integers = not is_plain and (is_own(spec.images.model) or spec.columns.needs.keeps_integers)
        try:
            return from_splits(name, *splits_of(given, keeps_integers), spec, keeps_integers)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None

    @classmethod
    def new_rows(cls, new: NewRows) -> Inputs:
        given = new.objects
        if new.parts and isinstance(given, Mapping) and set(given) == {part.name for part in new.parts}:
            given = {"x": dict(given)}  # Left bare, a single name would be taken for that of a row's only input.
        splits, _ = splits_of(given, new.dtype == "int64")
        if len(splits) > 1:
            raise InputError("the rows come in several splits. Give the one to predict on.")
        (arrays,) = splits.values()
        samples = inputs_of("x", arrays, new.dtype == "int64", torch.zeros(arrays.size))
        samples = samples.in_memory() if isinstance(samples, LazySamples) else samples
        values, own = samples.values, {part.name: part for part in samples.parts}
        if lacking := [part for part in new.parts if own.get(part.name) != part]:
            name, dtype, shape = lacking[0]
            raise InputError(f"the model takes {name} as {dtype} of shape {tuple(shape)}. Give it so, in a dictionary.")
        if new.parts:
            named = unpacked(values, samples.parts)
            values = packed({part.name: named[part.name] for part in new.parts})
        cells = {"row": np.arange(len(values))} | ({} if arrays.client is None else {"client": arrays.client})
        return Inputs(*new.among(cells, as_in_training(values, new)), [])


def _called(function: Any, name: str) -> Any:
    try:
        # Every node, and every resumed run, must get the same rows.
        with borrowed_generators(SPLIT_SEED, device_in_use()):
            returned = function()
    except Exception as error:
        raise InputError(f"calling {name} with no arguments failed with {describe(error)}. Fix it.") from error
    if is_frame(returned):
        raise InputError(f"{name} returns a data frame. Give the frame itself as the dataset, or save it as Parquet.")
    return returned


def _are_plain_arrays(given: Any) -> bool:
    values = given.values() if isinstance(given, dict) else given if isinstance(given, tuple) else [None]
    return all(hasattr(value, "__array__") or isinstance(value, list) for value in values)
