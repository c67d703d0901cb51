"""A file's bytes: unpacked, and as UTF-8 text with one kind of line end."""

import re
from functools import partial
from pathlib import Path

import chardet

from fedminimax.config.data_kinds import UNREADABLE, plain_name
from fedminimax.data.sources.unpacking import read_unpacked
from fedminimax.data.tabular import limits
from fedminimax.errors import InputError
from fedminimax.utils.text import shown

# A few names in a table cannot tell one code page from another, so only the usual one is ever assumed.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Western words have accents one or two at a time, and none has the pairs in which UTF-8 writes them.
NOT_WESTERN = rb"[\x80-\xff]{4}|\xc3[\xa0-\xbf]"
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
    name, data = shown(path.name), data.removesuffix(b"\x1a")  # DOS marks the end so.
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    if not found:
        raise unknown_format(path)
    warnings: tuple[str, ...] = ()
    if found == "cp1252" and encoding:
        found = encoding
    elif found == "cp1252" and re.search(NOT_WESTERN, data):
        warnings = (f"{name} is read as cp1252. If its text is not Western, give --text-encoding.",)
    try:
        data = data if found == "utf-8" else data.decode(found).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not {found}. Save it as UTF-8, or name its encoding with --text-encoding."
        ) from None
    data = data.replace(b"\xef\xbb\xbf", b"")  # Joined files keep their byte-order marks.
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\0", b""), warnings
