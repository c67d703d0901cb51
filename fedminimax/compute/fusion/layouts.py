"""How the activations of many clients share one tensor.

stacked       [clients, samples, ...]
side by side  [samples, clients × channels, height, width], channels last
"""

from typing import Literal

from torch import Tensor

Layout = Literal["stacked", "side by side", "either"]


def side_by_side(x: Tensor) -> Tensor:
    _, samples, _, height, width = x.shape
    # By way of one dimension, or a single channel would keep strides that pass for channels first.
    return x.permute(1, 3, 4, 0, 2).contiguous().view(-1).view(samples, height, width, -1).permute(0, 3, 1, 2)


def stacked(x: Tensor, clients: int) -> Tensor:
    return x.unflatten(1, (clients, -1)).transpose(0, 1)
