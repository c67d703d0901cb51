"""A row's inputs as one tensor, whatever they are. Several named ones, such as ids and a mask, are packed as bytes.

All the code that selects, moves, caches and digests rows therefore has one case. A hook on the network unpacks them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# No other inputs have this type: bytes are pixels, and other integers are int64.
PACKED = torch.int8


class Part(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]

    @property
    def type(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def parts_of(named: Mapping[str, Tensor]) -> tuple[Part, ...]:
    return tuple(Part(name, str(x.dtype).removeprefix("torch."), tuple(x.shape[1:])) for name, x in named.items())


def packed(named: Mapping[str, Tensor]) -> Tensor:
    return torch.cat([x.reshape(len(x), -1).contiguous().view(PACKED) for x in named.values()], dim=1)


def unpacked(rows: Tensor, parts: Sequence[Part]) -> dict[str, Tensor]:
    """`rows` may have any leading dimensions."""
    pieces = rows.split([part.size * part.type.itemsize for part in parts], dim=-1)
    return {
        part.name: piece.flatten().clone().view(part.type).view(*rows.shape[:-1], *part.shape)
        for part, piece in zip(parts, pieces, strict=True)
    }


def ramps(shape: Sequence[int], device: torch.device | None = None) -> Tensor:
    """Two made-up rows, which go from 0 to 1 and back. Their values are also valid as tokens."""
    ramp = torch.linspace(0, 1, math.prod(shape), device=device)
    return torch.stack([ramp, 1 - ramp]).view(2, *shape)


def made_up(values: Tensor, parts: Sequence[Part]) -> dict[str, Tensor]:
    """Named inputs from a matrix of floats in [0, 1], which round to valid tokens and masks."""
    cut = {part: values[:, -part.size :].reshape(-1, *part.shape) for part in parts}
    return {part.name: (x if part.type.is_floating_point else x.round()).to(part.type) for part, x in cut.items()}


def in_precision(inputs: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as a network of this type takes them. Integers stay integers."""
    return inputs.to(dtype) if inputs.is_floating_point() else inputs
