"""What a PNG file says about where it came from."""

import struct
import zlib
from pathlib import Path

from fedminimax.utils.outputs import head

# The signature and the IHDR chunk, with which every PNG begins.
HEADER_BYTES = 33
SIZE = slice(16, 24)


def signed(png: bytes, command: str) -> bytes:
    return png[:HEADER_BYTES] + _signature(command) + png[HEADER_BYTES:]


def is_signed(path: Path, command: str) -> bool:
    return head(path)[HEADER_BYTES:].startswith(_signature(command))


def is_chart(path: Path, size: tuple[int, int] | None = None) -> bool:
    """Whether it is as Matplotlib saves them, with this width and height."""
    start = head(path)
    return b"tEXtSoftware\0Matplotlib" in start and (not size or start[SIZE] == struct.pack(">II", *size))


def _signature(command: str) -> bytes:
    text = f"Source\0fedminimax {command}".encode()
    return struct.pack(">I", len(text)) + b"tEXt" + text + struct.pack(">I", zlib.crc32(b"tEXt" + text))
