"""The layer that a correction moves, and what may be told of the features that it sees."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from fedminimax.utils.randomness import stream

# A step solves a system as large as the features, so a wider layer is moved within a random subspace.
MOST_FEATURES = 256
# The mean leverage is the number of features over that of the rows. Most rows stay if it is this far below the limit.
ROOM_FOR_LEVERAGE = 5


def directions_hidden_by(rows: int, fewest_rows: int) -> int:
    """Return along how many directions a holder of this many rows can tell the products of its features."""
    return max(2, rows // (ROOM_FOR_LEVERAGE * fewest_rows))


def directions(features: int, most: int) -> Tensor:
    """Return a matrix of [features, directions]. It is random if the features are too many, and the same everywhere."""
    if features <= most:
        return torch.eye(features, dtype=torch.float64)
    return torch.from_numpy(stream(0, "subspace").normal(size=(features, most)) / np.sqrt(features))


class LastLayer:
    """A network's last dense layer, seen as weights on some features and a constant that give the score."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer, self._subspace = layer, directions(layer.in_features, MOST_FEATURES)
        self.size = self._subspace.shape[1] + 1

    def features(self, inputs: Tensor) -> Tensor:
        """Return [rows, size] from the layer's inputs."""
        return pad(inputs.double() @ self._subspace, (0, 1), value=1)

    def features_along(self, inputs: Tensor, most: int) -> Tensor:
        """Return the features along no more than so many `directions`, and the constant."""
        return pad(self.features(inputs)[:, :-1] @ directions(self.size - 1, most), (0, 1), value=1)

    @torch.no_grad()
    def move(self, step: Tensor) -> None:
        """Add `step` · features to every row's score."""
        weights = self._subspace @ step[:-1]
        # The score is the last output, less the first if there are two.
        self.layer.weight[-1] += weights.to(self.layer.weight)
        self.layer.bias[-1] += step[-1].item()


def has_indicator(inputs: Tensor, fewest_rows: int) -> bool:
    """Whether some input takes just two values, each on this many rows or more, as that of a category does."""
    at_lowest, at_highest = ((inputs == end).sum(0) for end in inputs.aminmax(dim=0))
    is_two_valued = at_lowest + at_highest == len(inputs)
    return bool((is_two_valued & (at_lowest.minimum(at_highest) >= fewest_rows)).any())


def products_that_hide_rows(features: Tensor, fewest_rows: int) -> Tensor:
    """Return XᵀX, without the rows of X that it would show.

    Where only one row has some feature, that feature's products are the row itself. The same holds for any combination
    of features. A row's leverage is its largest share in any combination, so rows of high leverage are left out.
    """
    while len(features):
        # Scaling changes no leverage, and keeps a faint feature from passing for rounding.
        scaled = normalize(features, dim=0, eps=torch.finfo(features.dtype).tiny)
        leverages = (scaled @ torch.linalg.pinv(scaled.T @ scaled, hermitian=True) * scaled).sum(1)
        if (is_hidden := leverages < 1 / fewest_rows).all():
            break
        features = features[is_hidden]
    return features.T @ features
