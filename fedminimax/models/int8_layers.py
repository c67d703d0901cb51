"""Layers that train with rounded weights and inputs, and evaluate with the arithmetic of an integer kernel.

Training leaves a BatchNorm where it is. Each channel has its own scale, so rounding a weight and multiplying it by the
BatchNorm's gain commute, and folding can wait until evaluation.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedminimax.models.quantizers import QuantizationGrid, grid_of, observe, snapped_weight, weight_scales

LARGEST_BIAS = 2**30  # Leaves half of an int32 accumulator to the products.


@dataclass
class Links:
    """A layer's neighbours. Held in an object of their own, they do not become its submodules."""

    # The BatchNorm that alone takes its output.
    norm: Any = None
    # The layer that alone takes its output, after steps that keep values on a grid.
    reader: "Int8Layer | None" = None


class Kernel(NamedTuple):
    """A layer and its BatchNorm in whole numbers."""

    weight: Tensor
    weight_scales: Tensor
    bias: Tensor  # in steps of the input's scale times the weight's
    input_grid: QuantizationGrid
    output_grid: QuantizationGrid | None


class Int8Layer(nn.Module):
    weight: Tensor
    bias: Tensor | None
    input_ranges: Tensor
    links: Links

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    @property
    def has_ranges(self) -> bool:
        return bool(self.input_ranges[-1] > 0)

    @property
    def runs_in_integers(self) -> bool:
        return not self.training and self.has_ranges

    def forward(self, input: Tensor) -> Tensor:
        if self.runs_in_integers:
            return self._in_integers(input)
        if self.training:
            observe(self.input_ranges, *input.detach().aminmax())
            input = grid_of(self.input_ranges).snapped(input)
        return self.product(input, snapped_weight(self.weight), self.bias)

    @torch.no_grad()
    def kernel(self) -> Kernel:
        weight, norm, reader = self.weight, self.links.norm, self.links.reader
        bias = weight.new_zeros(len(weight)) if self.bias is None else self.bias
        per_channel = (-1, *[1] * (weight.dim() - 1))
        if norm is not None:
            gain = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
            weight = weight * gain.view(per_channel)
            bias = (bias - norm.running_mean) * gain + (0 if norm.bias is None else norm.bias)
        grid = grid_of(self.input_ranges)
        scales = weight_scales(weight).flatten().maximum(bias.abs() / (grid.scale * LARGEST_BIAS))
        output_grid = grid_of(reader.input_ranges) if reader is not None and reader.has_ranges else None
        weight, bias = weight / scales.view(per_channel), bias / (grid.scale * scales)
        return Kernel(weight.round(), scales, bias.round(), grid, output_grid)

    def _in_integers(self, x: Tensor) -> Tensor:
        """Whole numbers held in floats, with onnxruntime's order of operations.

        A value that rounded the other way would be off by a whole step, and move many more in the next layer.
        """
        weight, weight_scales, bias, grid, output_grid = self.kernel()
        per_channel = (-1, *[1] * (weight.dim() - 2))
        sums = self.product(grid.nearest(x / grid.scale), weight, None) + bias.view(per_channel)
        scales = (grid.scale * weight_scales).view(per_channel)
        if output_grid is None:
            return sums * scales
        return output_grid.nearest(sums * (scales / output_grid.scale)) * output_grid.scale


class Int8Linear(Int8Layer, nn.Linear):  # type: ignore[misc]
    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)


class Int8Conv1d(Int8Layer, nn.Conv1d):
    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)


class Int8Conv2d(Int8Layer, nn.Conv2d):
    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)


class FoldedNorm(nn.Module):
    """A BatchNorm that stands aside while the layer before it does its work."""

    folded_into: tuple[Int8Layer]  # In a tuple, the layer does not become a submodule.

    def forward(self, input: Tensor) -> Tensor:
        return input if self.folded_into[0].runs_in_integers else super().forward(input)


class FoldedNorm1d(FoldedNorm, nn.BatchNorm1d):
    pass


class FoldedNorm2d(FoldedNorm, nn.BatchNorm2d):
    pass
