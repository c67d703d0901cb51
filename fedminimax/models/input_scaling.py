"""The scaling of arrays and images, as the first step of a network.

Rows stay in their own units everywhere else, so an attack's radius, a trained module and its ONNX file all take them as
they are. It is a hook, which adds no key to the weights and nothing to what clients send.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedminimax.errors import InputError
from fedminimax.models.adapters import Adapter
from fedminimax.models.hub import drop_normalisation

# For each input of a flat row, for each channel, or once for all: the fields of a `Scaling` in `data.tabular.encoding`.
Scales = Sequence[Mapping[str, Any]]
Shape = tuple[int, ...]


class _Constants(NamedTuple):
    mean: Tensor
    scale: Tensor
    lowest: Tensor
    highest: Tensor
    knee: Tensor
    has_knee: Tensor
    # The value of each spike, and the place of its input.
    spikes: Tensor
    places: Tensor


class InputScaling(Adapter):
    """It gives the inputs that a table's numbers have: all the levels, and after them a flag for each spike."""

    def __init__(self, scales: Scales, shape: Shape) -> None:
        """`shape` is that of a row."""
        is_grey_for_colour = len(shape) == 3 and (len(scales), shape[0]) == (3, 1)
        if len(scales) not in (1, shape[0]) and not is_grey_for_colour:
            raise InputError(
                f"the model scales {len(scales):,} inputs or channels, and a row has shape {shape}. Use rows like "
                "those that it was trained on, or leave --init out."
            )
        self._scales, self._dims = scales, len(shape)
        self._spikes = [(place, value) for place, each in enumerate(scales) for value in each["spikes"]]
        self._has_knees = any(each["knee"] for each in scales)
        self._constants: dict[tuple[torch.device, torch.dtype], _Constants] = {}
        self.scaled_shape = (max(len(scales), shape[0]) + len(self._spikes), *shape[1:])

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self.scaled(inputs[0]), *inputs[1:]

    def scaled(self, x: Tensor) -> Tensor:
        """Any dimensions may come before those of a row."""
        own, dim = self._constants_for(x), -self._dims
        values = torch.where(own.has_knee, torch.asinh(x / own.knee), x) if self._has_knees else x
        levels = ((values - own.mean) / own.scale).clamp(own.lowest, own.highest)
        if not self._spikes:
            return levels
        flags = (x.index_select(dim, own.places) == own.spikes).to(x.dtype)
        is_spike = torch.zeros_like(x).scatter_add(dim, own.places.view_as(own.spikes).expand_as(flags), flags)
        return torch.cat([levels * (1 - is_spike), flags], dim)

    def attach_to(self, network: nn.Module) -> None:
        """A sequence of layers gets it on the first, so that its slices are scaled too."""
        if has_scaling(network):
            return
        drop_normalisation(network)
        starts_with_a_layer = isinstance(network, nn.Sequential) and not list(network[0].children())
        entry = next(network.children()) if starts_with_a_layer else network
        entry.register_forward_pre_hook(self, prepend=True)

    def _constants_for(self, x: Tensor) -> _Constants:
        """They are kept, since an upload in each pass would stall a GPU, and a CUDA graph forbids it."""
        key = x.device, x.dtype
        if key not in self._constants:
            with torch.inference_mode(False):
                self._constants[key] = self._uploaded(*key)
        return self._constants[key]

    def _uploaded(self, device: torch.device, dtype: torch.dtype) -> _Constants:
        def along_a_row(values: Sequence[float]) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device).view(len(values), *[1] * (self._dims - 1))

        mean, scale, limit, knee = (
            along_a_row([each[name] for each in self._scales]) for name in ("mean", "scale", "limit", "knee")
        )
        scale = scale.clamp(min=torch.finfo(dtype).tiny)
        places = torch.tensor([place for place, _ in self._spikes], dtype=torch.int64, device=device)
        spikes = along_a_row([value for _, value in self._spikes])
        return _Constants(mean, scale, -limit, limit, knee.where(knee > 0, 1), knee > 0, spikes, places)


def scaling_before(layer: nn.Module) -> InputScaling | None:
    return next((hook for hook in layer._forward_pre_hooks.values() if isinstance(hook, InputScaling)), None)


def has_scaling(network: nn.Module) -> bool:
    return any(map(scaling_before, network.modules()))
