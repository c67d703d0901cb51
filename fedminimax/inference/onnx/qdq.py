"""An int8 network in the form that ONNX runtimes turn into integer kernels: QuantizeLinear and DequantizeLinear.

Tracing the layers as they train would store their weights as floats.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models.int8_layers import Int8Layer, Int8Linear
from fedminimax.models.quantizers import QuantizationGrid


class Rounding(nn.Module):
    """Gives the nearest value of the grid, or with `in_steps` that value divided by the scale."""

    def __init__(self, grid: QuantizationGrid, in_steps: bool = False) -> None:
        super().__init__()
        self.scale, self.zero_point = nn.Buffer(grid.scale), nn.Buffer(grid.zero_point.to(torch.uint8))
        self.step = nn.Buffer(torch.ones_like(grid.scale)) if in_steps else self.scale

    def forward(self, x: Tensor) -> Tensor:
        levels = _node("QuantizeLinear", torch.uint8, x, self.scale, self.zero_point)
        return _node("DequantizeLinear", torch.float32, levels, self.step, self.zero_point)


class Stored(nn.Module):
    """Whole numbers, with a scale for each output channel."""

    def __init__(self, levels: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.levels, self.scales = nn.Buffer(levels), nn.Buffer(scales)
        # onnxruntime's integer Gemm wants a weight's zero points spelt out.
        self.zeros = nn.Buffer(torch.zeros_like(scales, dtype=torch.int8)) if levels.dtype == torch.int8 else None

    def forward(self) -> Tensor:
        zeros = [] if self.zeros is None else [self.zeros]
        return _node("DequantizeLinear", torch.float32, self.levels, self.scales, *zeros, axis=0)


class QdqLayer(nn.Module):
    def __init__(self, layer: Int8Layer) -> None:
        super().__init__()
        weight, weight_scales, bias, grid, output_grid = layer.kernel()
        self._product, self._is_dense = layer.product, isinstance(layer, Int8Linear)
        # A convolution whose output is not rounded has no integer kernel. Its float kernel gets whole numbers, whose
        # sum does not depend on the order of adding, and the scales come last.
        in_steps = output_grid is None and not self._is_dense
        scales, ones = grid.scale * weight_scales, torch.ones_like(weight_scales)
        self.input = Rounding(grid, in_steps)
        self.weight = Stored(weight.to(torch.int8), ones if in_steps else weight_scales)
        self.bias = Stored(bias.to(torch.int32), ones if in_steps else scales)
        self.scales = nn.Buffer(scales.view(-1, *[1] * (weight.dim() - 2))) if in_steps else None
        self.output = nn.Identity() if output_grid is None else Rounding(output_grid)

    def forward(self, x: Tensor) -> Tensor:
        if self._is_dense and x.dim() != 2:  # Only a matrix makes a Gemm, which adds its bias in integers.
            return self(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        y = self._product(self.input(x), self.weight(), self.bias())
        return self.output(y) if self.scales is None else y * self.scales


def to_qdq(network: nn.Module) -> None:
    """Change a network in evaluation mode, in place. Afterwards it can only be traced."""
    layers = [layer for layer in network.modules() if isinstance(layer, Int8Layer)]
    if layers and not any(layer.has_ranges for layer in layers):
        raise InputError("the int8 model has not seen any data, so it has no ranges. Train it for a round or more.")
    for layer in [layer for layer in layers if layer.has_ranges]:
        layer.int8 = QdqLayer(layer)
        # Tracing cannot branch on a buffer, as these two would.
        vars(layer).update(forward=layer.int8.forward)
        if layer.links.norm is not None:
            vars(layer.links.norm).update(forward=nn.Identity().forward)


def _node(operator: str, dtype: torch.dtype, x: Tensor, *others: Tensor, **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(operator, (x, *others), attributes, dtype=dtype, shape=x.shape)
