"""A traced network, replayed for many clients at once."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from fedminimax.compute.fusion.functions import as_layer, fused_call
from fedminimax.compute.fusion.layers import RULES, USUAL_TENSORS
from fedminimax.compute.fusion.layouts import Layout, side_by_side, stacked
from fedminimax.compute.fusion.tracing import BATCH_SIZES, NotFusableError, Trace, trace
from fedminimax.distributed.devices import CPU
from fedminimax.models.copying import deep_copy
from fedminimax.models.input_scaling import scaling_before
from fedminimax.utils.randomness import borrowed_generators, seed_torch

Weights = Mapping[str, Tensor]
# Loose enough for an int8 layer whose input rounds the other way.
AGREEMENT = 0.02


@dataclass
class Step:
    apply: Callable[..., Tensor]
    # Earlier steps by number, the network's input being 0.
    inputs: list[int]
    layout: Layout
    # The keyword for each of the network's tensors, or of the pass's own values, that it takes.
    takes: dict[str, str] = field(default_factory=dict)
    # The values that no later step needs.
    frees: list[int] = field(default_factory=list)


class Fused:
    """Use `fuse` to make one."""

    def __init__(self, network: nn.Module, traced: Trace) -> None:
        self._steps = [Step(torch.clone, [], "stacked")]
        self._works_in_place = any(getattr(layer, "inplace", False) for layer in network.modules())
        numbers: dict[fx.Node, int] = {}
        for node in _pool_before_relu(network, traced.nodes):
            self._works_in_place |= bool(node.kwargs.get("inplace"))
            if node.op == "placeholder":
                numbers[node] = self._scaled_for(network, 0)
            elif node.op == "output":
                self._add(lambda x: x, [numbers[node.args[0]]], "stacked")  # type: ignore[index]
            elif layer := network.get_submodule(str(node.target)) if node.op == "call_module" else as_layer(node):
                numbers[node] = self._add_layer(layer, node, numbers, traced)
            elif node in traced.shapes:
                layout, inputs, apply = fused_call(node, traced)
                numbers[node] = self._add(apply, [numbers[source] for source in inputs], layout)
        last_users = {number: step for step in self._steps for number in step.inputs}
        for number, step in last_users.items():
            step.frees.append(number)
        self.draws = any("generators" in step.takes for step in self._steps)

    def __call__(
        self, weights: Weights, buffers: Weights, x: Tensor, generators: Sequence[torch.Generator] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the outputs and the buffers as the pass left them. Everything has a row for each client."""
        buffers = {name: rows.clone(memory_format=torch.contiguous_format) for name, rows in buffers.items()}
        known = {**weights, **buffers, ".clients": len(x), ".generators": generators}
        values: list[Any] = [x.clone() if self._works_in_place else x]  # The batch may be used again.
        for step in self._steps[1:]:
            keywords = {keyword: known[name] for keyword, name in step.takes.items()}
            values.append(step.apply(*[values[number] for number in step.inputs], **keywords))
            for number in step.frees:
                values[number] = None
        return values[-1], buffers

    def _add_layer(self, layer: nn.Module, node: fx.Node, numbers: dict[fx.Node, int], traced: Trace) -> int:
        rule, names = RULES.get(type(layer)), _tensor_names(layer)
        (source,) = node.all_input_nodes
        if not (rule and rule.supports(layer) and set(names) <= USUAL_TENSORS):
            raise NotFusableError(f"{node.name} has no fused form")
        if rule.layout == "side by side" and len(traced.shapes[source]) != 3:
            raise NotFusableError(f"{node.name} is given no images")
        takes = {name: f"{node.target}.{name}" for name in names} | (
            {"generators": ".generators"} if rule.draws else {}
        )
        return self._add(partial(rule.apply, layer), [self._scaled_for(layer, numbers[source])], rule.layout, takes)

    def _scaled_for(self, layer: nn.Module, number: int) -> int:
        """Return the step whose value the layer takes. No fused step calls a hook."""
        scaling = scaling_before(layer)
        return self._add(scaling.scaled, [number], "stacked") if scaling else number

    def _add(self, apply: Callable[..., Tensor], inputs: list[int], layout: Layout, takes: Any = None) -> int:
        layout = self._steps[inputs[0]].layout if layout == "either" else layout
        inputs = [self._in_layout(number, layout) for number in inputs]
        self._steps.append(Step(apply, inputs, layout, takes or {}))
        return len(self._steps) - 1

    def _in_layout(self, number: int, layout: Layout) -> int:
        if self._steps[number].layout == layout:
            return number
        turn = Step(stacked, [number], layout, {"clients": ".clients"}) if layout == "stacked" else None
        self._steps.append(turn or Step(side_by_side, [number], layout))
        return len(self._steps) - 1


def fuse(network: nn.Module, sample_shape: tuple[int, ...]) -> Fused | None:
    """The network's fused form. Anything that might behave otherwise gives None."""
    parameters = list(network.parameters())
    if not (parameters and all(parameter.requires_grad for parameter in parameters)):
        return None
    try:
        # On the processor, where Dropout draws the masks that its fused form does. A GPU's own kernel does not.
        with borrowed_generators(0, CPU), warnings.catch_warnings(action="ignore"):
            example = torch.randn(max(BATCH_SIZES), *sample_shape, dtype=parameters[0].dtype)
            return _checked(deep_copy(network).cpu(), example)
    except Exception:  # Tracing runs the user's code on stand-ins, where it can fail in any way.
        return None


@torch.no_grad()
def _checked(network: nn.Module, example: Tensor) -> Fused | None:
    fused = Fused(network, trace(network, example))
    weights = {name: tensor[None] for name, tensor in network.named_parameters()}
    buffers = {name: tensor[None] for name, tensor in network.named_buffers()}
    actual = fused(weights, buffers, example[None], [torch.Generator().manual_seed(0)])[0][0]
    seed_torch(0, CPU)
    expected = network(example.clone())
    network.to("meta")  # The fused form keeps the copy's layers only for their settings.
    return (
        fused if actual.shape == expected.shape and (actual - expected).norm() <= AGREEMENT * expected.norm() else None
    )


def _tensor_names(module: nn.Module) -> list[str]:
    return [name for name, _ in (*module.named_parameters(), *module.named_buffers())]


def _pool_before_relu(network: nn.Module, nodes: list[fx.Node]) -> list[fx.Node]:
    """The two commute, and pooling first leaves ReLU a quarter of the work."""

    def is_a(kind: type[nn.Module], node: fx.Node) -> bool:
        return node.op == "call_module" and type(network.get_submodule(str(node.target))) is kind

    for node in nodes:
        if is_a(nn.ReLU, node) and len(node.users) == 1 and is_a(nn.MaxPool2d, pool := next(iter(node.users))):
            node.target, pool.target = pool.target, node.target
    return nodes
