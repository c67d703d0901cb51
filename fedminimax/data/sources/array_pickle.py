"""Pickled dictionaries of integer arrays, read without running anything that the file names."""

import io
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray


def load_dictionary(content: bytes) -> dict[str, Any]:
    stored = _Unpickler(io.BytesIO(content), encoding="bytes").load()
    return {_text(key): value.array if isinstance(value, _Array) else value for key, value in stored.items()}


def _text(word: str | bytes) -> str:
    """Python 2's strings arrive as bytes."""
    return word.decode() if isinstance(word, bytes) else word


class _Dtype:
    def __init__(self, code: str | bytes, *_: object) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "iu":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = np.dtype(_text(state[1]) + self.dtype.str[1:])  # The byte order.


class _Array:
    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        self.array = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


# NumPy's own constructors would let a file forge an array of pointers, so they are never reached.
STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, content: _from_buffer(content, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if stand_in := STAND_INS.get(f"{module.replace('._core', '.core')}.{name}"):
            return stand_in
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
