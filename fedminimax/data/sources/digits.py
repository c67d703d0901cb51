"""The 8×8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

import functools
from importlib.metadata import distribution

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.specs import DataSpec


def read_digits(spec: DataSpec) -> Dataset:
    rows = torch.tensor(_rows())
    pixels, labels = rows[:, :-1], rows[:, -1]
    return Dataset.split(Samples((pixels / 8 - 1).float().view(-1, 1, 8, 8), labels.long()), tuple("0123456789"))


@functools.cache
def _rows() -> NDArray[np.float64]:
    """Straight from the file, since importing scikit-learn would delay each rank's start by a second."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    return np.loadtxt(str(file), delimiter=",")
