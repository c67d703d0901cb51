"""Running many clients' copies of one network in a single pass.

Small networks spend their time in dispatch, not arithmetic. Here dense layers become one batched matrix product, and
convolutions one grouped convolution. Activations travel in one of two layouts:

    stacked       [clients, samples, ...]
    side by side  [samples, clients × channels, height, width], channels last
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedminimax.models.int8_layers import FoldedNorm1d, FoldedNorm2d, Int8Conv2d, Int8Linear
from fedminimax.models.quantizers import Grid, grid_of, observe, snapped_weight

Weights = Mapping[str, Tensor]
Layout = Literal["stacked", "side by side", "either"]


@dataclass(frozen=True)
class Rule:
    layout: Layout
    # Called with the layer, the activations, and by name the layer's parameters and buffers.
    apply: Callable[..., Tensor]
    supports: Callable[[Any], bool] = lambda layer: True


def _as_it_is(layer: nn.Module, x: Tensor) -> Tensor:
    return layer.forward(x)


def _per_sample(layer: nn.Module, x: Tensor) -> Tensor:
    return layer.forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class _Dense(torch.autograd.Function):
    """x·Wᵀ for each client. Autograd's own backward pass would give W's gradient transposed, which is slow to copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return torch.bmm(x, weight.mT)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = context.saved_tensors
        slope = slope.contiguous()
        return torch.bmm(slope, weight) if context.needs_input_grad[0] else None, torch.bmm(slope.mT, x)


