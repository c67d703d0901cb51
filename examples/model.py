"""A residual network for rows of numbers: fedminimax --model examples/model.py:Residual --model-args width=16"""

import math

from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, input_shape: tuple[int, ...], outputs: int, width: int = 32) -> None:
        super().__init__()
        self.embed = nn.Linear(math.prod(input_shape), width)
        self.block = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x.flatten(1))
        return self.head((x + self.block(x)).relu())
