"""The compressors. Each turns one client's vector into a few tensors, whose bytes are what the run counts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedminimax.utils.memory import upload

Message = Mapping[str, Tensor]
Shapes = Sequence[tuple[int, ...]]

# Values that share one scale.
BLOCK = 256
POWER_ITERATIONS = 2


class Compressor(ABC):
    """What `--compress file.py:Class` names. Its constructor gets `--compress-args`. Error feedback is added to it.

    Methods to write:
        encode(vector, shapes, rng): Returns named tensors, of the same shapes and types for any values. Their bytes are
            counted and sent. `shapes` are those of the weights that lie in the vector, one after another.
        decode(message, shapes, rng): Returns the vector that the message stands for. `rng` is a NumPy generator that
            gives the same draws as in `encode`, so those need not be sent.

    >>> class Halves(Compressor):
    ...     def encode(self, vector, shapes, rng):
    ...         return {"values": vector.bfloat16()}
    ...
    ...     def decode(self, message, shapes, rng):
    ...         return message["values"].float()
    >>> dense, halved = (train(Config(rounds=1, compress=each)).metrics[-1]["bytes_up"] for each in ("", Halves))
    >>> dense / halved
    2.0
    """

    @abstractmethod
    def encode(self, vector: Tensor, shapes: Shapes, rng: np.random.Generator) -> Message: ...

    @abstractmethod
    def decode(self, message: Message, shapes: Shapes, rng: np.random.Generator) -> Tensor: ...


@dataclass(frozen=True)
class BuiltIn(Compressor):
    amount: float
    # Error feedback needs a message that is nearer to the vector than zero is. Without it, the mean must be right.
    is_unbiased: bool


class TopK(BuiltIn):
    """The largest values and their places (Stich, Cordonnier, Jaggi, 2018)."""

    def encode(self, vector: Tensor, shapes: Shapes, rng: np.random.Generator) -> Message:
        places = vector.abs().topk(math.ceil(self.amount * len(vector)), sorted=False).indices
        # Error feedback makes up for the rounding. 16-bit places wrap around, and `decode` unwraps them.
        values = vector[places] if self.is_unbiased else vector[places].bfloat16()
        return {"values": values, "places": places.to(torch.int16 if len(vector) <= 1 << 16 else torch.int32)}

    def decode(self, message: Message, shapes: Shapes, rng: np.random.Generator) -> Tensor:
        values, places, size = message["values"], message["places"], size_of(shapes)
        places = places.long() % (1 << 8 * places.itemsize) % size  # A real site may have sent any.
        return values.new_zeros(size).index_copy_(0, places, values)


class RandK(BuiltIn):
    """Values at random places, which both ends draw."""

    def encode(self, vector: Tensor, shapes: Shapes, rng: np.random.Generator) -> Message:
        # A vector that has run away must say so, wherever it has.
        return {"values": vector[self._places(len(vector), rng, vector.device)] + 0 * vector.sum()}

    def decode(self, message: Message, shapes: Shapes, rng: np.random.Generator) -> Tensor:
        values, size = message["values"], size_of(shapes)
        scale = size / len(values) if self.is_unbiased else 1
        return values.new_zeros(size).index_copy_(0, self._places(size, rng, values.device), scale * values)

    def _places(self, size: int, rng: np.random.Generator, device: torch.device) -> Tensor:
        return upload(rng.choice(size, math.ceil(self.amount * size), replace=False, shuffle=False), device)


class Bits(BuiltIn):
    """Each block is turned at random, and its values go on 2ᵇ even levels from −s to s.

    The turn spreads a few large values over the block, as in DRIVE (Vargaftik et al., 2021). Without it, most of a
    sparse gradient's message would be error. Unbiased, a value is rounded at random, as in QSGD (Alistarh et al.,
    2017). Otherwise it takes the nearest level, and s is fitted by least squares.
    """

    def encode(self, vector: Tensor, shapes: Shapes, rng: np.random.Generator) -> Message:
        blocks = pad(vector, (0, -len(vector) % BLOCK)).view(-1, BLOCK)
        blocks = (blocks * _signs(blocks, rng)) @ _hadamard(blocks.dtype, blocks.device)
        scales, highest = blocks.abs().amax(1, keepdim=True), 2 ** int(self.amount) - 1
        shift = upload(rng.random(blocks.shape, np.float32), vector.device) if self.is_unbiased else 0.5
        codes = (((blocks / scales).nan_to_num(0) + 1) * (highest / 2) + shift).floor().clamp(0, highest)
        if not self.is_unbiased:
            levels = self._levels(codes)
            scales = (blocks * levels).sum(1) / levels.square().sum(1)
        bits = _to_bits(codes.flatten().to(torch.uint8), int(self.amount))
        return {"scales": scales.flatten(), "codes": _from_bits(bits, 8)}

    def decode(self, message: Message, shapes: Shapes, rng: np.random.Generator) -> Tensor:
        scales, codes = message["scales"], _from_bits(_to_bits(message["codes"], 8), int(self.amount))
        blocks = self._levels(codes.to(scales.dtype)).view(-1, BLOCK) * scales[:, None]
        return ((blocks @ _hadamard(blocks.dtype, blocks.device)) * _signs(blocks, rng)).flatten()[: size_of(shapes)]

    def _levels(self, codes: Tensor) -> Tensor:
        return codes * (2 / (2 ** int(self.amount) - 1)) - 1


def _signs(like: Tensor, rng: np.random.Generator) -> Tensor:
    return upload(2 * rng.integers(2, size=like.shape, dtype=np.int8) - 1, like.device, like.dtype)


@cache
def _hadamard(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Orthogonal and symmetric, so it is its own inverse."""
    twos = [torch.tensor([[1, 1], [1, -1]], dtype=dtype, device=device)] * (BLOCK.bit_length() - 1)
    return reduce(torch.kron, twos) / math.sqrt(BLOCK)


