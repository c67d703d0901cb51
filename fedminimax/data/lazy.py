"""Rows that a user's `Dataset` loads and transforms each time that they are needed.

Its transforms draw from the global generators, which are seeded for each row by the step that it is in. So a run
resumes exactly on any number of ranks, and a held-out row is the same at every evaluation.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fedminimax.data.dataset import Samples, scaled
from fedminimax.errors import InputError
from fedminimax.utils.randomness import borrowed_generators, device_in_use, seed_all

T = TypeVar("T")

# So many rows stand for all in telling whether the data is the same as before.
ROWS_COMPARED = 64


@dataclass(frozen=True)
class Loader(Generic[T]):
    # From a row's number to its inputs, and from those of several rows to one batch.
    load: Callable[[int], Any]
    collate: Callable[[Sequence[Any]], T]

    def __call__(self, numbers: Sequence[int], places: Sequence[object]) -> T:
        rows, device = [], device_in_use()
        with borrowed_generators(0, device):
            for number, place in zip(numbers, places, strict=True):
                seed_all(zlib.crc32(repr((number, place)).encode()), device)
                rows.append(self.load(number))
        return self.collate(rows)


@dataclass(frozen=True, kw_only=True)
class LazySamples(Samples):
    """`values` are the numbers by which the loader knows the rows."""

    loader: Loader[Tensor]
    # One row, as `Samples.values` would hold it.
    like: Tensor

    is_lazy = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.like.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    def inputs(self, rows: Tensor | slice) -> Tensor:
        numbers = self.values[rows if isinstance(rows, slice) else rows.cpu()]
        return scaled(self._loaded(numbers, [None] * numbers.numel()).to(self.device))

    def drawn(self, rows: Tensor, place: tuple[int | str, ...], steps: Sequence[int]) -> Tensor:
        places = [(*place, step) for step in steps for _ in range(rows.shape[1])]
        return scaled(self._loaded(self.values[rows.cpu()], places).to(self.device))

    def fingerprint(self) -> Tensor:
        numbers = self.values[:: max(1, len(self) // ROWS_COMPARED)]
        return self._loaded(numbers, [None] * len(numbers))

    def in_memory(self) -> Samples:
        """With one draw of the transforms."""
        values = torch.cat([self._loaded(piece, [None] * len(piece)) for piece in self.values.split(1024)])
        return Samples(values, self.labels, parts=self.parts).with_columns(values, self.columns())

    def to(self, device: torch.device, streamed: bool = False) -> Samples:
        return super().to(device, streamed=True)

    def _loaded(self, numbers: Tensor, places: Sequence[object]) -> Tensor:
        if not numbers.numel():
            return self.like.new_empty(*numbers.shape, *self.shape)
        values = self.loader(numbers.flatten().tolist(), places)
        if (values.shape[1:], values.dtype) != (self.like.shape, self.like.dtype):
            raise InputError(
                f"the Dataset gives a row of {values.dtype} {tuple(values.shape[1:])}, and its first is {self.dtype} "
                f"{self.shape}. Crop or pad them to one shape."
            )
        return values.unflatten(0, numbers.shape)
