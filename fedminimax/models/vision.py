"""torchvision's classifiers, with random weights, fitted to the data's channels and size."""

from typing import Any

from torch import nn

from fedminimax.models.classifiers import as_image, channels_of

Shape = tuple[int, ...]
SMALLEST_SIDE = 8
# These networks were made for 224×224, and start by dropping most of the resolution. Up to this side they keep it.
SMALL_SIDE = 64


def resnet18(input_shape: Shape, outputs: int) -> nn.Module:
    return _build("resnet18", input_shape, outputs, stem="conv1", pool="maxpool")


def resnet34(input_shape: Shape, outputs: int) -> nn.Module:
    return _build("resnet34", input_shape, outputs, stem="conv1", pool="maxpool")


def resnet50(input_shape: Shape, outputs: int) -> nn.Module:
    return _build("resnet50", input_shape, outputs, stem="conv1", pool="maxpool")


def densenet121(input_shape: Shape, outputs: int) -> nn.Module:
    return _build("densenet121", input_shape, outputs, stem="features.conv0", pool="features.pool0")


def mobilenet_v2(input_shape: Shape, outputs: int) -> nn.Module:
    network = _build("mobilenet_v2", input_shape, outputs, stem="features.0.0")
    if min(input_shape[-2:]) <= SMALL_SIDE:
        # It has no pooling to take out. Its second halving is a stride.
        halving: Any = next(layer for layer in network.modules() if getattr(layer, "stride", None) == (2, 2))
        halving.stride = (1, 1)
    return network


def _build(name: str, input_shape: Shape, outputs: int, stem: str, pool: str = "") -> nn.Module:
    add_channel = as_image(name.replace("_", "-"), input_shape, SMALLEST_SIDE)
    from torchvision.models import get_model  # It takes seconds to import.

    network: nn.Module = get_model(name, weights=None, num_classes=outputs)
    original: Any = network.get_submodule(stem)
    is_small = min(input_shape[-2:]) <= SMALL_SIDE
    kernel, stride, padding = (3, 1, 1) if is_small else (original.kernel_size, original.stride, original.padding)
    first = nn.Conv2d(channels_of(input_shape), original.out_channels, kernel, stride, padding, bias=False)
    nn.init.kaiming_normal_(first.weight, mode="fan_out")
    network.set_submodule(stem, first)
    if is_small and pool:
        network.set_submodule(pool, nn.Identity())
    return nn.Sequential(*add_channel, network) if add_channel else network
