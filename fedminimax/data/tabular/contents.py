"""A file's bytes: unpacked, and as UTF-8 text with one kind of line end."""

import re
from functools import partial
from pathlib import Path

from fedminimax.config.data_kinds import UNREADABLE, plain_name, wide_encoding
from fedminimax.data.sources.unpacking import read_unpacked
from fedminimax.data.tabular import limits
from fedminimax.errors import InputError
from fedminimax.utils.text import shown

OTHER_FORMATS = {
    (".xls", ".ods", ".numbers"): "Save it as .xlsx or CSV.",
    (".zip", ".tar", ".tgz", ".7z", ".rar", ".zst"): "Unpack it, and name the file or folder that it holds.",
    (".npy", ".pt", ".pth", ".pkl", ".h5", ".mat"): "Save the arrays with numpy.savez(path, x=inputs, y=labels).",
    (".json", ".jsonl", ".xml", ".html", ".arff", ".feather", ".arrow", ".pdf"): "Save it as CSV or Parquet.",
}


def unknown_format(path: Path, fix: str = "Save it as one of these.") -> InputError:
    return InputError(
        f"{shown(path.name, 80)} is not a table (CSV, TSV, Parquet, xlsx), a LIBSVM file, a CAN log or an .npz. {fix}"
    )


def unpacked(path: Path) -> bytes:
    for suffixes, fix in OTHER_FORMATS.items():
        if plain_name(path).suffix.lower() in suffixes:
            raise unknown_format(path, fix)
    try:
        return read_unpacked(path, limits.COPIES_OF_TEXT, limits.FIX, partial(limits.check_bytes, path))
    except UNREADABLE as error:
        raise InputError(f"cannot read {path} ({error}). Check its permissions, or copy it again.") from None


def as_utf8(path: Path, data: bytes, encoding: str) -> tuple[bytes, tuple[str, ...]]:
    """The text and any warnings. `encoding` is for a file that is not Unicode."""
    warnings: tuple[str, ...] = ()
    wide = wide_encoding(data[:200])
    if not wide and len(re.findall(rb"[\x00-\x08\x0e-\x19]", data[:4096])) > len(data[:4096]) / 20:
        raise unknown_format(path)
    if wide or not _is_utf8(data):
        # Western words have accents one or two at a time.
        if not (wide or encoding) and re.search(rb"[\x80-\xff]{4}", data):
            warnings = (f"{shown(path.name)} is read as cp1252. If its text is not Western, give --text-encoding.",)
        data = _decoded(path, data, wide or encoding).encode()
    data = data.replace(b"\xef\xbb\xbf", b"").removesuffix(b"\x1a")  # Joined files keep their byte-order marks.
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\0", b""), warnings


def _is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def _decoded(path: Path, data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding or "cp1252")
    except UnicodeDecodeError as error:
        if not encoding:
            return data.decode("latin-1")
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{shown(path.name)}, line {line}: this is not {encoding}. Save it as UTF-8, or change --text-encoding."
        ) from None
