"""CAN logs as a dataset. A sample is a window of consecutive frames, and an attack if any of them was injected."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from fedminimax.config.data_kinds import UNREADABLE, open_unpacked
from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.images.files import entries
from fedminimax.data.schema import Layout
from fedminimax.data.source import ArraySource, Encoding, Inputs, NewRows
from fedminimax.data.sources.unpacking import open_if_it_fits
from fedminimax.data.specs import DataSpec
from fedminimax.data.splitting import by_role, roles
from fedminimax.errors import InputError
from fedminimax.utils.text import counted, some

ID_BITS, MOST_BYTES = 29, 8
BYTES = [f"byte{place}" for place in range(MOST_BYTES)]
CHARACTERS_PER_BLOCK = 1 << 24
EXAMPLE = "1478198377.212592,05f0,2,01,00,R"


class NotALogError(InputError):
    """No line of the file is a frame."""


def read_frames(path: Path, to_predict: bool = False) -> pl.DataFrame:
    """The columns `time`, `id`, `length`, `BYTES` (0 past the length) and `injected`; to predict on, also `cells`."""
    blocks: list[pl.DataFrame] = []
    for lines in _numbered_lines(path):
        frames = _parsed(lines)
        if not blocks:
            frames = _without_heading(frames, path)
        _check(frames, path, needs_flags=not to_predict)
        numbers = (pl.col("id").cast(pl.Int32), pl.col("length", *BYTES).cast(pl.UInt8))
        if len(frames):
            blocks.append(frames.select("time", *numbers, pl.col(["injected", "cells"] if to_predict else "injected")))
    if not blocks:
        raise NotALogError(f"{path} is empty. Give a CAN log, with lines such as {EXAMPLE}.")
    return pl.concat(blocks)


def _numbered_lines(path: Path) -> Iterator[pl.DataFrame]:
    """In blocks, because text takes many times the memory of the frames in it."""
    try:
        with open_unpacked(path) as stream:
            encoding = json.detect_encoding(stream.read(4))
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


CLASSES = ("normal", "attack")
# Attacks come in bursts and stop long before a log ends, so one cut in time could leave the test set without any.
BLOCKS = 200
WINDOWS_PER_PASS = 4096


class CanSource(ArraySource):
    splits_itself = True  # A log is cut by time.

    @classmethod
    def read(cls, spec: DataSpec) -> Dataset:
        logs, warnings = read_logs(Path(spec.dataset))
        size = spec.window
        counts = {path: len(frames) // size for path, frames in logs.items()}
        if not any(counts.values()):
            raise InputError(
                f"{spec.dataset} has only {max(map(len, logs.values())):,} consecutive frames, and a sample takes "
                f"{size}. Give a longer log, or lower --window."
            )
        warnings += [f"{path.name} is left out: it is shorter than --window." for path in logs if not counts[path]]
        whole = pl.concat(frames.head(counts[path] * size) for path, frames in logs.items())
        labels = whole["injected"].to_numpy().reshape(-1, size).max(1).astype(np.int64)
        if labels.min() == labels.max():
            fix = "Lower --window, or add normal traffic" if labels[0] else "Add a log that has frames flagged T"
            raise InputError(f"every window of {size} frames in {spec.dataset} is {CLASSES[labels[0]]}. {fix}.")

        blocks = np.arange(len(labels)) // max(1, len(labels) // BLOCKS)
        samples = Samples(windows_of(whole, size), torch.from_numpy(labels))
        train, validation, test = by_role(samples, roles(spec.split, labels, None, blocks))
        description = (
            f"{sum(map(len, logs.values())):,} CAN frames in {counted(len(logs), 'log')}: "
            f"{len(labels):,} windows of {size}, {labels.mean():.1%} of them attacks, "
            f"split in {blocks[-1] + 1} blocks of time"
        )
        return Dataset(train, test, CLASSES, validation, False, cls._encoding(spec), description, tuple(warnings))

    @classmethod
    def new_rows(cls, new: NewRows) -> Inputs:
        """A row for each frame, scored by its window. Frames after the last whole one get one that ends the log."""
        if new.labelled:
            raise InputError(
                "evaluate reads tables, images and arrays, not CAN logs. `fedminimax predict` scores their frames."
            )
        path, size = new.path, new.shape[-1]
        logs, warnings = read_logs(path, to_predict=True)
        cells, length = pl.col("cells").list, pl.col("length").cast(pl.Int64)
        columns = {"timestamp": cells.get(0), "id": cells.get(1), "length": cells.get(2)}
        columns |= {"data": cells.slice(3, length).list.join(" "), "flag": cells.get(3 + length, null_on_oob=True)}
        tables, windows, count = [], [], 0
        for file, frames in logs.items():
            if len(frames) < size:
                raise InputError(f"{file} has {len(frames)} frames, and the model reads {size} at a time. Add frames.")
            left_over = len(frames) % size
            windows += [frames.head(len(frames) - left_over), frames.tail(size * bool(left_over))]
            name = [pl.lit(file.name).alias("file")] if path.is_dir() else []
            tables.append(frames.select(*name, **columns, window=count + pl.int_range(pl.len()) // size))
            count += len(frames) // size + bool(left_over)
        table, values = pl.concat(tables), windows_of(pl.concat(windows).drop("cells"), size)
        return Inputs(table, values, warnings, samples=table["window"].to_numpy())

    @classmethod
    def planned(cls, spec: DataSpec, layout: Layout, *_: object) -> tuple[Encoding, tuple[int, ...]]:
        return cls._encoding(spec), tuple(layout.shape)

    @classmethod
    def _encoding(cls, spec: DataSpec) -> Encoding:
        return {"kind": "can", "format": cls.format, "window": spec.window}


def read_logs(path: Path, to_predict: bool = False) -> tuple[dict[Path, pl.DataFrame], list[str]]:
    """The frames of a log, or of each log in a folder, and any warnings."""
    logs, ignored = {}, []
    for file in [file for file in entries(path) if file.is_file()] if path.is_dir() else [path]:
        try:
            logs[file] = read_frames(file, to_predict)
        except NotALogError:
            if file == path:
                raise
            ignored.append(file.name)
    if not logs:
        raise InputError(f"{path} holds no CAN log. Name a log, or the folder that the logs lie in.")
    warnings = [f"{path}: ignored files that are not CAN logs: {some(ignored, 3)}."] if ignored else []
    warnings += [
        f"{file.name}: time runs backwards at {steps:,} frames. Windows follow the order of the lines."
        for file, frames in logs.items()
        if (steps := (frames["time"].diff() < 0).sum())
    ]
    return logs, warnings


def windows_of(frames: pl.DataFrame, size: int) -> Tensor:
    """Every `size` frames as one sample. `frames` holds whole windows only."""
    windows = torch.empty((len(frames) // size, ID_BITS + 1 + MOST_BYTES, 1, size), dtype=torch.uint8)
    for part, rows in zip(windows.split(WINDOWS_PER_PASS), frames.iter_slices(WINDOWS_PER_PASS * size), strict=True):
        ids, lengths, data = (torch.tensor(rows.select(names).to_numpy()) for names in ("id", "length", BYTES))
        part.copy_(channels(ids.view(-1, size), lengths.view(-1, size), data.reshape(-1, size, MOST_BYTES)))
    return windows


def channels(ids: Tensor, lengths: Tensor, data: Tensor) -> Tensor:
    """[windows, 38, 1, frames] bytes, scaled later as pixels are: the identifier's bits, the length, and the data.

    Near identifiers mean unrelated things, so each bit gets a channel. An exported model starts with this function.
    """
    masks = torch.tensor([1 << bit for bit in range(ID_BITS)], dtype=torch.int32)
    bits = (ids[..., None] & masks).bool().to(torch.uint8) * 255
    features = torch.cat([bits, lengths[..., None] * (255 // MOST_BYTES), data], -1)
    return features[:, None].permute(0, 3, 1, 2)
