"""A finished run, from Python."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import polars as pl
from torch import nn

from fedminimax.config import Config, values
from fedminimax.distributed.devices import local_device
from fedminimax.inference.onnx.exporting import export
from fedminimax.inference.predicting import predictions
from fedminimax.runs.storage.saved import SavedModel, open_model


class TrainedModel:
    """Use `load` to get one."""

    def __init__(self, saved: SavedModel) -> None:
        self._saved = saved

    @property
    def network(self) -> nn.Module:
        """In evaluation mode. It takes encoded rows, or pixels in [−1, 1]. A GAN's has a `generator`."""
        return self._saved.network

    @property
    def settings(self) -> Mapping[str, Any]:
        """The run's `config.toml`."""
        return MappingProxyType(self._saved.settings)

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels of the training data."""
        return self._saved.classes

    def predict(self, path: str | os.PathLike[str], /, **reading: Any) -> pl.DataFrame:
        """What `fedminimax predict` writes, with no cell altered. `reading` takes that command's flags for tables."""
        table, notes = predictions(self._saved, Path(values.path(path)), reading)
        _warn(notes)
        return table

    def export(self, path: str | os.PathLike[str], /) -> None:
        """Write the model with its preprocessing as one ONNX file."""
        _warn(export(self._saved, Path(values.path(path))).warnings)


def load(run: str | os.PathLike[str], /, *, device: str = "cpu") -> TrainedModel:
    """The model of a run folder, or one of the model files in it. The training data is not needed.

    If the run trained a model of your own, this imports the code that its `config.toml` names.
    """
    return TrainedModel(open_model(Path(values.path(run)), local_device(Config(device=device).device)))


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)
