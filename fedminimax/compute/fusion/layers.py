"""The fused form of each layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedminimax.compute.fusion import thin
from fedminimax.compute.fusion.layouts import Layout, stacked
from fedminimax.models.chain import Span
from fedminimax.models.curves import Curves
from fedminimax.models.ensemble import Blend, Dense
from fedminimax.models.int8 import (
    FoldedNorm1d,
    FoldedNorm2d,
    Int8Conv2d,
    Int8Linear,
    QuantizationGrid,
    grid_of,
    observe,
    snapped_weight,
)
from fedminimax.models.row_gans import Component, Spread
from fedminimax.models.spectral_norm import SpectralConv2d, SpectralLinear, normalised
from fedminimax.models.tabular import Knots


@dataclass(frozen=True)
class Rule:
    layout: Layout
    # Called with the layer, the activations, and by name the layer's parameters and buffers.
    apply: Callable[..., Tensor]
    supports: Callable[[Any], bool] = lambda layer: True
    # Whether it also takes `generators`, one for each client.
    draws: bool = False


def _as_it_is(layer: nn.Module, x: Tensor) -> Tensor:
    return layer.forward(x)


def _per_sample(layer: nn.Module, x: Tensor) -> Tensor:
    return layer.forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class _Dense(torch.autograd.Function):
    """x·Wᵀ for each client. Autograd's own backward pass would give W's gradient transposed, which is slow to copy."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        y = torch.bmm(x, weight.mT)
        return y if bias is None else y.add_(bias.unsqueeze(1))

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        x, weight = context.saved_tensors
        if not x.dtype == weight.dtype == slope.dtype:  # Under autocast.
            x, weight = x.to(slope.dtype), weight.to(slope.dtype)
        slope, (needs_x, _, needs_bias) = slope.contiguous(), context.needs_input_grad
        return (
            torch.bmm(slope, weight) if needs_x else None,
            torch.bmm(slope.mT, x),
            slope.sum(1) if needs_bias else None,
        )


class SharedWeight(ABC):
    """Stands for a dense layer's weights where several rows of a group have the same ones. It gets no gradient."""

    @abstractmethod
    def times(self, x: Tensor) -> Tensor: ...


def _linear(layer: nn.Linear, x: Tensor, weight: Tensor | SharedWeight, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, SharedWeight):
        assert bias is not None
        return weight.times(x) + bias.view(len(x), *[1] * (x.dim() - 2), -1)
    if x.dim() == 3:
        return _Dense.apply(x, weight, bias)
    return _Dense.apply(x.flatten(1, -2), weight, bias).unflatten(1, x.shape[1:-1])


