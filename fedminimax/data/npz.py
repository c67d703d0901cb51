"""NumPy archives."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedminimax.data.arrays import Array, from_arrays, inputs_from_arrays
from fedminimax.data.dataset import Dataset
from fedminimax.errors import InputError


def read_npz(path: Path, needs_labels: bool = True) -> Dataset:
    with _opened(path) as archive:
        return from_arrays(path.name, archive.files, partial(_member, archive), needs_labels)


def read_inputs(path: Path) -> Tensor:
    """All of `x`, in its order."""
    with _opened(path) as archive:
        return inputs_from_arrays(archive.files, partial(_member, archive))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        if not (zipfile.is_zipfile(path) and _starts_as_zip(path)):
            raise InputError(
                "this is not a whole .npz archive. Save it again with numpy.savez(path, x=inputs, y=labels)."
            )
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _starts_as_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _member(archive: Any, key: str) -> Array:
    try:
        return archive[key]
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{key} holds Python objects, which are never unpickled. Save it with .astype(float) or .astype(str)."
            ) from None
        raise InputError(f"{key} is damaged ({error}). Save the file again.") from None
