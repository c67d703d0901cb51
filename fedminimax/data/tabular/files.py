"""From a file or a folder to tables of cells. A file is delimited text, ARFF, Parquet or a workbook, packed or not."""

import io
import math
import re
import zipfile
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import polars as pl

from fedminimax.config.data_kinds import UNREADABLE, is_arff_name, is_table_name, plain_name
from fedminimax.data.images.files import entries
from fedminimax.data.sources.unpacking import read_unpacked
from fedminimax.data.specs import Reading
from fedminimax.data.tabular import limits
from fedminimax.data.tabular.arff import read_arff
from fedminimax.data.tabular.delimited import read_delimited
from fedminimax.data.tabular.header import SAMPLE_ROWS, Top, remarks, repeats_of, rules
from fedminimax.data.tabular.table import INDEX, CellGrid, Table, written
from fedminimax.errors import InputError, describe
from fedminimax.utils.requirements import check_versions
from fedminimax.utils.text import quoted, shown, some

# A few names in a table cannot tell one code page from another, so a Western one is assumed, and that is said.
WESTERN = ("cp1252", "iso8859-1")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", *WESTERN)
ASCII = bytes(range(128))
ARFF_START = re.compile(rb"(?:\s*%.*\n)*+\s*@relation\s", re.IGNORECASE)
OTHER_FORMATS = {
    (".xls", ".ods", ".numbers"): "Save it as .xlsx or CSV.",
    (".zip", ".tar", ".tgz", ".7z", ".rar", ".zst"): "Unpack it, and name the file or folder that it holds.",
    (".npy", ".pt", ".pth", ".pkl", ".h5", ".mat"): "Save the arrays with numpy.savez(path, x=inputs, y=labels).",
    (".json", ".jsonl", ".xml", ".html", ".feather", ".arrow", ".pdf"): "Save it as CSV or Parquet.",
}


def read_tables(path: Path, reading: Reading) -> list[Table]:
    """The file, or the folder's tables in the order of their names."""
    if not path.is_dir():
        return [_read_file(path, reading)]
    is_table = {entry: entry.is_file() and is_table_name(entry) for entry in entries(path)}
    if reading.cell_rules == 1:
        is_table |= dict.fromkeys(filter(is_arff_name, is_table), False)
    tables = [_read_file(entry, reading) for entry in is_table if is_table[entry]]
    if not tables:
        raise InputError(f"{path} holds no tables. Name a file, or a folder of CSV, TSV, ARFF, Parquet or xlsx files.")
    if strays := [shown(entry.name) for entry in is_table if not is_table[entry]]:
        warning = f"{shown(path.name)}: ignored what is not a table: {some(strays)}."
        tables[0] = replace(tables[0], warnings=(warning, *tables[0].warnings))
    return tables


def short_names(paths: list[Path]) -> list[str]:
    """The files' names without the words that they all start or end with, unless only a number would be left."""
    stems = [plain_name(path).stem for path in paths]
    if len(set(stems)) < len(stems):
        return [shown(path.name, 255) for path in paths]
    parts = [re.findall(r"[^._\- ]+|[._\- ]+", stem) for stem in stems]
    start, end = (_shared_start([part[::way] for part in parts]) for way in (1, -1))
    short = ["".join(part[start : len(part) - end]).strip("._- ") for part in parts]
    serves = len(set(short)) == len(short) and all(len(name) > 1 and not name.isdigit() for name in short)
    return [shown(name, 255) for name in (short if serves else stems)]


def _shared_start(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _read_file(path: Path, reading: Reading) -> Table:
    data = unpacked(path)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data[:1000]):
        table = read_parquet(path, data)
    elif data.startswith(b"PK\3\4"):
        sheet = reading.sheet or _remembered(reading, "sheet")
        table = _table(path, read_workbook(path, data, sheet, reading.whole_files), reading)
    else:
        data, warnings = as_utf8(path, data, reading.text_encoding or _remembered(reading, "text_encoding"))
        if _is_arff(path, data, reading):
            return read_arff(path, data.decode(), warnings)
        grid = read_delimited(shown(path.name, 80), data, reading)
        table = _table(path, replace(grid, warnings=warnings + grid.warnings), reading)
    if not len(table):
        raise InputError(f"{table.name} has column names and no rows. Export it again, or give --header none.")
    return table


def _is_arff(path: Path, text: bytes, reading: Reading) -> bool:
    """KEEL names its files .dat, so the first lines count too, unless a flag says that the text is delimited."""
    may_be_arff = reading.cell_rules > 1 and reading.header == reading.delimiter == "auto"
    return is_arff_name(path) or (may_be_arff and ARFF_START.match(text) is not None)