def _convolution(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.flatten()
    if x.requires_grad and thin.is_thin(layer, x):
        return thin.convolution(layer, x, weight, bias)
    groups = len(weight) * layer.groups
    return functional.conv2d(x, weight.flatten(0, 1), bias, layer.stride, layer.padding, layer.dilation, groups)


def _int8_linear(layer: nn.Linear, x: Tensor, weight: Tensor, input_ranges: Tensor, **bias: Tensor) -> Tensor:
    observe(input_ranges, *x.detach().flatten(1).aminmax(dim=1))
    grid = QuantizationGrid(*(part.view(-1, *[1] * (x.dim() - 1)) for part in grid_of(input_ranges)))
    return _linear(layer, grid.snapped(x), snapped_weight(weight, channel_dim=1), **bias)


def _int8_convolution(layer: nn.Conv2d, x: Tensor, weight: Tensor, input_ranges: Tensor, **bias: Tensor) -> Tensor:
    places = x.detach().permute(0, 2, 3, 1).flatten(0, 2)
    observe(input_ranges, places.amin(0).view(len(weight), -1).amin(1), places.amax(0).view(len(weight), -1).amax(1))
    grid = QuantizationGrid(
        *(part.repeat_interleave(layer.in_channels).view(-1, 1, 1) for part in grid_of(input_ranges))
    )
    return _convolution(layer, grid.snapped(x), snapped_weight(weight, channel_dim=1), **bias)


def _spectrally(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(layer: nn.Module, x: Tensor, weight: Tensor, singular_vector: Tensor, **bias: Tensor) -> Tensor:
        return plain(layer, x, normalised(weight, singular_vector, layer.training), **bias)

    return apply


def _transposed_convolution(layer: nn.ConvTranspose2d, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.flatten()
    if thin.is_thin(layer, x):
        return thin.transposed_convolution(layer, x, weight, bias)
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
    return stacked(_batch_norm(layer, x.transpose(0, 1).flatten(1, 2), **tensors), len(x))


def _group_norm(layer: nn.GroupNorm, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    y = functional.group_norm(x.flatten(0, 1), layer.num_groups, eps=layer.eps).reshape(x.shape)
    per_channel = (len(x), 1, layer.num_channels, *[1] * (x.dim() - 3))
    y = y if weight is None else y * weight.view(per_channel)
    return y if bias is None else y + bias.view(per_channel)


def _layer_norm(layer: nn.LayerNorm, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    y = functional.layer_norm(x, layer.normalized_shape, eps=layer.eps)
    per_client = (len(x), *[1] * (x.dim() - 1 - len(layer.normalized_shape)), *layer.normalized_shape)
    y = y if weight is None else y * weight.view(per_client)
    return y if bias is None else y + bias.view(per_client)


def _dropout(layer: nn.Dropout, x: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """Draws the masks that the layer would on a processor, one client at a time."""
    if not (layer.training and layer.p):
        return x
    masks = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    for mask, generator in zip(masks, generators, strict=True):
        mask.bernoulli_(1 - layer.p, generator=generator)
    return x * masks.div_(1 - layer.p)


def _is_usual_batch_norm(layer: Any) -> bool:
    return layer.training and layer.momentum is not None


USUAL_TENSORS = {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}
USUAL_TENSORS |= {"input_ranges", "singular_vector", "gates", "shares", "log_scale"}
ELEMENTWISE = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Tanh, nn.Sigmoid, nn.Identity)
RULES: dict[type[nn.Module], Rule] = {
    nn.Linear: Rule("stacked", _linear),
    nn.Conv2d: Rule("side by side", _convolution, lambda layer: layer.padding_mode == "zeros"),
    nn.ConvTranspose2d: Rule("side by side", _transposed_convolution),
    nn.BatchNorm1d: Rule("stacked", _stacked_batch_norm, _is_usual_batch_norm),
    nn.BatchNorm2d: Rule("side by side", _batch_norm, _is_usual_batch_norm),
    nn.GroupNorm: Rule("stacked", _group_norm),
    nn.LayerNorm: Rule("stacked", _layer_norm),
    nn.Dropout: Rule("stacked", _dropout, lambda layer: layer.p < 1, draws=True),
    nn.AdaptiveAvgPool2d: Rule("side by side", _as_it_is),
    nn.Upsample: Rule("side by side", _as_it_is),
    nn.MaxPool2d: Rule("side by side", _as_it_is),
    nn.AvgPool2d: Rule("side by side", _as_it_is),
    nn.Flatten: Rule("stacked", _per_sample, lambda layer: layer.start_dim >= 1),
    nn.Unflatten: Rule("stacked", _per_sample),
    **{kind: Rule("either", _as_it_is) for kind in ELEMENTWISE},
}
RULES |= {
    Int8Linear: Rule("stacked", _int8_linear),
    Int8Conv2d: Rule("side by side", _int8_convolution, RULES[nn.Conv2d].supports),
    SpectralLinear: Rule("stacked", _spectrally(_linear)),
    SpectralConv2d: Rule("side by side", _spectrally(_convolution), RULES[nn.Conv2d].supports),
    Knots: Rule("stacked", _as_it_is),
    Component: Rule("stacked", _as_it_is),
    Spread: Rule("stacked", _as_it_is),
    Span: Rule("stacked", _as_it_is),
    Dense: Rule("stacked", Dense.of_clients),
    Curves: Rule("stacked", Curves.of_clients),
    Blend: Rule("stacked", Blend.of_clients),
    FoldedNorm1d: RULES[nn.BatchNorm1d],
    FoldedNorm2d: RULES[nn.BatchNorm2d],
}
