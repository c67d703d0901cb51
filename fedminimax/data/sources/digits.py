"""The 8×8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from fedminimax.config import Config
from fedminimax.data.dataset import Dataset, Samples


def read_digits(config: Config) -> Dataset:
    # Importing scikit-learn would cost every rank over a second, so its file is read directly.
    package = find_spec("sklearn")
    assert package is not None
    table = np.loadtxt(Path(str(package.origin)).parent / "datasets/data/digits.csv.gz", delimiter=",")
    pixels = torch.from_numpy(table[:, :-1] / 8 - 1).float().view(-1, 1, 8, 8)
    return Dataset.split(Samples(pixels, torch.from_numpy(table[:, -1]).long()), tuple("0123456789"))
