"""Reading a CAN log: `timestamp,hex id,length,that many hex bytes,R or T`, a frame a line."""

import io
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from fedminimax.config.data_kinds import UNREADABLE, open_unpacked, wide_encoding
from fedminimax.data.unpacking import open_if_it_fits
from fedminimax.errors import InputError

ID_BITS, MOST_BYTES = 29, 8
BYTES = [f"byte{place}" for place in range(MOST_BYTES)]
CHARACTERS_PER_BLOCK = 1 << 24
EXAMPLE = "1478198377.212592,05f0,2,01,00,R"


class NotALogError(InputError):
    """No line of the file is a frame."""


def read_frames(path: Path, needs_flags: bool = True, keep_text: bool = False) -> pl.DataFrame:
    """The columns `time`, `id`, `length`, `BYTES` (0 past the length) and `injected`; also `cells`, if asked for."""
    blocks: list[pl.DataFrame] = []
    for lines in _numbered_lines(path):
        frames = _parsed(lines)
        if not blocks:
            frames = _without_heading(frames, path)
        _check(frames, path, needs_flags)
        numbers = (pl.col("id").cast(pl.Int32), pl.col("length", *BYTES).cast(pl.UInt8))
        if len(frames):
            blocks.append(frames.select("time", *numbers, "injected", *["cells"] * keep_text))
    if not blocks:
        raise NotALogError(f"{path} is empty. Give a CAN log, with lines such as {EXAMPLE}.")
    return pl.concat(blocks)


def _numbered_lines(path: Path) -> Iterator[pl.DataFrame]:
    """In blocks, because text takes many times the memory of the frames in it."""
    try:
        with open_unpacked(path) as stream:
            encoding = wide_encoding(stream.read(200)) or "utf-8-sig"
        with io.TextIOWrapper(open_if_it_fits(path, 1, "Give a shorter log."), encoding, errors="replace") as file:
            first = 1
            while block := file.read(CHARACTERS_PER_BLOCK) + file.readline():
                lines = pl.Series("text", block.removesuffix("\n").split("\n"))
                yield lines.to_frame().with_row_index("line", first)
                first += len(lines)
    except UNREADABLE as error:
        raise InputError(f"cannot read {path} ({error}). Check the path, or copy the file again.") from None


def _parsed(lines: pl.DataFrame) -> pl.DataFrame:
    """What cannot be read is null."""
    text = pl.col("text")
    if lines["text"].str.contains(r"[^\w.,]|,,|,$").any():
        # A spreadsheet changes the separator and the decimal mark, adds quotes, and pads short frames with empty cells.
        text = text.str.strip_chars()
        text = (
            pl.when(text.str.contains("[;\t]")).then(text.str.replace(r"^(\D*\d+),(\d)", "${1}.${2}")).otherwise(text)
        )
        text = text.str.replace_all(r"""[\s"]*[,;\t][\s",;]*""", ",").str.strip_chars(',"')
    cells, length = pl.col("cells"), pl.col("length")
    flag = cells.list.last()

    def hexadecimal(place: int) -> pl.Expr:
        cell = cells.list.get(place, null_on_oob=True)
        return cell.str.strip_prefix("0x").str.to_integer(base=16, strict=False)

    return (
        lines.lazy()
        .with_columns(cells=text)
        .filter(cells != "")
        .with_columns(cells.str.split(","))
        .with_columns(
            time=cells.list.first().cast(pl.Float64, strict=False),
            id=hexadecimal(1),
            length=hexadecimal(2),
            injected=pl.when(flag.is_in(["R", "T", "r", "t"])).then(flag.is_in(["T", "t"])),
        )
        .with_columns(
            pl.when(length > place).then(hexadecimal(3 + place)).otherwise(0).alias(name)
            for place, name in enumerate(BYTES)
        )
        .collect()
    )


def _without_heading(frames: pl.DataFrame, path: Path) -> pl.DataFrame:
    """Drop a title or a header: first lines that have neither a time nor a flag."""
    is_frame = frames["time"].is_not_null() | frames["injected"].is_not_null()
    if len(frames) and not is_frame.any():
        raise NotALogError(f"{path} is not a CAN log. Give one, with lines such as {EXAMPLE}.")
    return frames.filter(is_frame.cum_sum() > 0)


def _check(frames: pl.DataFrame, path: Path, needs_flags: bool) -> None:
    has_flag = pl.col("injected").is_not_null()
    rules = {
        "does not start with a time in seconds": pl.col("time").is_finite(),
        f"has no hexadecimal identifier of up to {ID_BITS} bits": pl.col("id").is_between(0, 2**ID_BITS - 1),
        f"has no length from 0 to {MOST_BYTES}": pl.col("length").is_between(0, MOST_BYTES),
        "does not end in R or T": has_flag | (not needs_flags),
        "has not as many bytes as its length says": pl.col("cells").list.len() == pl.col("length") + has_flag + 3,
        "has a byte that is not 00 to ff": pl.all_horizontal(pl.col(BYTES).is_between(0, 255)),
    }
    fault = pl.coalesce(pl.when(~holds.fill_null(False)).then(pl.lit(name)) for name, holds in rules.items())
    faulty = frames.select("line", "text", fault=fault).drop_nulls("fault")
    if len(faulty):
        line, text, reason = faulty.row(0)
        raise InputError(f"{path}, line {line:,}: {text[:80]!r} {reason}. Remove it, or write it like {EXAMPLE}.")
