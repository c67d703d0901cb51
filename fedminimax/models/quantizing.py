"""Rewriting a network for `--quantize int8`. Its layers change class in place, and keep their `state_dict` keys."""

import copy
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from fedminimax.errors import InputError
from fedminimax.models.int8_layers import FoldedNorm1d, FoldedNorm2d, Int8Conv1d, Int8Conv2d, Int8Linear, Links

INT8_FORMS = {nn.Linear: Int8Linear, nn.Conv1d: Int8Conv1d, nn.Conv2d: Int8Conv2d}
FOLDED_FORMS = {nn.BatchNorm1d: FoldedNorm1d, nn.BatchNorm2d: FoldedNorm2d}
# Left in floats, these would keep the weights that quantizing is meant to shrink.
MULTIPLYING = (nn.Linear, _ConvNd, nn.Bilinear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
# Rounding before one of these is the same as rounding after it.
KEEP_THE_GRID = {
    *(nn.ReLU, nn.ReLU6, nn.MaxPool1d, nn.MaxPool2d, nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout, nn.Dropout2d),
    *(torch.relu, torch.flatten, functional.relu, functional.max_pool1d, functional.max_pool2d),
    *("relu", "flatten", "view", "reshape"),
}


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
        traced = fx.symbolic_trace(copy.deepcopy(network).eval())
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

    for node in (node for node in traced.graph.nodes if is_only_call(node, INT8_FORMS)):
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
