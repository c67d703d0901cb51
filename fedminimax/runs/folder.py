"""The files of a run."""

import csv
import itertools
import json
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor, nn

from fedminimax.config import Config, stored
from fedminimax.data import Dataset
from fedminimax.errors import InputError
from fedminimax.files import write_atomically

# Of the folder as a whole: which files it has, and the columns and keys in them.
FORMAT = 1
RUN_FILES = (
    *("status.json", "config.toml", "metrics.csv", "model.safetensors", "events.out.tfevents.*"),
    *("partition.png", "classes.png", "samples-[0-9][0-9][0-9][0-9][0-9][0-9]*.png"),
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, config: Config) -> Self:
        check_out(config)  # Again: setting up can take long enough for another run to move in.
        try:
            return cls(_cleared(Path(config.out)) if config.out else _new_folder(config))
        except OSError as error:
            raise InputError(f"cannot write to {error.filename}: {error.strerror}. Choose another --out.") from None

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, content)

    def write_config(self, settings: Mapping[str, Any]) -> None:
        self.write("config.toml", stored.as_toml(settings).encode())

    def write_status(self, status: Mapping[str, Any]) -> None:
        self.write("status.json", json.dumps({"format": FORMAT, **status}, indent=2).encode() + b"\n")

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.csv").open("a", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not file.tell():
                writer.writerow(row)
            writer.writerow(row.values())

    def write_model(self, model: nn.Module, dataset: Dataset) -> None:
        # Copies, because safetensors refuses tied weights. Loaders expect "format" to name the framework.
        tensors = {
            name: x.cpu().contiguous().clone() for name, x in model.state_dict().items() if isinstance(x, Tensor)
        }
        # With these the model can be rebuilt where the data is not at hand.
        facts: dict[str, Any] = {
            "input_shape": dataset.train.shape,
            "classes": dataset.classes,
            "class_sizes": dataset.class_sizes(),
        }
        facts["encoding"] = dataset.encoding
        data = json.dumps({"format": FORMAT, **facts})
        self.write("model.safetensors", safetensors.torch.save(tensors, {"format": "pt", "fedminimax": data}))


def check_out(config: Config, spilled_bytes: int = 0) -> None:
    """Refuse a run folder that is taken, or whose disk cannot hold the clients' state. Nothing is written."""
    path = Path(config.out or "runs").absolute()
    nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 - never raises
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"cannot write to {path}: {nearest} is not a writable folder. Choose another --out.")
    if spilled_bytes > (free := shutil.disk_usage(nearest).free):
        raise InputError(
            f"{config.algorithm} needs up to {spilled_bytes / 1e9:,.1f} GB for its clients' state, and the disk of "
            f"{nearest} has {free / 1e9:,.1f} GB free. Choose another --out, fewer --clients, or more --client-memory."
        )
    existing = _run_files(path) if config.out and nearest == path else []
    if existing and not holds_a_run(path):
        raise InputError(f"{existing[0]} is not from a run, and training would replace it. Choose another --out.")
    if existing and not config.overwrite:
        raise InputError(f"{path} already holds a run. Choose another --out, or add --overwrite to replace it.")


def _run_files(path: Path) -> list[Path]:
    return [file for pattern in RUN_FILES for file in path.glob(pattern)]


def _cleared(path: Path) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    for file in _run_files(path):
        file.unlink()
    return path


def holds_a_run(path: Path) -> bool:
    try:
        return "fedminimax" in json.loads((path / "status.json").read_bytes())["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _new_folder(config: Config) -> Path:
    data = f"-{Path(config.dataset).stem}" if config.task != "saddle" else ""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{config.task}{data}-{config.algorithm}"
    Path("runs").mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}").absolute()
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path
