"""What kind of data `--dataset` names. The kind chooses the reader, the recipes and the settings that apply."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path

from fedminimax.config.catalog import DATASETS, SOURCES

# These kinds are told by what a file or folder holds, and the others by a file's suffix.
NO_SUFFIXES = ("named", "code", "images", "can", "table")
# What a run's settings call data that lies at real sites, and its kind.
AT_SITES = {f"{kind}-at-sites": kind for kind in SOURCES.names}
# Likewise, rows that were given from Python.
GIVEN_AS_OBJECTS = {"memory:rows": "code", "memory:frame": "table"}

PACKED_SUFFIXES = (".gz", ".bz2", ".xz")
TABLE_SUFFIXES = (
    *(".csv", ".tsv", ".tab", ".psv", ".txt", ".data", ".dat"),
    *(".parquet", ".pq", ".xlsx", ".xlsm", ".arff"),
)
LIBSVM_SUFFIXES = (".libsvm", ".svm", ".svmlight")
DICOM_SUFFIXES = (".dcm", ".dicom")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
    *DICOM_SUFFIXES,
)
UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError)

NOT_DATA = re.compile(r"(read[-_ ]?me|licen[cs]e|notes?|changelog|citation|codebook|requirements)(?![a-z])", re.I)
# Also as a spreadsheet or pandas has rewritten its numbers, or it would pass for a table.
CAN_FRAME = re.compile(r"[\d.]+(?:e\+?\d+)?,[0-9a-fx.+]{1,10},([0-8])(?:\.0)?((?:,[0-9a-fx.]{1,4})*),[RT],*", re.I)
LIBSVM_ROW = re.compile(r"(([^\s:;,]+|[\d,]+) +|[-+.\d]+\t)?(qid:\d+\s+)?(\d+:[-+.\de]+\s*)(\s\d+:[-+.\de]+\s*)*", re.I)
HEAD_BYTES = 16_384


def kind_of(dataset: str) -> str:
    """A name in `SOURCES`. The table reader says what is wrong with any other file."""
    if dataset in DATASETS:
        return "named"
    if kind := (AT_SITES | GIVEN_AS_OBJECTS).get(dataset):
        return kind
    path = Path(dataset)
    try:
        if not path.exists() and ":" in path.name:
            return "code"
        return _kind_of_folder(path) if path.is_dir() else _kind_of_file(path)
    except (*UNREADABLE, ValueError):
        return "table"


def is_frame(value: object) -> bool:
    """Whether it is a data frame of pandas or polars, neither of which need be imported to tell."""
    return any(kind.__name__ in ("DataFrame", "LazyFrame") for kind in type(value).__mro__)


def holds_frames(value: object) -> bool:
    """Whether it is a data frame, one with its labels beside it, or several of those."""
    if isinstance(value, Mapping) and "x" not in value:
        value = list(value.values())
    return holds_frames(value[0]) if isinstance(value, list | tuple) and value else is_frame(value)


def kind_by_suffix(path: Path) -> str | None:
    kind = path.suffix.lower().removeprefix(".")
    return kind if kind in SOURCES.names and kind not in NO_SUFFIXES else None


def plain_name(path: Path) -> Path:
    """The file's name without the suffix of its compression."""
    return Path(path.stem if path.suffix.lower() in PACKED_SUFFIXES else path.name)


def is_table_name(path: Path) -> bool:
    """Whether a file in a folder is named like a table, and not like a README or Excel's lock file."""
    suffix = plain_name(path).suffix.lower()
    is_prose = suffix == ".txt" and NOT_DATA.match(path.name)
    return suffix in TABLE_SUFFIXES and not is_prose and not path.name.startswith((".", "~$"))


def is_arff_name(path: Path) -> bool:
    return plain_name(path).suffix.lower() == ".arff"


def open_unpacked(path: Path) -> io.BufferedIOBase:
    """Goes by the first bytes, since browsers unpack downloads and keep their names."""
    with path.open("rb") as file:
        start = file.read(10)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if start.startswith(b"BZh") and start.endswith(b"1AY&SY"):
        return bz2.open(path)
    return lzma.open(path) if start.startswith(b"\xfd7zXZ") else path.open("rb")


def _kind_of_folder(folder: Path) -> str:
    entries = _some_entries(folder)
    tables = sorted(path for path in entries if is_table_name(path))
    # A plot or two may lie beside the sites' tables.
    if sum(map(_is_image, entries)) >= len(tables) or any(_holds_images(entry, 3) for entry in entries):
        return "images"
    return "can" if any(_kind_of_file(path) == "can" for path in tables[:8]) else "table"


def _some_entries(folder: Path) -> list[Path]:
    """Listing all of a large image folder would take seconds."""
    with os.scandir(folder) as entries:
        return [Path(entry) for entry in islice(entries, 200) if not entry.name.startswith((".", "__"))]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _holds_images(path: Path, depth: int) -> bool:
    entries = _some_entries(path) if depth and path.is_dir() and os.access(path, os.R_OK) else []
    return any(map(_is_image, entries)) or any(_holds_images(entry, depth - 1) for entry in entries[:10])


def _kind_of_file(path: Path) -> str:
    if kind := kind_by_suffix(path):
        return kind
    if plain_name(path).suffix.lower() in LIBSVM_SUFFIXES:
        return "libsvm"
    if not path.is_file():
        return "table"
    with open_unpacked(path) as file:
        return _kind_of_head(file.read(HEAD_BYTES))


@lru_cache(maxsize=16)  # Each setting that depends on the data asks again.
def _kind_of_head(head: bytes) -> str:
    lines = _first_lines(head)
    if sum(map(_is_can_frame, lines)) > len(lines) / 2:
        return "can"
    # A row of zeros is a label alone.
    rows = [row for line in lines if len((row := line.partition("#")[0].strip()).split()) > 1]
    return "libsvm" if sum(bool(LIBSVM_ROW.fullmatch(row)) for row in rows) > len(rows) / 2 else "table"


def _first_lines(head: bytes) -> list[str]:
    text = head.decode(json.detect_encoding(head), "replace")
    if len(head) == HEAD_BYTES:
        text = text.rpartition(" " if "\n" not in text else "\n")[0]
    return [line.strip() for line in text.splitlines() if line.strip()][:20]


def _is_can_frame(line: str) -> bool:
    line = re.sub(r"^(\d+),(?=[\dEe+]+[;\t])", r"\1.", line)  # A decimal comma in the timestamp.
    frame = CAN_FRAME.fullmatch(re.sub(r'[,;\t"\s]+', ",", line).strip(","))
    return frame is not None and int(frame[1]) == frame[2].count(",")
