"""How large a table may be. Every rank holds all of it in memory.

Polars and the workbook reader abort the process when memory runs out, so sizes are checked before they start.
"""

import re
import zipfile
from pathlib import Path

from fedminimax.errors import InputError
from fedminimax.utils.capacity import check_memory, free_memory
from fedminimax.utils.text import in_bytes

MOST_BYTES = 4 << 30
MOST_COLUMNS = 50_000
MOST_VALUES = 2_000_000_000
MOST_CATEGORIES = 100
MOST_CLASSES = 1000
MOST_GENERATED_COLUMNS = 200

# The least that reading takes: copies of the file's text, and bytes for a cell of text and for an encoded value.
COPIES_OF_TEXT, CELL_BYTES, VALUE_BYTES = 3, 32, 4
FIX = "Keep fewer rows or columns, or get more memory."
# In a worksheet's XML: its last column and row, formatting included, and those of a cell that holds something.
DIMENSION = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')
FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</c>)')


def check_bytes(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"{path} holds {in_bytes(size)} or more, which is above the limit of {MOST_BYTES:,} bytes. Keep fewer rows."
        )


def check_size(name: str, rows: int, columns: int, bytes_each: int = VALUE_BYTES) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{name} has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Keep fewer of them.")
    if rows * columns > MOST_VALUES:
        raise InputError(
            f"{name} comes to {rows:,} rows of {columns:,} values, and the limit is {MOST_VALUES:,} values. "
            "Keep fewer rows or columns."
        )
    check_memory(f"{name}, with {rows:,} rows of {columns:,} values,", rows * columns * bytes_each, FIX)


def check_cells(name: str, rows: int, columns: int) -> None:
    check_size(name, rows, columns, CELL_BYTES)


def check_sheets(name: str, workbook: zipfile.ZipFile) -> None:
    """A sheet is read as a full grid, so one stray cell in a far corner can make a small file need terabytes."""
    check_memory(f"unpacking {name}", sum(member.file_size for member in workbook.infolist()), FIX)
    for member in workbook.namelist():
        if re.fullmatch(r"xl/worksheets/[^/]+\.xml", member):
            with workbook.open(member) as sheet:
                corner = DIMENSION.search(start := sheet.read(4096))
                if not corner or _column_number(corner[1]) * int(corner[2]) * CELL_BYTES <= free_memory():
                    continue
                rows = columns = 0
                for cell in FILLED_CELL.finditer(start + sheet.read()):
                    rows, columns = max(rows, int(cell[2])), max(columns, _column_number(cell[1]))
            work = f"{name}, whose cells reach row {rows:,} and column {columns:,},"
            check_memory(work, rows * columns * CELL_BYTES, "Delete any stray cells, or keep fewer rows or columns.")


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
