"""A file's bytes, unpacked: as UTF-8 text with one kind of line end, or as the cells of Parquet or a workbook."""

import io
import math
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import polars as pl

from fedminimax.config.data_kinds import UNREADABLE, plain_name
from fedminimax.data.sources.unpacking import read_unpacked
from fedminimax.data.tabular import limits
from fedminimax.data.tabular.table import INDEX, CellGrid, Table, written
from fedminimax.errors import InputError, describe
from fedminimax.utils.text import quoted, shown, some

# A few names in a table cannot tell one code page from another, so only the Western ones are ever assumed.
WESTERN = ("cp1252", "iso8859-1")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", *WESTERN)
# Western words have accents one or two at a time, and none has the pairs in which UTF-8 writes them. The last
# bytes are those that cp1252 lacks.
NOT_WESTERN = rb"[\x80-\xff]{4}|\xc3[\xa0-\xbf]|[\x81\x8d\x8f\x90\x9d]"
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
    if found in WESTERN and encoding:
        found = encoding
    elif found in WESTERN and re.search(NOT_WESTERN, data):
        warnings = (f"{name} is read as {found}. If its text is not Western, give --text-encoding.",)
    try:
        data = data if found == "utf-8" else data.decode(found).encode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not {found}. Save it as UTF-8, or name its encoding with --text-encoding."
        ) from None
    data = data.replace(b"\xef\xbb\xbf", b"")  # Joined files keep their byte-order marks.
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\0", b""), warnings


def read_parquet(path: Path, data: bytes) -> Table:
    name = shown(path.name, 80)
    try:
        scan = pl.scan_parquet(io.BytesIO(data))
        limits.check_cells(name, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
        frame = pl.read_parquet(io.BytesIO(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{name} is a damaged Parquet file ({shown(describe(error), 100)}). Save it again.") from None
    columns, unread = {}, []
    for column in frame.get_columns():
        if column.dtype.is_nested() or column.dtype == pl.Binary:
            unread.append(quoted(column.name))
        else:
            columns[INDEX if column.name == "__index_level_0__" else column.name] = _typed(column.alias(""))
    warnings = (f"{name}: ignored {some(unread)}, whose cells hold lists, records or bytes.",) if unread else ()
    return Table(path, columns, np.arange(len(frame)) + 1, has_header=True, warnings=warnings)


def _typed(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    # A float32 or a decimal stands for the digits that it shows: 0.1, and not 0.100000001.
    return column if column.dtype == pl.Float64 or column.dtype.is_integer() else written(column)


def read_workbook(path: Path, data: bytes, wanted: str, whole: bool) -> CellGrid:
    name = shown(path.name, 80)
    _check_archive(path, data)
    try:
        import fastexcel
    except ImportError:
        raise InputError(f'reading {name} needs fastexcel. Run pip install ".[xlsx]", or save it as CSV.') from None
    try:
        book = fastexcel.read_excel(data)
        sheets = [_sheet_named(name, wanted, book.sheet_names)] if wanted else book.sheet_names
        sheet = _sheet_of_data(name, book, sheets, whole) if len(sheets) > 1 else sheets[0]
        cells = _cells(book, sheet)
    except fastexcel.FastExcelError as error:
        raise InputError(f"{name} is a damaged workbook ({shown(describe(error), 100)}). Save it again.") from None
    if cells.is_empty():
        raise InputError(f"{name} has no rows{' on that sheet' if wanted else ''}. Save it again, or change --sheet.")
    limits.check_size(name, *cells.shape)
    choice = (
        f"{name}: read the largest sheet, {quoted(sheet)}, of {some(map(quoted, sheets))}. --sheet chooses another."
    )
    return CellGrid(cells, np.arange(len(cells)) + 1, warnings=(choice,) if len(sheets) > 1 else ())


def _check_archive(path: Path, data: bytes) -> None:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        if not any(member.startswith("xl/") for member in archive.namelist()):
            raise unknown_format(path)
        limits.check_bytes(path, sum(member.file_size for member in archive.infolist()))
        limits.check_sheets(shown(path.name, 80), archive)
    except (zipfile.BadZipFile, RuntimeError, *UNREADABLE):
        raise InputError(f"{shown(path.name, 80)} is cut short or damaged. Save or copy it again.") from None


def _sheet_named(name: str, wanted: str, sheets: list[str]) -> str:
    known = {str(place): sheet for place, sheet in enumerate(sheets, 1)} | {sheet.lower(): sheet for sheet in sheets}
    if wanted.lower() not in known:
        raise InputError(f"{name} has no sheet {quoted(wanted)}. Give --sheet one of: {some(map(shown, sheets), 20)}.")
    return known[wanted.lower()]


def _sheet_of_data(name: str, book: Any, sheets: list[str], whole: bool) -> str:
    """The largest. Beside it there may be empty sheets, and a cover or notes of one column."""
    shapes = {sheet.name: (sheet.height, sheet.width) for sheet in map(book.load_sheet, sheets)}
    largest = max(sheets, key=lambda sheet: math.prod(shapes[sheet]))
    tables = [sheet for sheet, (height, width) in shapes.items() if height and width >= min(2, shapes[largest][1])]
    if whole and len(tables) > 1:
        raise InputError(
            f"{name} has a table on each of the sheets {some(map(quoted, tables))}, and one is read. Name it with "
            "--sheet, or save each as a file of one folder."
        )
    return largest


def _cells(book: Any, sheet: str) -> pl.DataFrame:
    texts, numbers, truths = (
        book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype).to_polars()
        for dtype in ("string", "float", "boolean")
    )
    columns = []
    for text, number, truth in zip(texts, numbers, truths, strict=True):
        # Only a stored number has both a truth value and digits. As text, fastexcel rounds it to nine decimals.
        stored = truth.is_not_null() & text.cast(pl.Float64, strict=False).is_not_null()
        columns.append(written(number).str.strip_suffix(".0").zip_with(stored, text))
    return pl.DataFrame(columns)
