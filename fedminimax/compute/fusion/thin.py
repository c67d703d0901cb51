"""Convolutions between an image's few channels and a feature map's many, on the processor.

oneDNN fills its vectors with output channels. Towards the image that leaves them nearly empty, and a matrix product
followed by `fold` is several times as fast. Two passes go that way: a generator's last layer, and the slope of a
discriminator's first.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from fedminimax.compute.fusion.layouts import side_by_side

MOST_CHANNELS = 4
Layer = nn.Conv2d | nn.ConvTranspose2d


def is_thin(layer: Layer, x: Tensor) -> bool:
    image_channels = layer.out_channels if layer.transposed else layer.in_channels
    plain = layer.groups == 1 and not isinstance(layer.padding, str) and layer.output_padding == (0, 0)
    return image_channels <= MOST_CHANNELS and plain and x.is_cpu and not torch.is_autocast_enabled("cpu")


def convolution(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The input's slope gets a branch of its own, which a pass that wants only the weights' never enters.
    y = _to_features(layer, x.detach(), weight, bias)
    return y.add_(_InputSlope.apply(x, layer, y.shape, [weight]))


def transposed_convolution(layer: nn.ConvTranspose2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    image = _Transposed.apply(x, weight, layer)
    return image if bias is None else image + bias.view(-1, 1, 1)


class _InputSlope(torch.autograd.Function):
    """Zeros, through which the convolution's slope flows to its input. In a list, the weight is no input of theirs."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Layer, shape: torch.Size, weight: list[Tensor]) -> Tensor:
        context.rest = (layer, weight[0], x.shape[2:])
        return x.new_zeros(()).expand(shape)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None, None]:
        layer, weight, sides = context.rest
        return _to_image(layer, slope, weight, sides), None, None, None


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, layer: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.layer = layer
        geometry = zip(x.shape[2:], layer.stride, layer.padding, layer.dilation, layer.kernel_size, strict=True)
        return _to_image(layer, x, weight, [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, s, p, d, k in geometry])

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), layer, slope = context.saved_tensors, context.layer, _channels_last(slope)
        geometry = (layer.stride, layer.padding, layer.dilation, len(weight))
        weight_slope = conv2d_weight(slope, weight.flatten(0, 1).shape, x, *geometry)
        return _to_features(layer, slope, weight, None), weight_slope.reshape(weight.shape), None


def _to_features(layer: Layer, image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.conv2d(
        image, weight.flatten(0, 1), bias, layer.stride, layer.padding, layer.dilation, len(weight)
    )


def _to_image(layer: Any, features: Tensor, weight: Tensor, sides: Any) -> Tensor:
    """`weight` is [clients, feature channels, image channels, height, width] for both kinds of layer."""
    clients, channels = weight.shape[:2]
    by_place = features.permute(0, 2, 3, 1).reshape(-1, clients, channels).permute(1, 2, 0)
    patches = torch.bmm(weight.flatten(2).mT, by_place).flatten(0, 1).unflatten(1, (len(features), -1)).transpose(0, 1)
    return _channels_last(
        functional.fold(patches, sides, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    )


def _channels_last(x: Tensor) -> Tensor:
    return side_by_side(x[None])
