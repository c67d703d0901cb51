"""Answers as whole numbers that wrap around, so that a uniform mask hides all of them.

Tensors become words of 32 bits. Single numbers have 384 bits each, and lie side by side in one long integer.
"""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.masks import sparse
from fedminimax.utils.entries import FRACTION_BITS, Entries, fixed, floating

NUMBER_BYTES = 48
# The coordinator asks for no larger table of entries, and a site makes none.
MOST_TABLE_BYTES = 1 << 30
# A sum of words stays below this, with room for each site's rounding.
MOST_UNITS = 2**31 - 2**12
# A tensor may grow sixteenfold beyond the bound that its scale is chosen for.
PRECISION_BITS = 27
# A site rounds its largest value up to whole steps of so many bits, since the scale needs no more of it.
BOUND_STEP_BITS = 14
# So many are masked at a time, which a processor's cache holds.
WORDS_AT_A_TIME = 1 << 15


@dataclass(frozen=True)
class Addend:
    """One site's part of a sum, or the sum. Floating tensors are weighed, and all else is added exactly."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    numbers: Sequence[int] = ()
    entries: Entries = field(default_factory=dict)
    # For the tensors that have one, a bound that follows from the settings. A site tells no bound of its own for those.
    public_bounds: Mapping[str, float] = field(default_factory=dict)

    @property
    def floats(self) -> list[str]:
        return sorted(name for name, tensor in self.tensors.items() if tensor.is_floating_point())

    def sizes(self, sum: pb.Sum) -> tuple[int, int]:
        """The counts of its words and of its numbers."""
        numbers = len(self.floats) + len(self.numbers) + sparse.size(sum.cells, sum.key_numbers)
        return int(np.sum([tensor.numel() for tensor in self.tensors.values()])), numbers


def exponent_for(bound: float) -> int:
    """Return the power of two that one unit of a tensor's words stands for."""
    return math.frexp(bound)[1] - PRECISION_BITS


def unit_of(mean: float) -> float:
    """Return the least power of two that is as large as a mean, which is about what one row adds to its total."""
    return 2.0 ** math.ceil(math.log2(abs(mean))) if 1e-300 < abs(mean) < 1e300 else 1.0


def rounded(value: float, step: float) -> float:
    return value - math.remainder(value, step) if math.isfinite(value) else value


@dataclass
class Packed:
    words: NDArray[np.uint32]
    numbers: int
    count: int

    @classmethod
    def zero(cls, words: int, numbers: int) -> Self:
        return cls(np.zeros(words, np.uint32), 0, numbers)

    @classmethod
    def of(cls, addend: Addend, share: float, sum: pb.Sum) -> Self:
        """The first numbers are the floating tensors' largest values, whose sums show any overflow."""
        words = torch.empty(addend.sizes(sum)[0], dtype=torch.int32)
        exponents, bounds = dict(zip(addend.floats, sum.exponents, strict=True)), []
        for name, room in _pieces(words, addend).items():
            values = addend.tensors[name].flatten().cpu()
            if name in exponents:
                ends = torch.stack(values.aminmax()).abs() if len(values) else torch.zeros(1)
                bound = share * float(ends.max())
                bounds.append(0 if name in addend.public_bounds else _rounded_up(bound, exponents[name]))
                if bound < math.ldexp(MOST_UNITS, exponents[name]):
                    values = (values * math.ldexp(share, -exponents[name])).round_()
                else:  # With any other stand-in, the sum would be that of the other sites alone.
                    values = torch.frombuffer(bytearray(secrets.token_bytes(room.nbytes)), dtype=torch.int32)
            room.copy_(values)
        numbers = [*bounds, *addend.numbers, *sparse.table(addend.entries, sum.cells, sum.key_numbers)]
        raised = b"".join((number + _HALF).to_bytes(NUMBER_BYTES, "little") for number in numbers)
        return cls(
            words.numpy().view(np.uint32), int.from_bytes(raised, "little") - _halves(len(numbers)), len(numbers)
        )

    @classmethod
    def read(cls, tensors: Mapping[str, Tensor]) -> Self:
        words, numbers = tensors["words"].numpy().view(np.uint32), tensors["numbers"].numpy().tobytes()
        return cls(words, int.from_bytes(numbers, "little"), len(numbers) // NUMBER_BYTES)

    def tensors(self) -> dict[str, Tensor]:
        numbers = np.frombuffer(bytearray(self._wrapped(self.numbers)), np.uint8)
        return {"words": torch.from_numpy(self.words.view(np.int32)), "numbers": torch.from_numpy(numbers)}

    def add(self, other: Self) -> None:
        self.words += other.words
        self.numbers += other.numbers

    def add_masks(self, keys: Iterable[tuple[bytes, int]]) -> None:
        """Add or subtract, by its sign, the stream of AES in counter mode under each key. No key is used twice."""
        streams = [(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), sign) for key, sign in keys]
        most = min(WORDS_AT_A_TIME, len(self.words))
        zeros, room = memoryview(bytes(4 * most)), bytearray(4 * most + 16)
        mask = np.frombuffer(room, np.uint32)
        for start in range(0, len(self.words), WORDS_AT_A_TIME):
            words = self.words[start : start + WORDS_AT_A_TIME]
            for stream, sign in streams:
                stream.update_into(zeros[: words.nbytes], room)
                (np.add if sign > 0 else np.subtract)(words, mask[: len(words)], out=words)
        for stream, sign in streams:
            self.numbers += sign * int.from_bytes(stream.update(bytes(NUMBER_BYTES * self.count)), "little")

    def opened(self, like: Addend, sum: pb.Sum) -> tuple[dict[str, Tensor], list[int], dict[str, float], list[int]]:
        """Once all masks are off: the tensors, the numbers, a bound on each floating tensor, and the table."""
        raised = self._wrapped(self.numbers + _halves(self.count))
        starts = range(0, len(raised), NUMBER_BYTES)
        numbers = [int.from_bytes(raised[start : start + NUMBER_BYTES], "little") - _HALF for start in starts]
        bounds = dict(zip(like.floats, map(floating, numbers), strict=False))
        tensors = _pieces(torch.from_numpy(self.words.view(np.int32)), like)
        for name, exponent in zip(like.floats, sum.exponents, strict=True):
            unit = math.nan if math.isnan(bounds[name]) else 2.0**exponent
            tensors[name] = tensors[name].to(like.tensors[name].dtype).mul_(unit)
        shaped = {name: values.view(like.tensors[name].shape) for name, values in tensors.items()}
        end = len(bounds) + len(like.numbers)
        return shaped, numbers[len(bounds) : end], bounds, numbers[end:]

    def _wrapped(self, numbers: int) -> bytes:
        size = NUMBER_BYTES * self.count
        return (numbers & ((1 << 8 * size) - 1)).to_bytes(size, "little")


_HALF = 1 << 8 * NUMBER_BYTES - 1


def _rounded_up(bound: float, exponent: int) -> int:
    step = 1 << FRACTION_BITS + exponent + BOUND_STEP_BITS
    return -(-fixed(bound) // step) * step


def _halves(count: int) -> int:
    """With it added, no number is negative, so none borrows from its neighbour."""
    return int.from_bytes(_HALF.to_bytes(NUMBER_BYTES, "little") * count, "little")


def _pieces(words: Tensor, like: Addend) -> dict[str, Tensor]:
    names = sorted(like.tensors)
    return dict(zip(names, words.split([like.tensors[name].numel() for name in names]) if names else (), strict=True))
