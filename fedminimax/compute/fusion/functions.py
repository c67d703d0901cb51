"""The fused forms of the functions and tensor methods that a `forward` method calls."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fedminimax.compute.fusion.layouts import Layout
from fedminimax.compute.fusion.tracing import NotFusableError, Trace


def _with_methods(*names: str) -> set[Any]:
    """Each name as a tensor method, and as a function of `torch`, `torch.nn.functional` and `operator`."""
    functions = {getattr(home, name, None) for home in (torch, functional, operator) for name in names}
    return {*names, *functions} - {None}


ELEMENTWISE = _with_methods("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "softplus", "tanh", "sigmoid")
ELEMENTWISE |= _with_methods("add", "sub", "mul", "div", "truediv", "neg", "abs", "exp", "sin", "contiguous")
POOLS = _with_methods("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d")
RESHAPES = _with_methods("view", "reshape", "flatten", "squeeze", "unsqueeze")
# These take a `dim` second, which must not be that of the samples.
ALONG_A_DIMENSION = _with_methods("cat", "mean", "sum", "softmax", "log_softmax")


class Call(NamedTuple):
    layout: Layout
    inputs: list[fx.Node]
    apply: Callable[..., Tensor]


def as_layer(node: fx.Node) -> nn.Module | None:
    """The layer that does what this call does, where only the layer has a fused form."""
    if node.target is functional.dropout:
        return nn.Dropout(node.kwargs["p"]).train(bool(node.kwargs["training"]))  # type: ignore[arg-type]
    return None


def fused_call(node: fx.Node, trace: Trace) -> Call:
    target, inputs = node.target, [source for source in node.all_input_nodes if source in trace.shapes]
    if target in RESHAPES and len(inputs) == 1:
        return Call("stacked", inputs, partial(_reshaped, trace.shapes[node]))
    if any(source not in (*inputs, *trace.constants) for source in node.all_input_nodes):
        raise NotFusableError(f"{node.name} depends on the batch size")
    arguments, keywords = fx.map_arg((node.args, node.kwargs), lambda source: trace.constants.get(source, source))
    function = getattr(Tensor, target) if isinstance(target, str) else target
    shapes = {trace.shapes[source] for source in inputs}
    if target in POOLS and len(trace.shapes[node]) == 3:
        return Call("side by side", inputs, _bound(function, arguments, keywords, inputs))
    if target in ELEMENTWISE and len(set(map(len, shapes))) == 1:
        return Call("either" if len(shapes) == 1 else "stacked", inputs, _bound(function, arguments, keywords, inputs))
    if target in ALONG_A_DIMENSION and len(arguments) <= 2:
        dim: Any = arguments[1] if len(arguments) == 2 else keywords.get("dim")
        keywords = {**keywords, "dim": _after_clients(dim, dimensions=1 + len(shapes.pop()))}
        return Call("stacked", inputs, _bound(function, arguments[:1], keywords, inputs))
    raise NotFusableError(f"{node.name} has no fused form")


def _reshaped(shape: tuple[int, ...], x: Tensor) -> Tensor:
    return x.reshape(x.shape[:2] + shape)


def _after_clients(dim: Any, dimensions: int) -> Any:
    if isinstance(dim, list | tuple):
        return [_after_clients(each, dimensions) for each in dim]
    if dim is None or dim % dimensions == 0:
        raise NotFusableError("samples are mixed")
    return dim % dimensions + 1


def _bound(function: Any, arguments: Any, keywords: Any, inputs: list[fx.Node]) -> Callable[..., Tensor]:
    def call(*values: Tensor) -> Tensor:
        filled, named = fx.map_arg((arguments, keywords), lambda source: values[inputs.index(source)])
        return function(*filled, **named)

    return call
