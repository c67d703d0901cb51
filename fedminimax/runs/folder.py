"""The files of a run."""

import csv
import itertools
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import nn

from fedminimax.config import Config, stored
from fedminimax.errors import InputError
from fedminimax.files import write_atomically

# Of the folder as a whole: which files it has, and the columns and keys in them.
FORMAT = 1
RUN_FILES = ("status.json", "config.toml", "metrics.csv", "model.safetensors", "partition.png", "events.out.tfevents.*")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, config: Config) -> Self:
        try:
            return cls(_cleared(Path(config.out), config.overwrite) if config.out else _new_folder(config))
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

    def write_model(self, model: nn.Module) -> None:
        # Copies, because safetensors refuses tied weights. Loaders expect "format" to name the framework.
        tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
        self.write("model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))


def _cleared(path: Path, overwrite: bool) -> Path:
    path.mkdir(parents=True, exist_ok=True)
    existing = [file for pattern in RUN_FILES for file in path.glob(pattern)]
    if existing and not _holds_a_run(path):
        raise InputError(f"{existing[0]} is not from a run, and training would replace it. Choose another --out.")
    if existing and not overwrite:
        raise InputError(f"{path} already holds a run. Choose another --out, or add --overwrite to replace it.")
    for file in existing:
        file.unlink()
    return path


def _holds_a_run(path: Path) -> bool:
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
