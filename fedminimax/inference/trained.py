"""A finished run, from Python."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import polars as pl
import torch
from torch import nn

from fedminimax.config import values
from fedminimax.config.declaration import read_flag, read_named
from fedminimax.config.settings import SETTINGS
from fedminimax.distributed.devices import local_device
from fedminimax.errors import InputError
from fedminimax.inference.onnx.exporting import export
from fedminimax.inference.predicting import predictions
from fedminimax.inference.synthetic import MOST_SAMPLES, NO_COLUMNS, synthetic_rows
from fedminimax.models.row_sampler import RowSampler
from fedminimax.runs.storage.saved import SavedModel, open_model


class TrainedModel:
    """A trained network with its preprocessing. Use `load` to get one.

    Attributes:
        network: The module, in evaluation mode. It takes a table's encoded rows, arrays as they were given, or pixels
            in [−1, 1], and does any further scaling itself. A GAN's has a `generator` and a `discriminator`.
        settings: The run's `config.toml`.
        classes: The labels of the training data.
        target_scaling: Where the label was a number, the `mean` and `deviation` that the task got from
            `dataset.target_scaling()`, each as a list with an entry for each target. Otherwise None.

    Methods:
        predict(rows, **reading): Returns the table of `fedminimax predict` as a polars `DataFrame`, with no cell
            altered. `rows` is a path, or any object that `dataset` takes. `reading` takes that command's flags, as
            in `delimiter=";"`.
        sample(count, seed=0, hold=None): Of a generator. Returns a table's rows as a polars `DataFrame`, or points,
            signals or images as a NumPy array. `hold` has a value for some columns, as in `{"sex": "F"}`.
        export(path): Writes one ONNX file of opset 20. A model that branches on its values cannot be exported.

    A prediction has a row for each input row, in order. It starts with a table's own columns, an image's `file`, an
    array's `row`, or a CAN frame's fields and `window`. Each frame gets the answer of its window. An input column with
    the name of a new one gets the prefix `input_`.

    Columns of a prediction:
        score: The log-odds of the positive side. Of more classes, the probability of the likeliest. Of your own task
            on a number, the network's output.
        probability: The score, calibrated on the validation rows. A simulated client's own model lacks this and the
            prediction. So does a model of `auc`, or with `max_fpr`, that had no such rows.
        prediction: The side of the threshold that those rows chose, or the likeliest class.
        probability_CLASS: Of more than two classes, the softmax.
        estimate: Of a regression, the target. Of several targets, `estimate_0` and so on.
        score_LABEL, probability_LABEL, prediction_LABEL: The same for each of several labels.

    The ONNX outputs are those columns, with one matrix `probabilities` for the classes, or a generator's `pixels`. The
    metadata key `fedminimax` holds JSON with the `format`, the `classes` and the `decision`, or the `labels`, each with
    its own. The first dimension of every input is the number of rows.

    ONNX inputs:
        COLUMN: One for each column of a table that the model uses. Numbers are float64, and dates float64 seconds since
            1970 in UTC, both with NaN for missing. Categories are strings, with "" for missing. A number with a unit
            is in the one that the input's `doc_string` names: seconds for a duration, and since midnight for a time.
        features: Of LIBSVM, float64 with a column for each index from the first to the training file's last.
        pixels: Of images, uint8 [rows, channels, height, width], already at the model's size.
        x: Of arrays and `digits`, float32 as in training.
        id, length, data: Of CAN logs, int32 and uint8 [rows, window], and uint8 [rows, window, 8], zero past the
            length.
        noise, class: Of a GAN, float32 uniform on [−1, 1], and if it is conditional an int64 index into the classes.

    >>> _ = train(Config(task="classify", rounds=2, out="runs/digits"))
    >>> np.savez("new.npz", x=np.zeros((3, 1, 8, 8), np.float32))
    >>> load("runs/digits").predict("new.npz")["row"].to_list()
    [0, 1, 2]
    """

    def __init__(self, saved: SavedModel) -> None:
        self._saved = saved

    @property
    def network(self) -> nn.Module:
        """In evaluation mode. It takes encoded rows, raw arrays, or pixels in [−1, 1]. A GAN's has a `generator`."""
        return self._saved.network

    @property
    def settings(self) -> Mapping[str, Any]:
        """The run's `config.toml`."""
        return MappingProxyType(self._saved.settings)

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels of the training data."""
        return self._saved.classes

    @property
    def target_scaling(self) -> Mapping[str, list[float]] | None:
        """The `mean` and `deviation` that the task got for a label that is a number."""
        return self._saved.targets or self._saved.target_scaling

    def predict(self, rows: Any, /, **reading: Any) -> pl.DataFrame:
        """What `fedminimax predict` writes, with no cell altered. `reading` takes that command's flags for tables."""
        rows = Path(values.path(rows)) if isinstance(rows, str | os.PathLike) else rows
        table, notes = predictions(self._saved, rows, reading)
        _warn(notes)
        return table

    def sample(self, count: int, /, *, seed: int = 0, hold: Mapping[str, object] | None = None) -> Any:
        """What `fedminimax sample` draws: a data frame of a table's rows, or else an array."""
        count, seed = (
            read_named("count", values.whole(1, MOST_SAMPLES), count),
            read_named("seed", values.whole(0), seed),
        )
        sampler = self._saved.generator()
        _warn([self._saved.warning] if self._saved.warning else [])
        if isinstance(sampler, RowSampler):
            return synthetic_rows(sampler, count, seed, hold or {}, as_text=False)
        if hold:
            raise InputError(NO_COLUMNS)
        return torch.cat(list(sampler.pieces(sampler.in_turn(count), seed))).numpy()

    def export(self, path: str | os.PathLike[str], /) -> None:
        """Write the model with its preprocessing as one ONNX file."""
        _warn(export(self._saved, Path(values.path(path))).warnings)


def load(
    run: str | os.PathLike[str],
    /,
    *,
    device: str = "cpu",
    client: str | int | None = None,
    model: Any = None,
    task: Any = None,
) -> TrainedModel:
    """Open a trained model as a `TrainedModel`. The training data is not needed.

    If the run trained a model of your own, this imports the code that its `config.toml` names.

    Args:
        run: A run folder, or one of the model files in it. A site's folder gives that site's own model, if it has one.
        device: Where the network runs: "cpu", "cuda" or "auto".
        client: The client whose own model to open, after `--personal` or `--fine-tune-steps`.
        model: For a run that was given a module, or a function that cannot be imported: one like it, on the same
            pretrained base if it had a frozen one. It is copied.
        task: Likewise, the class of a task that built its own model.

    >>> _ = train(Config(rounds=2, out="runs/short"))
    >>> load("runs/short").settings["rounds"]
    2
    """
    device = read_flag("device", SETTINGS["device"].reader, device)
    name = None if client is None else str(client)
    return TrainedModel(open_model(Path(values.path(run)), local_device(device), name, model=model, task=task))


def _warn(notes: list[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)
