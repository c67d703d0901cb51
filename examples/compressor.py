"""A compressor of your own: fedminimax --compress examples/compressor.py:TopSigns --compress-args share=0.05"""

import math

import numpy as np
from torch import Tensor

from fedminimax import Compressor

Shapes = list[tuple[int, ...]]


class TopSigns(Compressor):
    """Sparse ternary compression (Sattler et al., 2019): the largest values, as their signs times their mean size."""

    def __init__(self, share: float = 0.02) -> None:
        self.share = share

    def encode(self, vector: Tensor, shapes: Shapes, rng: np.random.Generator) -> dict[str, Tensor]:
        sizes, places = vector.abs().topk(math.ceil(self.share * len(vector)))
        # A place is counted from 1, and carries its value's sign.
        return {"size": sizes.mean(), "places": ((places + 1) * vector[places].sign().long()).int()}

    def decode(self, message: dict[str, Tensor], shapes: Shapes, rng: np.random.Generator) -> Tensor:
        size, places = message["size"], message["places"].long()
        vector = size.new_zeros(1 + sum(map(math.prod, shapes)))
        return vector.index_copy(0, places.abs(), size * places.sign())[1:]
