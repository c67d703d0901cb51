"""Sums of dictionaries whose keys nobody knows beforehand, such as a column's categories.

Each site adds its entries into a few cells each of an invertible Bloom lookup table (Goodrich and Mitzenmacher, 2011).
The tables add up, and their sum gives every key, its summed values, and the number of sites that have it.
"""

import hashlib
import json
from collections.abc import Sequence

from fedminimax.utils.entries import VALUES, Entries, Key

# An entry lies in one cell of each of so many parts of the table.
PARTS = 4
BYTES_IN_A_NUMBER = 44


class TooSmallError(Exception):
    """Its argument is the field of `pb.Sum` that must grow."""


def size(cells: int, key_numbers: int) -> int:
    return cells and 1 + cells * (2 + key_numbers + VALUES)


def table(entries: Entries, cells: int, key_numbers: int) -> list[int]:
    """First the count of keys that are too long. Then each cell's count, checksum, key and values."""
    numbers = [0] * size(cells, key_numbers)
    for key, values in entries.items():
        if len(text := json.dumps(key).encode()) > key_numbers * BYTES_IN_A_NUMBER:
            numbers[0] += 1
            continue
        starts = range(0, key_numbers * BYTES_IN_A_NUMBER, BYTES_IN_A_NUMBER)
        pieces = [int.from_bytes(text[start : start + BYTES_IN_A_NUMBER], "little") for start in starts]
        checksum, places = _hashed(text, cells)
        for place in places:
            for offset, number in enumerate((1, checksum, *pieces, *values), 1 + place * (2 + key_numbers + VALUES)):
                numbers[offset] += number
    return numbers


def entries_in(numbers: Sequence[int], cells: int, key_numbers: int) -> dict[Key, list[int]]:
    """Take out the entry of each cell that holds only one, which frees others in turn."""
    if not cells:
        return {}
    if numbers[0]:
        raise TooSmallError("key_numbers")
    width = 2 + key_numbers + VALUES
    rows = [list(numbers[start : start + width]) for start in range(1, len(numbers), width)]
    entries, waiting = {}, list(range(cells))
    while waiting:
        count, checksums, *rest = row = rows[waiting.pop()]
        pieces = rest[:key_numbers]
        if count <= 0 or any(each % count or not 0 <= each // count < 256**BYTES_IN_A_NUMBER for each in pieces):
            continue
        text = b"".join((each // count).to_bytes(BYTES_IN_A_NUMBER, "little") for each in pieces).rstrip(b"\0")
        checksum, places = _hashed(text, cells)
        if checksums == count * checksum and text not in entries:
            entries[text] = rest[key_numbers:]
            for place in places:
                rows[place] = [held - own for held, own in zip(rows[place], row, strict=True)]
            waiting += places
    if any(map(any, rows)):
        raise TooSmallError("cells")
    return {tuple(json.loads(text)): entries[text] for text in sorted(entries)}


def _hashed(text: bytes, cells: int) -> tuple[int, list[int]]:
    whole, part = hashlib.sha256(text).digest(), cells // PARTS
    places = [n * part + int.from_bytes(whole[4 * n : 4 * n + 4]) % part for n in range(PARTS)]
    return int.from_bytes(whole[4 * PARTS :]), places
