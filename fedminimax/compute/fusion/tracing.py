"""A network as a graph of operations, with the shape of every value."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from fedminimax.compute.fusion.layers import RULES
from fedminimax.models.input_scaling import InputScaling, scaling_before

# A value that is the same at both batch sizes is taken for a constant.
BATCH_SIZES = (2, 3)


class NotFusableError(Exception):
    """The network might behave otherwise when fused."""


@dataclass(frozen=True)
class Trace:
    nodes: list[fx.Node]
    # The shape of one sample, for each node that gives a tensor with a row for each sample.
    shapes: dict[fx.Node, tuple[int, ...]]
    constants: dict[fx.Node, Any]


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) in RULES or super().is_leaf_module(m, module_qualified_name)

    def create_node(self, *arguments: Any, **keywords: Any) -> fx.Node:
        # A graph does not record these.
        if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise NotFusableError("it switches gradients or precision")
        return super().create_node(*arguments, **keywords)


def trace(network: nn.Module, example: Tensor) -> Trace:
    """`network` is run, so pass a copy. `example` has three samples."""
    if any(is_customised(layer, harmless=InputScaling) for layer in network.modules()):
        raise NotFusableError("it has hooks")
    before = whole_state(network), torch.get_rng_state().tolist()
    with torch.enable_grad():
        graph = _Tracer().trace(network)
    # A graph holds what Python decided once: a counter or a coin toss in `forward` would be frozen.
    if (whole_state(network), torch.get_rng_state().tolist()) != before:
        raise NotFusableError("its forward method keeps state or draws random numbers")
    # The graph starts inside the network, past its own hooks.
    scaling = scaling_before(network)
    example = scaling.scaled(example) if scaling else example
    runs = [_values(network, graph, example[:size].clone()) for size in BATCH_SIZES]
    shapes, constants = {}, {}
    for node in graph.nodes:
        small, large = (run[node] for run in runs)
        if isinstance(small, Tensor):
            if (small.shape[:1], large.shape) != (BATCH_SIZES[:1], (BATCH_SIZES[1], *small.shape[1:])):
                raise NotFusableError(f"{node.name} has no row for each sample")
            shapes[node] = tuple(small.shape[1:])
        elif isinstance(small, int | float | torch.Size) and small == large:
            constants[node] = small
    return Trace(list(graph.nodes), shapes, constants)


def _values(network: nn.Module, graph: fx.Graph, x: Tensor) -> dict[fx.Node, Any]:
    interpreter = fx.Interpreter(network, garbage_collect_values=False, graph=graph)
    with torch.no_grad():
        interpreter.run(x)
    return dict(interpreter.env)


def is_customised(module: nn.Module, harmless: type | tuple[type, ...] = ()) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return not all(isinstance(hook, harmless) for each in hooks for hook in each.values()) or "forward" in vars(module)


def state_but_buffers(network: nn.Module) -> tuple[Any, ...]:
    """Return a summary of what a pass might change, beside the network's buffers and PyTorch's generator."""
    attributes = [{name: _summary(value) for name, value in vars(layer).items()} for layer in network.modules()]
    generators = random.getstate(), [np.asarray(part).tolist() for part in np.random.get_state()]
    return attributes, list(map(_summary, network.parameters())), generators


def whole_state(network: nn.Module) -> tuple[Any, ...]:
    return state_but_buffers(network), list(map(_summary, network.buffers()))


def _summary(value: Any) -> Any:
    if isinstance(value, Tensor):
        return id(value), value._version
    return (id(value), len(value)) if isinstance(value, list | dict | set) else id(value)
