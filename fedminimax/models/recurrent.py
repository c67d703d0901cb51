"""Differentiating recurrent layers on a GPU, where cuDNN's kernels for them have a backward pass only in training."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn


def recurrent_layers(*networks: nn.Module) -> list[nn.RNNBase]:
    return [layer for network in networks for layer in network.modules() if isinstance(layer, nn.RNNBase)]


def differentiable(layers: Sequence[nn.RNNBase]) -> AbstractContextManager[None]:
    """Return a context in which a pass through these layers can be differentiated, whichever mode they are in."""
    return nullcontext() if all(layer.training for layer in layers) else without_cudnn()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """`torch.backends.cudnn.flags` would also reset the other flags, and so turn TF32 on."""
    cudnn: Any = torch.backends.cudnn
    was_enabled, cudnn.enabled = cudnn.enabled, False
    try:
        yield
    finally:
        cudnn.enabled = was_enabled
