"""`--freeze`, and telling a network's head from its backbone."""

from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedminimax.errors import InputError, suggestion
from fedminimax.models.batch_norm import fix_statistics

BACKBONE = "backbone"


def head_of(network: nn.Module, examples: Tensor) -> set[str]:
    """The keys of the last layer with parameters that an input passes through."""
    layers = {name: layer for name, layer in network.named_modules() if list(layer.parameters(recurse=False))}
    order, modes = list(layers), {layer: layer.training for layer in network.modules()}

    def note(name: str, *_: Any) -> None:
        order.append(name)

    with ExitStack() as hooks, torch.no_grad():
        for name, layer in layers.items():
            if name and not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        network.eval()(examples.to(next(network.parameters()), copy=True))
    for layer, training in modes.items():
        layer.training = training
    return {key for key, _ in layers[order[-1]].named_parameters(order[-1], recurse=False)}


def freeze(network: nn.Module, names: Sequence[str], head: set[str]) -> int:
    """Freeze the layers or parameters with these names, which may hold `*`. Returns how many values that is."""
    trainable = {key: parameter for key, parameter in network.named_parameters() if parameter.requires_grad}
    chosen = {key for name in names for key in _keys(name, network, head)} & set(trainable)
    if chosen == set(trainable):
        raise InputError(f"--freeze {','.join(names)} leaves nothing to train. Name fewer layers.")
    for key in chosen:
        trainable[key].requires_grad_(False)
    for name, layer in network.named_modules():
        if isinstance(layer, _BatchNorm) and layer.track_running_stats and f"{name}.weight" in chosen:
            fix_statistics(name, layer)
    return sum(trainable[key].numel() for key in chosen)


def _keys(name: str, network: nn.Module, head: set[str]) -> list[str]:
    keys = [key for key, _ in network.named_parameters()]
    if found := [key for key in keys if fnmatchcase(key, name) or fnmatchcase(key, f"{name}.*")]:
        return found
    if name.lower() == BACKBONE and head:
        return [key for key in keys if key not in head]
    choices = [*[BACKBONE] * bool(head), *dict.fromkeys(key.partition(".")[0] for key in keys)]
    raise InputError(
        f"--freeze {name} names no layer of the model.{suggestion(name, choices)} Choose from: "
        f"{', '.join(choices[:20])}; or a part of one, as in {keys[0]}."
    )