def _linear(layer: nn.Linear, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = _Dense.apply(x.flatten(1, -2), weight)
    y = y if bias is None else y + bias.unsqueeze(1)
    return y if x.dim() == 3 else y.unflatten(1, x.shape[1:-1])


def _convolution(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.flatten()
    groups = len(weight) * layer.groups
    return functional.conv2d(x, weight.flatten(0, 1), bias, layer.stride, layer.padding, layer.dilation, groups)


def _int8_linear(layer: nn.Linear, x: Tensor, weight: Tensor, input_ranges: Tensor, **bias: Tensor) -> Tensor:
    observe(input_ranges, *x.detach().flatten(1).aminmax(dim=1))
    grid = Grid(*(part.view(-1, *[1] * (x.dim() - 1)) for part in grid_of(input_ranges)))
    return _linear(layer, grid.snapped(x), snapped_weight(weight, channel_dim=1), **bias)


def _int8_convolution(layer: nn.Conv2d, x: Tensor, weight: Tensor, input_ranges: Tensor, **bias: Tensor) -> Tensor:
    places = x.detach().permute(0, 2, 3, 1).flatten(0, 2)
    observe(input_ranges, places.amin(0).view(len(weight), -1).amin(1), places.amax(0).view(len(weight), -1).amax(1))
    grid = Grid(*(part.repeat_interleave(layer.in_channels).view(-1, 1, 1) for part in grid_of(input_ranges)))
    return _convolution(layer, grid.snapped(x), snapped_weight(weight, channel_dim=1), **bias)


def _transposed_convolution(layer: nn.ConvTranspose2d, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.flatten()
    geometry = (layer.stride, layer.padding, layer.output_padding, len(weight) * layer.groups, layer.dilation)
    return functional.conv_transpose2d(x, weight.flatten(0, 1), bias, *geometry)  # type: ignore[arg-type]


def _batch_norm(layer: Any, x: Tensor, num_batches_tracked: Tensor | None = None, **tensors: Tensor) -> Tensor:
    """Side by side, each client's channels are simply more channels."""
    # One sample has no batch statistics, so a client that small uses the running ones.
    training = len(x) > 1 or num_batches_tracked is None
    if training and num_batches_tracked is not None:
        num_batches_tracked += 1
    flat = dict.fromkeys(("running_mean", "running_var")) | {name: rows.flatten() for name, rows in tensors.items()}
    return functional.batch_norm(x, training=training, momentum=layer.momentum, eps=layer.eps, **flat)


def _stacked_batch_norm(layer: nn.BatchNorm1d, x: Tensor, **tensors: Tensor) -> Tensor:
    return _stacked(_batch_norm(layer, x.transpose(0, 1).flatten(1, 2), **tensors), len(x))


def _group_norm(layer: nn.GroupNorm, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    y = functional.group_norm(x.flatten(0, 1), layer.num_groups, eps=layer.eps).reshape(x.shape)
    per_channel = (len(x), 1, layer.num_channels, *[1] * (x.dim() - 3))
    y = y if weight is None else y * weight.view(per_channel)
    return y if bias is None else y + bias.view(per_channel)


def _is_usual_batch_norm(layer: Any) -> bool:
    return layer.training and layer.momentum is not None


USUAL_TENSORS = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked", "input_ranges"}
ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Identity)
RULES: dict[type[nn.Module], Rule] = {
    nn.Linear: Rule("stacked", _linear),
    nn.Conv2d: Rule("side by side", _convolution, lambda layer: layer.padding_mode == "zeros"),
    nn.ConvTranspose2d: Rule("side by side", _transposed_convolution),
    nn.BatchNorm1d: Rule("stacked", _stacked_batch_norm, _is_usual_batch_norm),
    nn.BatchNorm2d: Rule("side by side", _batch_norm, _is_usual_batch_norm),
    nn.GroupNorm: Rule("stacked", _group_norm),
    nn.MaxPool2d: Rule("side by side", _as_it_is),
    nn.AvgPool2d: Rule("side by side", _as_it_is),
    nn.Flatten: Rule("stacked", _per_sample, lambda layer: layer.start_dim >= 1),
    nn.Unflatten: Rule("stacked", _per_sample),
    **{kind: Rule("either", _as_it_is) for kind in ELEMENTWISE},
}
RULES |= {
    Int8Linear: Rule("stacked", _int8_linear),
    Int8Conv2d: Rule("side by side", _int8_convolution, RULES[nn.Conv2d].supports),
    FoldedNorm1d: RULES[nn.BatchNorm1d],
    FoldedNorm2d: RULES[nn.BatchNorm2d],
}


class Fused:
    """Use `fuse` to make one."""

    def __init__(self, layers: list[tuple[str, nn.Module]]) -> None:
        self._steps = [
            (RULES[type(layer)], layer, {name: f"{prefix}.{name}".lstrip(".") for name in _tensor_names(layer)})
            for prefix, layer in _pool_before_relu(layers)
        ]
        self._works_in_place = any(getattr(layer, "inplace", False) for _, layer in layers)

    def __call__(self, weights: Weights, buffers: Weights, x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the outputs and the buffers as the pass left them. Every tensor has a row for each client."""
        x = x.clone() if self._works_in_place else x  # The batch may be used again.
        buffers = {name: rows.clone(memory_format=torch.contiguous_format) for name, rows in buffers.items()}
        tensors, clients, layout = {**weights, **buffers}, len(x), "stacked"
        for rule, layer, paths in self._steps:
            if rule.layout not in (layout, "either"):
                x, layout = _side_by_side(x) if layout == "stacked" else _stacked(x, clients), rule.layout
            x = rule.apply(layer, x, **{name: tensors[path] for name, path in paths.items()})
        return x if layout == "stacked" else _stacked(x, clients), buffers


def fuse(network: nn.Module) -> Fused | None:
    """The fused form of a plain chain of known layers. Anything that might behave otherwise gives None."""
    layers = list(_chain(network, ""))
    known = all(type(layer) in RULES and RULES[type(layer)].supports(layer) for _, layer in layers)
    names = [name for _, layer in layers for name in _tensor_names(layer)]
    untied = len(names) == len(_tensor_names(network)) and set(names) <= USUAL_TENSORS
    trainable = all(parameter.requires_grad for parameter in network.parameters())
    return Fused(layers) if known and untied and trainable and not any(map(_customised, network.modules())) else None


def _tensor_names(module: nn.Module) -> list[str]:
    return [name for name, _ in (*module.named_parameters(), *module.named_buffers())]


def _chain(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if type(module) is not nn.Sequential:
        yield prefix, module
        return
    # `named_children` would skip the second use of one layer.
    for name, child in module._modules.items():
        assert child is not None
        yield from _chain(child, f"{prefix}.{name}".lstrip("."))


def _customised(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or "forward" in vars(module)


def _pool_before_relu(layers: list[tuple[str, nn.Module]]) -> list[tuple[str, nn.Module]]:
    """The two commute, and pooling first leaves ReLU a quarter of the work."""
    layers = list(layers)
    for index in range(len(layers) - 1):
        if type(layers[index][1]) is nn.ReLU and type(layers[index + 1][1]) is nn.MaxPool2d:
            layers[index], layers[index + 1] = layers[index + 1], layers[index]
    return layers


def _side_by_side(x: Tensor) -> Tensor:
    _, samples, *_, height, width = x.shape
    channels_last = x.reshape(len(x), samples, -1, height, width).permute(1, 3, 4, 0, 2).contiguous()
    return channels_last.flatten(3).permute(0, 3, 1, 2)


def _stacked(x: Tensor, clients: int) -> Tensor:
    return x.unflatten(1, (clients, -1)).transpose(0, 1)
