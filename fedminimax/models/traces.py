"""Taking back what a call has done to a network."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode

ABSENT = object()


class Snapshot:
    """The layers' attributes, buffers and trainable weights. Frozen weights may be too large to copy."""

    def __init__(self, networks: Iterable[nn.Module]) -> None:
        self._layers = {layer: _LayerSnapshot(layer) for network in networks for layer in network.modules()}

    def restore(self, besides: Collection[nn.Module] = ()) -> None:
        """A layer that has built weights or buffers stays as it is, as do those around it, which may have noted so."""
        built = {layer for layer, was in self._layers.items() if was.shapes != _shapes(layer)}
        for layer, was in self._layers.items():
            if not (layer in besides or (built and built.intersection(layer.modules()))):
                was.restore()


@contextmanager
def traceless(*networks: nn.Module) -> Iterator[None]:
    """Passes within it leave nothing in the networks, but for what a lazy layer builds."""
    snapshot = Snapshot(networks)
    try:
        yield
    finally:
        snapshot.restore()


def undoably(change: Callable[[], object], network: nn.Module, undo: ExitStack) -> None:
    """Make a change to the network. Closing `undo` takes back just that change, to the bit."""
    tables = [(table, dict(table)) for layer in network.modules() for table in _tables(layer)]
    contents = [(weight, weight.data) for weight in network.parameters() if not is_lazy(weight)]
    with _Journal(undo):
        change()
    for weight, data in contents:
        if weight.data_ptr() != data.data_ptr():
            undo.callback(setattr, weight, "data", data)
    for table, was in tables:
        for key in table.keys() - was.keys():
            undo.callback(table.pop, key, None)
        undo.callback(table.update, {key: old for key, old in was.items() if table.get(key, ABSENT) is not old})


class _LayerSnapshot:
    def __init__(self, layer: nn.Module) -> None:
        self.shapes = _shapes(layer)
        attributes = vars(layer).values()
        self._tables = [(table, dict(table)) for table in _tables(layer)]
        self._lists = [(each, list(each)) for each in attributes if type(each) is list]
        trainable = (weight for weight in layer.parameters(recurse=False) if weight.requires_grad)
        tensors = (*trainable, *layer.buffers(recurse=False))
        self._values = [(tensor, tensor.detach().clone()) for tensor in tensors if not is_lazy(tensor)]

    def restore(self) -> None:
        for table, was in self._tables:
            table.clear()
            table.update(was)
        for own, items in self._lists:
            own[:] = items
        for tensor, values in self._values:
            _put_back(tensor, values)


class _Journal(TorchDispatchMode):
    """Copies each tensor before it is written to. A tensor's version would miss a write through its `data`."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        formals = function._schema.arguments
        given = dict(zip((formal.name for formal in formals), arguments, strict=False)) | (keywords or {})
        for formal in formals:
            target = given.get(formal.name)
            if formal.is_write and isinstance(target, Tensor):
                self._undo.callback(_put_back, target, target.clone())
        return function(*arguments, **keywords or {})


@torch.no_grad()
def _put_back(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape:
        tensor.copy_(values)


def _tables(layer: nn.Module) -> list[dict[Any, Any]]:
    """Return its attributes, and the dictionaries among them, which hold its weights, buffers and layers too."""
    dictionaries = (each for each in vars(layer).values() if isinstance(each, dict))
    return [vars(layer), *(each for each in dictionaries if type(each).__module__ in ("builtins", "collections"))]


def _shapes(layer: nn.Module) -> dict[str, Any]:
    tensors = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
    shapes = {name: None if is_lazy(tensor) else tensor.shape for name, tensor in tensors}
    return shapes | dict.fromkeys(name for name, _ in layer.named_children())