def _remembered(reading: Reading, setting: str) -> str:
    return reading.remembered.get(setting, "")


def _table(path: Path, grid: CellGrid, reading: Reading) -> Table:
    name, warnings = shown(path.name, 80), list(grid.warnings)
    stripped = pl.all().str.strip_chars()
    cells = grid.cells.select(pl.when(stripped != "").then(stripped))
    kept = np.logical_or.reduce([column.is_not_null().to_numpy() for column in cells])
    kept &= grid.lines >= (int(reading.header) if reading.header.isdigit() else 0)
    cells, lines = cells.filter(kept), grid.lines[kept]
    if (is_rule := rules(cells, reading.known_values)).any():
        warnings.append(f"{name}: passed over line {some(map(str, lines[is_rule]))}, taken for a ruled line.")
        cells, lines = cells.filter(~is_rule), lines[~is_rule]
    if cells.is_empty():
        raise InputError(f"{name} has no rows. Export it again, or change --header.")
    header, start = Top(name, cells, lines[:SAMPLE_ROWS].tolist(), reading).layout()
    if passed := [str(lines[row]) for row in range(start) if row != header]:
        warnings.append(f"{name}: passed over line {some(passed)}, taken for a title or units. See --header.")
    kept = np.arange(len(cells)) >= start
    if header is not None:
        kept &= ~repeats_of(cells, header)
    names, cells, lines = None if header is None else cells.row(header), cells.filter(kept), lines[kept]
    if (is_remark := remarks(cells, reading.known_values)).any():
        word = next(filter(None, cells.row(int(is_remark.argmax()))))
        first, *more = map(str, lines[is_remark])
        likewise = f" Likewise line {some(more)}." if more else ""
        warnings.append(f"{name}: passed over line {first}, which starts with {quoted(word)}.{likewise}")
        cells, lines = cells.filter(~is_remark), lines[~is_remark]
    named = _named([column.alias("") for column in cells], names)
    return Table(path, named, lines, header is not None, grid.delimiter, tuple(warnings))


def _named(columns: list[pl.Series], header: tuple[str | None, ...] | None) -> dict[str, pl.Series]:
    named: dict[str, pl.Series] = {}
    for place, column in enumerate(columns):
        name = " ".join((header[place] or "").split()) if header else ""
        if header and not name and column.null_count() == len(column):
            continue
        if header and not place and name in ("", "Unnamed: 0") and _labels_rows(column):
            name = INDEX
        name = unique = name or f"column {place + 1}"
        copies = 1
        while unique in named:
            copies += 1
            unique = f"{name} ({copies})"
        named[unique] = column
    return named


def _labels_rows(column: pl.Series) -> bool:
    return column.n_unique() > len(column) / 2 and not column.str.contains(r"^-?\d*[.,]\d+$").any()


def unknown_format(path: Path, fix: str = "Save it as one of these.") -> InputError:
    return InputError(
        f"{shown(path.name, 80)} is not a table (CSV, TSV, ARFF, Parquet, xlsx), a LIBSVM file, a CAN log or an "
        f".npz. {fix}"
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
    elif found in WESTERN and not data.isascii():
        letters = bytes(dict.fromkeys(data.translate(None, ASCII))).decode(found, "replace")
        warnings = (
            f"{name} does not say which code page it is in, and is read as {found}, which gives it the characters "
            f"{quoted(letters)}. If those are wrong, give --text-encoding, as in cp1250 for Central European text.",
        )
    try:
        data = data if found == "utf-8" and data.isascii() else data.decode(found).encode()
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
    return typed_table(path, frame)


def typed_table(path: Path, frame: pl.DataFrame) -> Table:
    name, columns, unread = shown(path.name, 80), {}, []
    for column in frame.get_columns():
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            unread.append(quoted(column.name))
        else:
            columns[INDEX if column.name == "__index_level_0__" else column.name] = _typed(column.alias(""))
    warnings = (f"{name}: ignored {some(unread)}, whose cells hold lists, records or bytes.",) if unread else ()
    return Table(path, columns, np.arange(len(frame)) + 1, has_header=True, warnings=warnings)


def _typed(column: pl.Series) -> pl.Series:
    # A float32 or a decimal stands for the digits that it shows: 0.1, and not 0.100000001.
    return column if column.dtype in (pl.Float64, pl.Duration) or column.dtype.is_integer() else written(column)


def read_workbook(path: Path, data: bytes, wanted: str, whole: bool) -> CellGrid:
    name = shown(path.name, 80)
    _check_archive(path, data)
    check_versions("xlsx")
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
