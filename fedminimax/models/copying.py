"""Copying a user's module together with the functions that refer to its layers."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

T = TypeVar("T")


def deep_copy(original: T, keeps_computed: bool = False) -> T:
    """Return a copy of a module, or of a record that holds one.

    `copy.deepcopy` shares functions, so a copy's `lambda x: self.first(x)` would call the original's layer. Here such a
    function is made anew. What it captures from outside the module, such as a hook's list of results, stays shared.

    A tensor that was computed from weights becomes a constant. With `keeps_computed` it still wants a gradient, so that
    a trial pass finds it as it would in the original.
    """
    leads_back = _leading_back_to(original)
    functions = [value for _, value in reachable(original) if isinstance(value, FunctionType) and leads_back(value)]
    captured = {id(cell): value for function in functions for cell, value in _captured(function) if leads_back(value)}
    cells = {key: CellType() for key in captured}
    twins = {function: _with_cells(function, cells) for function in functions}
    memo: dict[int, Any] = {id(function): twin for function, twin in twins.items()}
    # PyTorch does not copy a tensor that was computed from weights, such as the one that `weight_norm` keeps.
    computed = (value for _, value in reachable(original) if isinstance(value, Tensor) and not value.is_leaf)
    with torch.enable_grad():
        memo |= {id(tensor): tensor.detach().requires_grad_(keeps_computed).clone() for tensor in computed}
    result = copy.deepcopy(original, memo)
    for layer in (value for _, value in reachable(result) if isinstance(value, ScriptModule)):
        for weight in layer.parameters():
            if not weight.is_leaf:  # TorchScript's copy would pass its gradient on to the original.
                weight.detach_().requires_grad_()

    def carried_over(value: Any) -> Any:
        return copy.deepcopy(value, memo) if leads_back(value) else value

    for key, value in captured.items():
        cells[key].cell_contents = carried_over(value)
    for function, twin in twins.items():
        twin.__defaults__ = tuple(map(carried_over, function.__defaults__ or ()))
        twin.__kwdefaults__ = {name: carried_over(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return result


def _leading_back_to(original: Any) -> Callable[[Any], bool]:
    held = (value for _, value in reachable(original, stop_at=FunctionType))
    own = {id(value) for value in held if isinstance(value, nn.Module | Tensor)}
    return lambda value: any(id(each) in own for _, each in reachable(value, stop_at=nn.Module))


def reachable(root: Any, stop_at: type | tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield `root` and all that it holds, nearest first, each with a dotted path that leads to it."""
    queue, seen = [("", root)], {id(root)}
    for path, value in queue:
        yield path, value
        if isinstance(value, stop_at):
            continue
        for name, held in _held_by(value):
            if id(held) not in seen and not isinstance(held, str | int | float):
                seen.add(id(held))
                queue.append((f"{path}.{name}".strip("."), held))


def _held_by(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        return [*value._modules.items(), *value._parameters.items(), *vars(value).items()]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if is_dataclass(value) and not isinstance(value, type):
        return getattr(value, "__dict__", {}).items()
    if isinstance(value, partial):
        held = [value.func, value.args, value.keywords]
    elif isinstance(value, MethodType):
        held = [value.__self__]
    elif isinstance(value, FunctionType):
        held = [*(each for _, each in _captured(value)), value.__defaults__, value.__kwdefaults__]
    else:
        held = []
    return [("", each) for each in held]


def _captured(function: FunctionType) -> Iterator[tuple[CellType, Any]]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value.
            yield cell, cell.cell_contents


def _with_cells(function: FunctionType, cells: dict[int, CellType]) -> FunctionType:
    closure = tuple(cells.get(id(cell), cell) for cell in function.__closure__ or ())
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, None, closure)
    vars(twin).update(vars(function))
    return twin
