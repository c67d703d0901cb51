"""A dataset that a user's function returns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedminimax.config import user_code
from fedminimax.data.dataset import SPLIT_SEED, Dataset
from fedminimax.data.source import ArraySource
from fedminimax.data.sources.arrays import Array, from_arrays
from fedminimax.data.specs import DataSpec
from fedminimax.errors import InputError, describe
from fedminimax.utils.randomness import borrowed_generators


class CodeSource(ArraySource):
    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        function, name = user_code.load(spec.dataset), Path(spec.dataset).name
        try:
            # Every node, and every resumed run, must get the same rows.
            with borrowed_generators(SPLIT_SEED, torch.device("cpu")):
                arrays = function()
        except Exception as error:
            raise InputError(f"calling {name} with no arguments failed with {describe(error)}. Fix it.") from error
        if isinstance(arrays, tuple) and len(arrays) == 2:
            arrays = dict(zip("xy", arrays, strict=True))
        if not isinstance(arrays, Mapping):
            raise InputError(f"{name} returned {type(arrays).__name__}. Return (x, y), or a dictionary with x and y.")
        try:
            return from_arrays(name, arrays, lambda key: _array(key, arrays[key]), spec)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def _array(key: str, value: Any) -> Array:
    try:
        array = np.asarray(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"{key} is no array ({describe(error)}). Give its rows one shape.") from None
    # A data frame's column of text arrives as objects.
    return array.astype(str) if array.dtype == object and not key.lower().startswith("x") else array
