"""The built-in classifiers. Each is a factory `name(input_shape, outputs, ...)`, as a user's model is.

torchvision's have random weights, and are fitted to the data's channels and size.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from fedminimax.errors import InputError

Shape = tuple[int, ...]
SMALLEST_SIDE = 8
# torchvision's networks were made for 224×224, and start by dropping most of the resolution. Up to here they keep it.
SMALL_SIDE = 64


def linear(input_shape: Shape, outputs: int) -> nn.Module:
    return mlp(input_shape, outputs, hidden=())


def mlp(input_shape: Shape, outputs: int, hidden: int | Sequence[int] = (200, 200)) -> nn.Module:
    return nn.Sequential(nn.Flatten(), *_dense(math.prod(input_shape), *widths_of(hidden), outputs))


def widths_of(hidden: int | Sequence[int]) -> list[int]:
    widths = [hidden] if isinstance(hidden, int) else list(hidden)
    if not all(isinstance(width, int) and width > 0 for width in widths):
        raise InputError(f"--model-args: hidden takes positive whole numbers, as in hidden=64,32; got {hidden!r}.")
    return widths


def lenet(input_shape: Shape, outputs: int, last_relu: bool = False) -> nn.Module:
    """LeNet-5. The CDMA paper ends it with a ReLU, which can cut the score's gradient off for good."""
    features = nn.Sequential(
        *_as_image("lenet", input_shape, smallest_side=16),
        *(nn.Conv2d(_channels_of(input_shape), 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        nn.Flatten(),
    )
    head = _dense(_width(features, input_shape), 120, 84, outputs)
    return nn.Sequential(*features, *head, *([nn.ReLU()] if last_relu else []))


def strided_cnn(input_shape: Shape, outputs: int) -> nn.Module:
    """Wong and Kolter's (ICML 2018). At about LeNet's cost, it has the channels that withstanding an attack takes."""
    features = nn.Sequential(
        *_as_image("strided-cnn", input_shape, smallest_side=4),
        *(nn.Conv2d(_channels_of(input_shape), 16, 4, 2, 1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        nn.Flatten(),
    )
    return nn.Sequential(*features, *_dense(_width(features, input_shape), 100, outputs))


def cifar_net(input_shape: Shape, outputs: int) -> nn.Module:
    features = nn.Sequential(
        *_as_image("cifar-net", input_shape, smallest_side=18),
        *(nn.Conv2d(_channels_of(input_shape), 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3), nn.ReLU()),
        nn.Flatten(),
    )
    return nn.Sequential(*features, *_dense(_width(features, input_shape), 64, outputs))


def four_conv(input_shape: Shape, outputs: int) -> nn.Module:
    layers, channels = _as_image("four-conv", input_shape, smallest_side=4), _channels_of(input_shape)
    for index, inputs in enumerate((channels, 64, 64, 64)):
        layers += [nn.Conv2d(inputs, 64, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(64)]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.25)] if index % 2 else []
    width = 64 * (input_shape[-2] // 4) * (input_shape[-1] // 4)
    return nn.Sequential(
        *layers, nn.Flatten(), *_dense(width, 128, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, outputs)
    )


def can_cnn(input_shape: Shape, outputs: int, width: int = 64) -> nn.Module:
    """Reads each frame of a CAN window, then compares neighbours, and keeps the strongest finding wherever it lies."""
    if len(input_shape) != 3 or input_shape[1] != 1:
        raise InputError(
            f"--model can-cnn needs windows of shape (channels, 1, frames), as a CAN log gives, but the samples have "
            f"shape {input_shape}. Use --model mlp."
        )
    channels, _, frames = input_shape
    convolutions = (
        nn.Conv2d(channels, width, 1, bias=False),
        nn.Conv2d(width, 3 * width // 2, (1, 3), stride=(1, 2), padding=(0, 1), bias=False),
        nn.Conv2d(3 * width // 2, 2 * width, (1, 3), stride=(1, 2), padding=(0, 1), bias=False),
    )
    features = [layer for each in convolutions for layer in (each, nn.BatchNorm2d(each.out_channels), nn.ReLU())]
    # Unlike an average, a maximum stays on the integer grid, and one injected frame is enough to move it.
    return nn.Sequential(
        *features, nn.MaxPool2d((1, math.ceil(frames / 4))), nn.Flatten(), nn.Linear(2 * width, outputs)
    )


def resnet18(input_shape: Shape, outputs: int) -> nn.Module:
    return _torchvision("resnet18", input_shape, outputs, stem="conv1", pool="maxpool")


def resnet34(input_shape: Shape, outputs: int) -> nn.Module:
    return _torchvision("resnet34", input_shape, outputs, stem="conv1", pool="maxpool")


def resnet50(input_shape: Shape, outputs: int) -> nn.Module:
    return _torchvision("resnet50", input_shape, outputs, stem="conv1", pool="maxpool")


def densenet121(input_shape: Shape, outputs: int) -> nn.Module:
    return _torchvision("densenet121", input_shape, outputs, stem="features.conv0", pool="features.pool0")


def mobilenet_v2(input_shape: Shape, outputs: int) -> nn.Module:
    network = _torchvision("mobilenet_v2", input_shape, outputs, stem="features.0.0")
    if min(input_shape[-2:]) <= SMALL_SIDE:
        # It has no pooling to take out. Its second halving is a stride.
        halving: Any = next(layer for layer in network.modules() if getattr(layer, "stride", None) == (2, 2))
        halving.stride = (1, 1)
    return network


def _torchvision(name: str, input_shape: Shape, outputs: int, stem: str, pool: str = "") -> nn.Module:
    add_channel = _as_image(name.replace("_", "-"), input_shape, SMALLEST_SIDE)
    from torchvision.models import get_model  # It takes seconds to import.

    network: nn.Module = get_model(name, weights=None, num_classes=outputs)
    original: Any = network.get_submodule(stem)
    is_small = min(input_shape[-2:]) <= SMALL_SIDE
    kernel, stride, padding = (3, 1, 1) if is_small else (original.kernel_size, original.stride, original.padding)
    first = nn.Conv2d(_channels_of(input_shape), original.out_channels, kernel, stride, padding, bias=False)
    nn.init.kaiming_normal_(first.weight, mode="fan_out")
    network.set_submodule(stem, first)
    if is_small and pool:
        network.set_submodule(pool, nn.Identity())
    return nn.Sequential(*add_channel, network) if add_channel else network


def _dense(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return layers[:-1]


def _channels_of(input_shape: Shape) -> int:
    return input_shape[0] if len(input_shape) == 3 else 1


def _as_image(name: str, input_shape: Shape, smallest_side: int) -> list[nn.Module]:
    """The layers, if any, that give the input a channel dimension."""
    if len(input_shape) not in (2, 3) or min(input_shape[-2:]) < smallest_side:
        channels_last = len(input_shape) == 3 and input_shape[2] <= 4
        fix = "Save x.transpose(0, 3, 1, 2)." if channels_last else "Use --model mlp."
        raise InputError(
            f"--model {name} needs images of shape (channels, height, width) and at least "
            f"{smallest_side}×{smallest_side} pixels, but the samples have shape {input_shape}. {fix}"
        )
    return [nn.Unflatten(1, (1, input_shape[0]))] if len(input_shape) == 2 else []


def _width(features: nn.Module, input_shape: Shape) -> int:
    return features(torch.zeros(1, *input_shape)).shape[1]
