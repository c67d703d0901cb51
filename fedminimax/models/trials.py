"""Trial passes of one network, in evaluation mode and without gradients. They leave it as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedminimax.models.false_warnings import without_gradients
from fedminimax.models.modes import Modes
from fedminimax.models.traces import traceless
from fedminimax.utils.inputs import in_precision


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    modes = Modes(network)
    modes.evaluate()
    try:
        with traceless(network), without_gradients():
            yield
    finally:
        modes.restore()


def as_input(network: nn.Module, rows: Tensor) -> Tensor:
    """Return a copy of the rows, on the device and in the precision of the first real weight that trains."""
    weight = min((weight for weight in network.parameters() if weight.requires_grad), key=Tensor.is_complex)
    return in_precision(rows.to(weight.device, copy=True), weight.dtype)


def trial_outputs(network: nn.Module, rows: Tensor) -> Any:
    with evaluating(network):
        return network(as_input(network, rows))


def layers_called(network: nn.Module, rows: Tensor) -> list[nn.Module]:
    """Return the layers that hold weights, in the order in which they finish. A scripted one cannot be watched."""
    called: list[nn.Module] = []
    with ExitStack() as hooks:
        for layer in network.modules():
            if list(layer.parameters(recurse=False)) and not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(lambda layer, *_: called.append(layer)))
        trial_outputs(network, rows)
    return called
