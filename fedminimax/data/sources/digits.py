"""The 8×8 digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

import torch
from sklearn.datasets import load_digits

from fedminimax.data.dataset import Dataset, Samples
from fedminimax.data.specs import DataSpec


def read_digits(spec: DataSpec) -> Dataset:
    pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    return Dataset.split(Samples((pixels / 8 - 1).float().view(-1, 1, 8, 8), labels.long()), tuple("0123456789"))
