"""From delimited text to a grid of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import polars as pl

from fedminimax.config.settings import DELIMITERS
from fedminimax.config.spellings import name_key
from fedminimax.data.specs import Reading
from fedminimax.data.tabular.limits import check_cells
from fedminimax.data.tabular.table import CellGrid
from fedminimax.errors import InputError
from fedminimax.utils.text import quoted

# A row's first line, and its fields.
Record = tuple[int, list[str]]

SAMPLE_ROWS = 200
CELLS_PER_BLOCK = 500_000
NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*\s*")
# As databases draw it under a header.
RULE = re.compile(r"[+|]?[-=_]{3}[-=_+| ]*")
csv.field_size_limit(max(csv.field_size_limit(), 1 << 24))


def read_delimited(name: str, text: bytes, reading: Reading) -> CellGrid:
    delimiter = reading.delimiter
    if stated := re.match(rb'"?sep=([\t;,| ])"?[;,]*(?=\n)', text, re.IGNORECASE):
        text = text[stated.end() :]
        delimiter = next(known for known, mark in DELIMITERS.items() if mark == stated[1].decode())
    if reading.header.isdigit():
        above = int(reading.header) - 1
        text = b"\n" * min(above, len(text)) + b"".join(text.split(b"\n", above)[above:])
    if delimiter == "auto":
        delimiter = _likeliest_delimiter(name, text, reading)
    mark = DELIMITERS[delimiter]
    head = list(islice(_records(name, text, mark), SAMPLE_ROWS))
    if not head:
        other_fix = ", or lower --header" if reading.header.isdigit() else ""
        raise InputError(f"{name} has no rows. Export it again{other_fix}.")
    width = _commonest_width(head)[0]
    check_cells(name, text.count(b"\n"), width)
    start = next(place for place, (_, fields) in enumerate(head) if _fits(fields, width))
    header = _short_header(name, head, start, width)
    titles = head[: start - len(header)]
    warnings = [f"{name}: passed over the lines above line {head[len(titles)][0]}."] if titles else []
    first_line = head[start][0]
    body = text.split(b"\n", first_line - 1)[-1]
    blocks = [_regular_rows(body, mark, width, first_line)]
    if blocks[0].is_empty():
        blocks = list(_any_rows(name, _records(name, body, mark, first_line), width, warnings))
    rows = pl.concat([_frame(header, width), *blocks] if header else blocks)
    return CellGrid(rows.drop("line"), rows["line"].to_numpy(), delimiter, tuple(warnings))


def _records(name: str, text: bytes, mark: str, first_line: int = 1) -> Iterator[Record]:
    """The rows that are neither blank nor ruled."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for raw in io.TextIOWrapper(io.BytesIO(text), encoding="utf-8", newline="\n"):
            taken.append(raw.strip() + "\n" if mark == " " else raw)
            yield taken[-1]

    line = first_line
    try:
        for fields in csv.reader(lines(), delimiter=mark, skipinitialspace=True):
            # A stray quote swallows the rows below it, so a row of several lines must be quoted by the rules.
            if len(taken) > 1:
                row = re.sub(f'" +(?=[{mark}\n])', '"', "".join(taken))
                next(csv.reader([row], delimiter=mark, skipinitialspace=True, strict=True))
            if "".join(fields).strip() and not (len(fields) == 1 and RULE.fullmatch(fields[0])):
                yield line, fields
            line += len(taken)
            taken.clear()
    except csv.Error:
        raise InputError(f'{name}, line {line}: a quote (") is opened and not closed. Close or remove it.') from None


def _commonest_width(records: list[Record]) -> tuple[int, int]:
    """The usual number of fields, and how many rows have it. Lines of one field are titles, if there are others."""
    counts = Counter(len(fields) for _, fields in records if len(fields) > 1)
    return max(counts.items(), key=lambda item: item[::-1], default=(1, 0))


