"""Rounding to 8 bits in a way that can be trained through.

Everything here also takes a leading dimension of clients, and no shape depends on the data.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

ACTIVATION_LEVELS = 255
# x86 processors without VNNI add two uint8 × int8 products in 16 bits, which weights of up to 127 would overflow.
WEIGHT_LEVELS = 64
RANGE_MOMENTUM = 0.1
SMALLEST_SCALE = 1e-12


class QuantizationGrid(NamedTuple):
    """The values scale · (q − zero_point), for q from 0 to 255."""

    scale: Tensor
    zero_point: Tensor

    def nearest(self, steps: Tensor) -> Tensor:
        """q − zero_point, for values that are already divided by the scale."""
        return _Round.apply(steps, -self.zero_point, ACTIVATION_LEVELS - self.zero_point)

    def snapped(self, x: Tensor) -> Tensor:
        return self.nearest(x / self.scale) * self.scale


def observe(ranges: Tensor, lowest: Tensor, highest: Tensor) -> None:
    """Take a batch into `ranges`, which holds moving averages of its lowest value, its highest value, and of 1.

    Dividing by the last removes the start from zero. A special first step would do that too, but this update is
    linear, so the server's mean over clients is right however many steps each has taken.
    """
    seen = torch.stack([lowest.clamp(max=0), highest.clamp(min=0), torch.ones_like(lowest)], -1)
    ranges.lerp_(seen.to(ranges.dtype), RANGE_MOMENTUM)


def grid_of(ranges: Tensor) -> QuantizationGrid:
    lowest, highest, weight = ranges.unbind(-1)
    scale = ((highest - lowest) / (weight * ACTIVATION_LEVELS)).clamp(min=SMALLEST_SCALE)
    return QuantizationGrid(scale, (-lowest / (weight * scale)).round().clamp(0, ACTIVATION_LEVELS))


def weight_scales(weight: Tensor, channel_dim: int = 0) -> Tensor:
    """A scale for each output channel, shaped to divide `weight`."""
    largest = weight.detach().abs().amax(tuple(range(channel_dim + 1, weight.dim())), keepdim=True)
    return (largest / WEIGHT_LEVELS).clamp(min=SMALLEST_SCALE)


def snapped_weight(weight: Tensor, channel_dim: int = 0) -> Tensor:
    scales, values = weight_scales(weight, channel_dim), weight.detach()
    return (values / scales).round() * scales + (weight - values)  # The last term is zero, and carries the gradient.


class _Round(torch.autograd.Function):
    """The straight-through estimator: the gradient passes unchanged wherever nothing was clipped."""

    @staticmethod
    def forward(context: Any, x: Tensor, lowest: Tensor, highest: Tensor) -> Tensor:
        rounded = x.round()
        clipped = rounded.clamp(lowest, highest)
        if context.needs_input_grad[0]:
            context.save_for_backward(rounded.eq_(clipped))
        return clipped

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return slope * context.saved_tensors[0], None, None
