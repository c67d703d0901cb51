"""From `--dataset` to its reader."""

from pathlib import Path

from fedminimax.config import Config
from fedminimax.config.catalog import DATASETS
from fedminimax.data.dataset import Dataset
from fedminimax.data.npz import read_npz
from fedminimax.errors import InputError


def read_dataset(config: Config) -> Dataset:
    if config.dataset in DATASETS:
        return DATASETS.load(config.dataset)(config)
    path = Path(config.dataset)
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"--dataset {path} is not an .npz file. Save the data with numpy.savez(path, x=inputs, y=labels), "
            f"or choose from: {', '.join(DATASETS.names)}."
        )
    return read_npz(path)