def _to_bits(numbers: Tensor, width: int) -> Tensor:
    return (numbers[:, None] >> torch.arange(width, dtype=torch.uint8, device=numbers.device) & 1).flatten()


def _from_bits(bits: Tensor, width: int) -> Tensor:
    places = torch.arange(width, dtype=torch.uint8, device=bits.device)
    return (bits.view(-1, width) << places).sum(1, dtype=torch.uint8)


class LowRank(BuiltIn):
    """Each weight matrix M as P·Qᵀ, by power iteration, as in PowerSGD (Vogels, Karimireddy, Jaggi, 2019).

    A matrix that would not shrink, and a bias, go as they are.
    """

    def encode(self, vector: Tensor, shapes: Shapes, rng: np.random.Generator) -> Message:
        parts = []
        for piece, sides in zip(vector.split(list(map(math.prod, shapes))), map(self._sides, shapes), strict=True):
            if not sides:
                parts.append(piece)
                continue
            matrix = piece.view(sides)
            q = upload(rng.standard_normal((sides[1], int(self.amount))), vector.device, vector.dtype)
            for _ in range(POWER_ITERATIONS):
                p = torch.linalg.qr(matrix @ q).Q
                q = matrix.T @ p
            parts.append(torch.cat([p, q]).flatten())
        return {"values": torch.cat(parts)}

    def decode(self, message: Message, shapes: Shapes, rng: np.random.Generator) -> Tensor:
        rank, all_sides = int(self.amount), list(map(self._sides, shapes))
        sizes = [rank * sum(sides) or math.prod(shape) for sides, shape in zip(all_sides, shapes, strict=True)]
        parts = []
        for piece, sides in zip(message["values"].split(sizes), all_sides, strict=True):
            if sides:
                p, q = piece.view(-1, rank).split(sides)
                piece = (p @ q.T).flatten()
            parts.append(piece)
        return torch.cat(parts)

    def _sides(self, shape: tuple[int, ...]) -> list[int]:
        """Empty for weights that go as they are."""
        sides = [shape[0], math.prod(shape[1:])] if shape else [1, 1]
        return sides if self.amount * sum(sides) < math.prod(sides) else []


def size_of(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
