"""`--quantize int8`: layers that train with rounded weights and inputs, and evaluate as an integer kernel does.

A network's layers change class in place, and keep their `state_dict` keys. Training leaves a BatchNorm where it is.
Each channel has its own scale, so rounding a weight and multiplying it by the BatchNorm's gain commute, and folding can
wait until evaluation. The rounding functions also take a leading dimension of clients; no shape depends on the data.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from fedminimax.errors import InputError
from fedminimax.models.copying import deep_copy

ACTIVATION_LEVELS = 255
# x86 processors without VNNI add two uint8 × int8 products in 16 bits, which weights of up to 127 would overflow.
WEIGHT_LEVELS = 64
RANGE_MOMENTUM = 0.1
SMALLEST_SCALE = 1e-12
LARGEST_BIAS = 2**30  # Leaves half of an int32 accumulator to the products.

# Left in floats, these would keep the weights that quantizing is meant to shrink.
MULTIPLYING = (nn.Linear, _ConvNd, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
# Rounding before one of these is the same as rounding after it.
KEEP_THE_GRID = {
    *(nn.ReLU, nn.ReLU6, nn.MaxPool1d, nn.MaxPool2d, nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout, nn.Dropout2d),
    *(torch.relu, torch.flatten, functional.relu, functional.max_pool1d, functional.max_pool2d),
    *("relu", "flatten", "view", "reshape"),
}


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


INT8_FORMS = {nn.Linear: Int8Linear, nn.Conv1d: Int8Conv1d, nn.Conv2d: Int8Conv2d}
FOLDED_FORMS = {nn.BatchNorm1d: FoldedNorm1d, nn.BatchNorm2d: FoldedNorm2d}


def quantize(network: nn.Module, examples: Tensor) -> None:
    _check(network)
    links = list(_links(network, examples))
    for layer in network.modules():
        if type(layer) in INT8_FORMS:
            _become(layer, INT8_FORMS[type(layer)], links=Links())
            layer.register_buffer("input_ranges", layer.get_parameter("weight").new_zeros(3))
            layer.training = True  # A frozen layer has to learn its ranges too.
    modules = dict(network.named_modules())
    for name, norm, reader in links:
        neighbours: list[Any] = [None if path is None else modules[path] for path in (norm, reader)]
        vars(modules[name]).update(links=Links(*neighbours))
        if norm is not None:
            _become(modules[norm], FOLDED_FORMS[type(modules[norm])], folded_into=(modules[name],))


def _become(layer: nn.Module, kind: type[nn.Module], **attributes: Any) -> None:
    layer.__class__ = kind
    vars(layer).update(attributes)


def _check(network: nn.Module) -> None:
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, MULTIPLYING)}
    if not layers:
        raise InputError("--quantize int8 finds no Linear, Conv1d or Conv2d layer in the model. Leave it out.")
    for name, layer in layers.items():
        if type(layer) not in INT8_FORMS:
            fault = f"is a {type(layer).__name__}, and only plain Linear, Conv1d and Conv2d have an int8 form"
        elif not isinstance(layer.weight, nn.Parameter) or "forward" in vars(layer):
            fault = "computes its weight or its output in its own way"
        elif layer.weight.dtype != torch.float32:
            fault = f"holds {layer.weight.dtype}, and the scales of int8 kernels are float32"
        else:
            continue
        raise InputError(f"--quantize int8: the model's layer {name!r} {fault}. Replace it, or leave --quantize out.")


def _links(network: nn.Module, examples: Tensor) -> Iterator[tuple[str, str | None, str | None]]:
    """The name of each layer, of the BatchNorm to fold into it, and of the layer that alone reads the result."""
    try:
        traced = fx.symbolic_trace(deep_copy(network).eval())
        values = fx.Interpreter(traced, garbage_collect_values=False)
        with torch.no_grad():
            values.run(examples.to(next(network.parameters()).device, copy=True))
    except Exception:
        return  # A forward pass that branches on its data cannot be traced. Its layers then work one by one.
    calls = Counter(node.target for node in traced.graph.nodes if node.op == "call_module")

    def kind(node: fx.Node) -> Any:
        return type(traced.get_submodule(str(node.target))) if node.op == "call_module" else node.target

    def is_only_call(node: fx.Node, kinds: Any) -> bool:
        return kind(node) in kinds and calls[node.target] == 1

    for node in traced.graph.nodes:
        if not is_only_call(node, INT8_FORMS):
            continue
        norm, following = None, _only_user(node)
        # On a sequence, BatchNorm1d and Linear take different dimensions for the channels.
        same_channels = kind(node) is not nn.Linear or values.env[node].dim() == 2
        is_norm = following and is_only_call(following, FOLDED_FORMS) and same_channels
        if following and is_norm and traced.get_submodule(str(following.target)).track_running_stats:
            norm, following = str(following.target), _only_user(following)
        while following and kind(following) in KEEP_THE_GRID:
            following = _only_user(following)
        yield node.target, norm, str(following.target) if following and is_only_call(following, INT8_FORMS) else None


def _only_user(node: fx.Node) -> fx.Node | None:
    users = [user for user in node.users if user.target != "size"]
    return users[0] if len(users) == 1 else None
