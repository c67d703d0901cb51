"""Differentiating a user's own modules, and reading the graph that autograd has recorded of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


def gradients_of(total: Tensor, weights: Sequence[Tensor], keep_graph: bool = False) -> list[Tensor | None]:
    """Return what `total.backward()` would leave in each weight's `grad`. It is None if no gradient reaches it."""
    if not (total.requires_grad and weights):
        return [None] * len(weights)
    if not any(isinstance(node, BackwardCFunction) for node in _nodes_behind(total)):
        return list(torch.autograd.grad(total, weights, retain_graph=keep_graph, allow_unused=True))
    # A custom function may hide weights from the graph and run a backward pass of its own, as re-entrant checkpointing
    # does. Only `backward` finds those. It is not used always, since it also differentiates by the other player.
    for weight in weights:
        weight.grad = None
    torch.autograd.backward(total, retain_graph=keep_graph)
    gradients = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    return gradients


def leaves_of(result: Tensor) -> set[Tensor]:
    """Return the tensors that want a gradient and that `result` was computed from."""
    return {node.variable for node in _nodes_behind(result) if hasattr(node, "variable")}


def among_causes(result: Tensor, computed: Iterable[Tensor]) -> list[Tensor]:
    """Return those of these computed tensors through which `result` has a gradient."""
    nodes = set(_nodes_behind(result))
    return [tensor for tensor in computed if tensor.grad_fn in nodes]


def _nodes_behind(result: Tensor) -> Iterator[Any]:
    waiting, seen = [result.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            yield node