def _likeliest_delimiter(name: str, text: bytes, reading: Reading) -> str:
    if name_key(text[:200].partition(b"\n")[0].decode(errors="replace").strip('"')) in reading.known_names:
        return "tab"  # There is one column, and any commas are its own.
    scores = {}
    for delimiter, mark in DELIMITERS.items():
        try:
            head = list(islice(_records(name, text, mark), SAMPLE_ROWS))
        except InputError:
            scores[delimiter] = 0.3
            continue
        share = _commonest_width(head)[1] / max(1, len(head))
        # Spaces are also found within cells, so any other delimiter that serves comes first.
        scores[delimiter] = share if delimiter != "space" else 0.25 * (share > 0.8)
    # The first wins a tie, as between the semicolons and the decimal commas of a file with no header.
    return max(scores, key=scores.__getitem__)


def _fits(fields: list[str], width: int) -> bool:
    return len(fields) >= width and not "".join(fields[width:]).strip()


def _short_header(name: str, head: list[Record], start: int, width: int) -> list[Record]:
    """The row above the first full one, if it is a header that lacks a name."""
    if not start or len(head[start - 1][1]) == 1:
        return []
    (line, fields), rows = head[start - 1], [fields for _, fields in head[start:] if len(fields) == width]
    if len(fields) == width - 1 and not any(row[-1].strip() for row in rows):
        return [(line, [*fields, ""])]  # Only the rows below end in a delimiter.
    if fields[0].startswith("#") or not any(map(NUMBER.fullmatch, head[start][1])):
        return []
    if len(fields) == width - 1 and len({row[0] for row in rows}) == len(rows) > 4:
        return [(line, ["", *fields])]  # R gives its row names no heading.
    raise _ragged(name, (line, fields), width)


def _regular_rows(text: bytes, mark: str, width: int, first_line: int) -> pl.DataFrame:
    """The fast way, for text with one whole row on each line. Other text gives no rows.

    Polars fills short rows in silence and refuses stray quotes, so the lines are checked first.
    """
    lines = lines_of(text)
    filled, regular = lines != "", mark != " " and width > 1
    if regular and b'"' in text:
        field = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
        regular = lines.str.contains(f"^{field}(?:[{mark}]{field})*$").all()
        lines = lines.str.replace_all('"[^"]*"', "")
    if not regular or not ((lines.str.count_matches(mark, literal=True) == width - 1) | ~filled).all():
        return pl.DataFrame()
    rows = pl.read_csv(text, has_header=False, separator=mark, schema=_schema(width))
    return rows.with_columns(line=np.arange(len(rows)) + first_line)


def lines_of(text: bytes) -> pl.Series:
    """`text` holds no NUL."""
    rows = pl.read_csv(b"line\n" + text, separator="\0", quote_char=None, infer_schema=False)
    return rows.to_series().fill_null("")


def _any_rows(name: str, records: Iterator[Record], width: int, warnings: list[str]) -> Iterator[pl.DataFrame]:
    footer: list[Record] = []
    while block := list(islice(records, CELLS_PER_BLOCK // width)):
        rows = []
        for line, fields in block:
            if _fits(fields, width) and not footer:
                rows.append((line, fields[:width]))
            elif len(fields) == 1 and len(footer) < 10:
                footer.append((line, fields))
            else:
                raise _ragged(name, footer[0] if footer else (line, fields), width)
        if rows:
            yield _frame(rows, width)
    if footer:
        warnings.append(f"{name}: passed over the text from line {footer[0][0]} on, {quoted(footer[0][1][0])}.")


def _frame(records: list[Record], width: int) -> pl.DataFrame:
    lines, rows = zip(*records, strict=True)
    cells = pl.DataFrame(dict(zip(_schema(width), zip(*rows, strict=True), strict=True)), schema=_schema(width))
    return cells.with_columns(line=np.array(lines))


def _schema(width: int) -> dict[str, type[pl.String]]:
    return {f"column_{place + 1}": pl.String for place in range(width)}


def _ragged(name: str, record: Record, width: int) -> InputError:
    line, fields = record
    return InputError(
        f"{name}, line {line}: expected {width} fields as in other rows, and found {len(fields)}. "
        "Mend the line, quote cells that hold the delimiter, or give --delimiter or --header."
    )
