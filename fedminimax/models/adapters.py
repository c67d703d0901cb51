"""Hooks that let a user's network take its inputs as it likes them, and give one tensor. No weight changes its name."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fedminimax.errors import InputError
from fedminimax.utils.inputs import PACKED, Part, in_precision, made_up, unpacked

# `torch.compile` wraps a module, and holds it under this name.
COMPILED = "_orig_mod"
# The attribute that notes how a network's `inputs` are converted and which `ending` is undone, for its model file.
CONVERSIONS = "_conversions"


class Adapter:
    """A hook that keeps no state, and so does not stand in the way of stepping clients together."""

    __call__: Callable[..., Any]


class AsIntegers(Adapter):
    """Made-up inputs, and the whole numbers of an .npz, arrive as floats."""

    def __call__(self, network: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(x.long() if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs)


@dataclass(frozen=True)
class InPrecision(Adapter):
    """For a network whose first layers have another precision than those that are trained, as a bf16 base has."""

    dtype: torch.dtype

    def __call__(self, network: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(in_precision(x, self.dtype) if isinstance(x, Tensor) else x for x in inputs)


@dataclass(frozen=True)
class AsNamed:
    """Unpacks the inputs. They go by name, or in their order if the network knows none of the names."""

    parts: Sequence[Part]
    # Whether the network takes nothing else, so that a tensor of floats can only be made up.
    takes_only_these: bool

    def __call__(self, network: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        rows = inputs[0] if len(inputs) == 1 and not keywords and isinstance(inputs[0], Tensor) else None
        size = sum(part.size * part.type.itemsize for part in self.parts)
        if rows is None or rows.shape[1:] != (size,) or not (rows.dtype == PACKED or self.takes_only_these):
            return None
        named = unpacked(rows, self.parts) if rows.dtype == PACKED else made_up(rows, self.parts)
        precision = next(weight.dtype for weight in network.parameters() if weight.is_floating_point())
        named = {name: in_precision(x, precision) for name, x in named.items()}
        known = inspect.signature(getattr(network, COMPILED, network).forward).parameters
        if any(each.kind is each.VAR_KEYWORD for each in known.values()):
            return (), named
        if named.keys() & known.keys():
            return (), {name: x for name, x in named.items() if name in known}
        return ((named,) if len(known) == 1 else tuple(named.values())), {}


@dataclass(frozen=True)
class OneOutput(Adapter):
    key: str | int

    def __call__(self, network: nn.Module, inputs: Any, outputs: Any) -> Any:
        return outputs if isinstance(outputs, Tensor) else outputs[self.key]


@dataclass(frozen=True)
class FittingOutput(Adapter):
    """Chooses as `give_one_output` does, but in each pass. It is for a network that no trial pass has gone through."""

    # Of a tensor, and the number of rows.
    fits: Callable[[Tensor, int], bool]
    name: str

    def __call__(self, network: nn.Module, inputs: Any, keywords: dict[str, Any], outputs: Any) -> Any:
        if isinstance(outputs, Tensor):
            return outputs
        rows = len(next(each for each in tree_leaves((inputs, keywords)) if isinstance(each, Tensor)))
        return outputs[_key_of_scores(outputs, lambda scores: self.fits(scores, rows), self.name)]


def conversions_of(network: nn.Module) -> dict[str, str]:
    return dict(vars(network).get(CONVERSIONS, {}))


def note_conversion(network: nn.Module, **conversions: str) -> None:
    vars(network)[CONVERSIONS] = conversions_of(network) | conversions


def take_named(network: nn.Module, parts: Sequence[Part], takes_only_these: bool) -> None:
    if not any(isinstance(hook, AsNamed) for hook in network._forward_pre_hooks.values()):
        network.register_forward_pre_hook(AsNamed(parts, takes_only_these), with_kwargs=True)


def give_one_output(network: nn.Module, outputs: Any, fits: Callable[[Tensor], bool], name: str) -> None:
    network.register_forward_hook(OneOutput(_key_of_scores(outputs, fits, name)))


def _key_of_scores(outputs: Any, fits: Callable[[Tensor], bool], name: str) -> Any:
    """Of a tuple, a dictionary or a Hugging Face result: `logits`, or else the first tensor that has their shape."""
    items = dict(outputs) if isinstance(outputs, Mapping) else {}
    items |= dict(enumerate(outputs)) if isinstance(outputs, tuple | list) else {}
    fitting = [key for key, value in items.items() if isinstance(value, Tensor) and fits(value)]
    if "logits" not in items and not fitting:
        shapes = ", ".join(f"{key}: {tuple(x.shape)}" for key, x in items.items() if isinstance(x, Tensor))
        raise InputError(
            f"{name} returns a {type(outputs).__name__} ({shapes or 'with no tensor'}), and no part of it has an "
            "output for each class. Return such a tensor, alone or under the key logits."
        )
    return "logits" if "logits" in items else fitting[0]


def uncompiled_name(name: str) -> str:
    """Return the name that a layer or weight has without `torch.compile`."""
    return ".".join(word for word in name.split(".") if word != COMPILED)


def under_keys_of(own: Iterable[str], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights under a network's own keys, whether or not either network was compiled."""
    keys = {uncompiled_name(key): key for key in own}
    return {keys.get(uncompiled_name(key), key): weight for key, weight in weights.items()}


def each_tensor(outputs: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A network's outputs, of any nesting, as plain tuples and dictionaries."""
    if isinstance(outputs, Mapping):
        return {key: each_tensor(value, change) for key, value in outputs.items()}
    if isinstance(outputs, tuple | list):
        return tuple(each_tensor(value, change) for value in outputs)
    return change(outputs) if isinstance(outputs, Tensor) else outputs
