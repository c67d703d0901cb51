"""Reading the rows to predict on, as the model's training rows were read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.catalog import DATASETS
from fedminimax.config.data_kinds import IMAGE_SUFFIXES
from fedminimax.config.settings import IMAGE_SETTINGS, NEW_ROW_SETTINGS, READING_SETTINGS
from fedminimax.data.dataset import Indices
from fedminimax.data.images.decoding import resized
from fedminimax.data.images.files import files_below, first_few, is_image, read_images
from fedminimax.data.sources import can
from fedminimax.data.sources.npz import read_inputs
from fedminimax.data.specs import ImageSpec, Reading
from fedminimax.data.tabular import encode_file, listed_images
from fedminimax.errors import InputError, flag, suggestion
from fedminimax.inference.listed_rows import Chooser, image_shape, read_listed
from fedminimax.metrics.binary import Flags
from fedminimax.runs.storage.saved import SavedModel

IMAGE_FILE_SETTINGS = ("pixel_range", "whole_files")


@dataclass(frozen=True)
class Inputs:
    # What identifies each row to the user.
    cells: pl.DataFrame
    # As `Samples.values`.
    values: Tensor
    warnings: list[str]
    # Where rows share a sample, each row's.
    samples: Indices | None = None

    def only(self, chosen: Flags) -> "Inputs":
        return (
            self
            if chosen.all()
            else replace(self, cells=self.cells.filter(chosen), values=self.values[np.flatnonzero(chosen)])
        )


def every_row(cells: pl.DataFrame) -> Flags:
    return np.ones(len(cells), bool)


def input_kind(model: SavedModel) -> str:
    """One of: table, can, pixels, floats."""
    if model.encoding and model.encoding["kind"] == "can":
        if model.encoding["format"] > can.FORMAT:
            raise InputError(f"{model.path} reads CAN logs in a way that this release does not. Upgrade fedminimax.")
        return "can"
    if model.encoding and model.encoding["kind"] == "images":
        if model.encoding["format"] > listed_images.FORMAT:
            raise InputError(f"{model.path} reads images in a way that this release does not. Upgrade fedminimax.")
        return "pixels"
    if model.encoding:
        return "table"
    return "pixels" if model.input_dtype == "uint8" else "floats"


def read_rows(model: SavedModel, path: Path, reading: Mapping[str, Any], choose: Chooser = every_row) -> Inputs:
    if unknown := [name for name in reading if name not in NEW_ROW_SETTINGS]:
        hint = suggestion(unknown[0], NEW_ROW_SETTINGS)
        raise InputError(f"predict has no setting {unknown[0]!r}.{hint} It takes: {', '.join(NEW_ROW_SETTINGS)}.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the file or folder of the rows to predict on.")
    kind = input_kind(model)
    as_in_training = {name: x for name, x in model.settings.items() if name in IMAGE_FILE_SETTINGS and kind != "table"}
    config = Config(**as_in_training | dict(reading))
    used: tuple[str, ...] = ()
    if kind == "table":
        assert model.encoding is not None
        cells, values, warnings = encode_file(path, model.encoding, Reading.of(config))
        rows, used = Inputs(cells, values, list(warnings)).only(choose(cells)), READING_SETTINGS
    elif kind == "can":
        rows = _frames(path, model.input_shape[-1])
    elif path.is_dir() or is_image(path):
        rows, used = _images(model, path, config, choose), IMAGE_FILE_SETTINGS
    elif path.suffix.lower() == ".npz":
        values = fitted_arrays(model, path, read_inputs(path))
        rows = Inputs(pl.DataFrame({"row": np.arange(len(values))}), values, [])
    elif model.encoding or config.image_column:
        rows, used = Inputs(*read_listed(model, path, config, choose)), NEW_ROW_SETTINGS
    else:
        raise InputError(
            f"the run trained on images or arrays, and {path.name} is neither. Give a folder or an .npz, or "
            "--image-column for a table that lists images."
        )
    for name in (name for name in reading if name not in used):
        reason = "these rows list no images" if name in IMAGE_SETTINGS else "the model does not read tables"
        rows.warnings.append(f"{flag(name)} is ignored: {reason}.")
    return rows


def _frames(path: Path, size: int) -> Inputs:
    """A row for each frame, scored by its window. Frames after the last whole window get one that ends with the log."""
    logs, warnings = can.read_logs(path, needs_flags=False, keep_text=True)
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
    table, values = pl.concat(tables), can.windows_of(pl.concat(windows).drop("cells"), size)
    return Inputs(table, values, warnings, table["window"].to_numpy())


def _images(model: SavedModel, path: Path, config: Config, choose: Chooser) -> Inputs:
    shape = image_shape(model)
    files = list(files_below(path)) if path.is_dir() else [path]
    if not (images := [file for file in files if is_image(file)]):
        raise InputError(f"{path} holds no images. Name a folder with files ending in {', '.join(IMAGE_SUFFIXES)}.")
    strays = [file.name for file in files if not is_image(file)]
    warnings = [f"{path}: ignored files that are not images: {first_few(strays)}."] if strays else []
    if model.input_dtype == "float32" and model.settings["dataset"] not in DATASETS:
        warnings.append("the model trained on floats, and pixels reach it in [−1, 1]. For another scale, give an .npz.")
    names = [image.relative_to(path).as_posix() if path.is_dir() else image.name for image in images]
    printable = [name.encode(errors="backslashreplace").decode() for name in names]
    chosen = choose(cells := pl.DataFrame({"file": printable}))
    images = [image for image, wanted in zip(images, chosen, strict=True) if wanted]
    values, notes = read_images(images, ImageSpec.of(config), shape)
    return Inputs(cells.filter(chosen), values, [*warnings, *notes])


def fitted_arrays(model: SavedModel, path: Path, values: Tensor) -> Tensor:
    if model.settings.get("image_size") and values.dim() == 4:
        values = resized(values, model.settings["image_size"])
    if values.shape[1:] != model.input_shape:
        shapes = f"has shape {tuple(values.shape[1:])}, and the model takes {model.input_shape}"
        raise InputError(f"{path}: a row of x {shapes}. Prepare it as the training rows were.")
    # Bytes are scaled to [−1, 1] and floats are not, so the wrong type would give wrong scores with no sign of it.
    dtype = str(values.dtype).removeprefix("torch.")
    if model.input_dtype != dtype and model.settings["dataset"] != "digits":
        raise InputError(f"{path}: x is {dtype}, and the model trained on {model.input_dtype}. Convert it.")
    return values
