"""Reading the rows to predict on, as the model's training rows were read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from torch import Tensor

from fedminimax.config import Config
from fedminimax.config.catalog import DATASETS
from fedminimax.config.data_kinds import IMAGE_SUFFIXES
from fedminimax.config.settings import READING_SETTINGS
from fedminimax.data import can
from fedminimax.data.dataset import Indices
from fedminimax.data.image_files import files_below, first_few, is_image, read_images
from fedminimax.data.images import resized
from fedminimax.data.npz import read_inputs
from fedminimax.data.tables import encode_file
from fedminimax.errors import InputError, flag, suggestion
from fedminimax.runs.saved import SavedModel


@dataclass(frozen=True)
class Rows:
    # What identifies each row to the user.
    cells: pl.DataFrame
    # As `Samples.values`.
    values: Tensor
    warnings: list[str]
    # Where rows share a sample, each row's.
    samples: Indices | None = None


def input_kind(model: SavedModel) -> str:
    """One of: table, can, pixels, floats."""
    if model.encoding and model.encoding["kind"] == "can":
        if model.encoding["format"] > can.FORMAT:
            raise InputError(f"{model.path} reads CAN logs in a way that this release does not. Upgrade fedminimax.")
        return "can"
    if model.encoding:
        return "table"
    if model.input_dtype:
        return "pixels" if model.input_dtype == "uint8" else "floats"
    # An early run. Only an archive can have held either, and floats serve for both.
    dataset = model.settings["dataset"]
    return "floats" if dataset == "digits" or dataset.lower().endswith(".npz") else "pixels"


def read_rows(model: SavedModel, path: Path, reading: Mapping[str, Any]) -> Rows:
    if unknown := [name for name in reading if name not in READING_SETTINGS]:
        hint = suggestion(unknown[0], READING_SETTINGS)
        raise InputError(f"predict has no setting {unknown[0]!r}.{hint} It takes: {', '.join(READING_SETTINGS)}.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the file or folder of the rows to predict on.")
    config, kind = Config(**reading), input_kind(model)
    if kind == "table":
        assert model.encoding is not None
        cells, values, warnings = encode_file(path, model.encoding, config)
        return Rows(cells, values, list(warnings))
    if kind == "can":
        rows = _frames(path, model.input_shape[-1])
    elif path.is_dir() or is_image(path):
        rows = _images(model, path, Path(config.cache_dir))
    elif path.suffix.lower() == ".npz":
        rows = _arrays(model, path)
    else:
        raise InputError(f"the run trained on images or arrays, and {path.name} is neither. Give a folder or an .npz.")
    rows.warnings.extend(f"{flag(name)} is ignored: the model does not read tables." for name in reading)
    return rows


def _frames(path: Path, size: int) -> Rows:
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
    return Rows(table, values, warnings, table["window"].to_numpy())


def _images(model: SavedModel, path: Path, cache_dir: Path) -> Rows:
    shape = model.input_shape
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise InputError(f"the model takes arrays of shape {shape}, not images. Give an .npz that holds them as x.")
    files = list(files_below(path)) if path.is_dir() else [path]
    if not (images := [file for file in files if is_image(file)]):
        raise InputError(f"{path} holds no images. Name a folder with files ending in {', '.join(IMAGE_SUFFIXES)}.")
    strays = [file.name for file in files if not is_image(file)]
    warnings = [f"{path}: ignored files that are not images: {first_few(strays)}."] if strays else []
    if model.input_dtype == "float32" and model.settings["dataset"] not in DATASETS:
        warnings.append("the model trained on floats, and pixels reach it in [−1, 1]. For another scale, give an .npz.")
    names = [image.relative_to(path).as_posix() if path.is_dir() else image.name for image in images]
    printable = [name.encode(errors="backslashreplace").decode() for name in names]
    return Rows(pl.DataFrame({"file": printable}), read_images(images, cache_dir, shape)[0], warnings)


def _arrays(model: SavedModel, path: Path) -> Rows:
    values = read_inputs(path)
    if model.settings.get("image_size") and values.dim() == 4:
        values = resized(values, model.settings["image_size"])
    if values.shape[1:] != model.input_shape:
        shapes = f"has shape {tuple(values.shape[1:])}, and the model takes {model.input_shape}"
        raise InputError(f"{path}: a row of x {shapes}. Prepare it as the training rows were.")
    # Bytes are scaled to [−1, 1] and floats are not, so the wrong type would give wrong scores with no sign of it.
    dtype = str(values.dtype).removeprefix("torch.")
    if model.input_dtype not in (None, dtype) and model.settings["dataset"] != "digits":
        raise InputError(f"{path}: x is {dtype}, and the model trained on {model.input_dtype}. Convert it.")
    return Rows(pl.DataFrame({"row": np.arange(len(values))}), values, [])
