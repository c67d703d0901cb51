"""Shamir's secret sharing of 16 bytes, over GF(2¹²⁸) modulo x¹²⁸ + x⁷ + x² + x + 1.

The shares are those of PyCryptodome, which works on one element at a time and takes seconds for 1,000 of them. Here an
array of elements has a column for each, with its high and its low 64 bits.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Elements = NDArray[np.uint64]

BYTES = 16
REMAINDER = 0b1000_0111
MODULUS = 1 << 128 | REMAINDER


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """Return the shares with the numbers 1 to `count`, of which any `threshold` give the secret."""
    coefficients = _from_bytes([secrets.token_bytes(BYTES * (threshold - 1)), secret])
    points, values = _from_ints(range(1, count + 1)), np.zeros((2, count), np.uint64)
    for coefficient in coefficients.T:
        values = _product(values, points) ^ coefficient[:, None]
    return _to_bytes(values)


def combine(shares: Mapping[int, Sequence[bytes]]) -> list[bytes]:
    """Return several secrets. `shares` has, under each holder's number, that holder's share of each secret."""
    weights = _lagrange_weights(list(shares))
    terms = (_product(_from_bytes(of_one), weights) for of_one in zip(*shares.values(), strict=True))
    return [_to_bytes(np.bitwise_xor.reduce(each, axis=1, keepdims=True))[0] for each in terms]


def _lagrange_weights(numbers: Sequence[int]) -> Elements:
    """Return what each holder's value weighs in the polynomial's value at zero."""
    numerators = denominators = _from_ints([1] * len(numbers))
    for other in numbers:
        numerators = _product(numerators, _from_ints(1 if own == other else other for own in numbers))
        denominators = _product(denominators, _from_ints(1 if own == other else own ^ other for own in numbers))
    return _product(numerators, _from_ints(_inverse(int.from_bytes(each)) for each in _to_bytes(denominators)))


def _product(first: Elements, second: Elements) -> Elements:
    """Multiply column by column. The work grows with the bits of `second`, so that should be the smaller."""
    bits = 128 if second[0].any() else int(second[1].max()).bit_length()
    product, (high, low) = np.zeros_like(first), first
    for bit in range(bits):
        is_set = second[1 - bit // 64] >> bit % 64 & 1
        product[0] ^= high * is_set
        product[1] ^= low * is_set
        high, low = high << 1 | low >> 63, low << 1 ^ (high >> 63) * REMAINDER
    return product


def _inverse(element: int) -> int:
    """Invert by Euclid's extended algorithm. Only public numbers are inverted, so its timing tells nothing."""
    rest, other_rest, factor, other_factor = element, MODULUS, 1, 0
    while rest != 1:
        if rest.bit_length() < other_rest.bit_length():
            rest, other_rest, factor, other_factor = other_rest, rest, other_factor, factor
        shift = rest.bit_length() - other_rest.bit_length()
        rest ^= other_rest << shift
        factor ^= other_factor << shift
    return factor


def _from_ints(numbers: Iterable[int]) -> Elements:
    return _from_bytes(number.to_bytes(BYTES) for number in numbers)


def _from_bytes(parts: Iterable[bytes]) -> Elements:
    return np.frombuffer(b"".join(parts), ">u8").reshape(-1, 2).T.astype(np.uint64, order="C")


def _to_bytes(elements: Elements) -> list[bytes]:
    return [column.tobytes() for column in elements.T.astype(">u8")]
