"""A task's parts as one flat vector z = (x, y)."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedminimax.models.building import batch_norms
from fedminimax.models.ensemble import blend_of, penalty_factors
from fedminimax.models.modes import Modes, start_training_within
from fedminimax.tasks.task import Clipping, LossScale, Task

Buffers = dict[str, Tensor]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Measurement(NamedTuple):
    field: Tensor  # [clients, parameters]
    losses: dict[str, Tensor]  # [clients, samples], by their names in the log
    buffers: Buffers  # as the pass left them


class Slot(NamedTuple):
    part: str
    name: str  # The parameter's name within its network; empty for a bare variable.
    parameter: nn.Parameter


class Game:
    """Methods take one point [parameters] or a point for each client [clients, parameters]."""

    def __init__(self, task: Task, precision: str, clipping: Clipping) -> None:
        self.task, self.clipping, self._half = task, clipping, HALVES.get(precision)
        parts = {**task.primal, **task.dual}
        self.networks = {name: part.to(task.device) for name, part in parts.items() if isinstance(part, nn.Module)}
        self.variables = {name: part for name, part in parts.items() if isinstance(part, nn.Parameter)}
        # Of the networks that are ensembles.
        self.blends = {name: blend for name, network in self.networks.items() if (blend := blend_of(network))}
        for network in self.networks.values():
            if network not in task.network_builder.classifiers:  # Those have been started as they were built.
                start_training_within(network)
        # Of the networks in which a layer has a `train` method of its own.
        self._modes = {network: modes for network in self.networks.values() if not (modes := Modes(network)).is_plain}
        # The names of buffers that hold only what a pass needs for its own rows.
        self.scratch: set[str] = set()
        # A layer that the model's author left in evaluation mode, such as a frozen BatchNorm, stays in it.
        self._training = [layer for network in self.networks.values() for layer in network.modules() if layer.training]
        self.batch_norms = [layer for net in self.networks.values() for layer in batch_norms(net) if layer.training]
        self.slots = [slot for name, part in parts.items() for slot in _slots(name, part)]
        may_mix = task.config.conventions > 1
        self.dtype = _precision(self.slots) if may_mix else self.slots[0].parameter.dtype
        types = [slot.parameter.dtype for slot in self.slots]
        for slot in self.slots:
            # A layer in half precision among wider ones, such as the head on a bf16 base, gets its inputs in half too.
            stays = may_mix and slot.name and slot.parameter.dtype in HALVES.values()
            if slot.parameter.is_complex() and not self.dtype.is_complex:  # A new run is refused for this later.
                slot.parameter.data = slot.parameter.data.real.contiguous()
            slot.parameter.data = slot.parameter.data.to(task.device, slot.parameter.dtype if stays else self.dtype)
        # The types in which the networks' weights came, where z has another.
        self.recast = {
            slot.parameter: dtype
            for slot, dtype in zip(self.slots, types, strict=True)
            if slot.parameter.dtype != dtype and (slot.name or dtype.is_complex)
        }
        self._sizes = [slot.parameter.numel() for slot in self.slots]
        self.size = sum(self._sizes)
        self.primal_slots = sum(slot.part in task.primal for slot in self.slots)
        self.primal_size = sum(self._sizes[: self.primal_slots])
        self.dual_size = self.size - self.primal_size
        slow = (size for slot, size in zip(self.slots, self._sizes, strict=True) if slot.part in task.at_dual_rate)
        self._dual_rate_from = self.primal_size - sum(slow)
        self._constrained = task.is_constrained

    @property
    def loss_scale(self) -> LossScale:
        """What all the networks have to gain. In an ensemble, each member gains by itself."""
        copies = sum(blend.members for blend in self.blends.values()) or 1
        return LossScale(*(copies * each for each in self.task.assumed_loss_scale))

    def computing(self) -> AbstractContextManager[object]:
        """Within it, networks run at --precision."""
        return torch.autocast(self.task.device.type, self._half) if self._half else nullcontext()

    def x(self, z: Tensor) -> Tensor:
        return z[..., : self.primal_size]

    def y(self, z: Tensor) -> Tensor:
        return z[..., self.primal_size :]

    def at_primal_rate(self, z: Tensor) -> Tensor:
        return z if self.task.is_adversarial else z[..., : self._dual_rate_from]

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([x.expand(*y.shape[:-1], -1), y], -1)

    def per_player(self, primal: float, dual: float) -> Tensor:
        """A vector like z that holds one number for each player."""
        vector = torch.full((self.size,), primal, dtype=self.dtype, device=self.task.device)
        self.y(vector).fill_(dual)
        return vector

    def per_rate(self, primal: float, dual: float) -> Tensor:
        """A vector like z that holds each part's rate."""
        vector = self.per_player(primal, dual)
        vector[self._dual_rate_from :] = dual
        return vector

    def moved(self, z: Tensor, direction: Tensor, primal: float, dual: float) -> Tensor:
        """z + direction, times each part's rate."""
        result, rest = torch.add(z, direction, alpha=primal), slice(self._dual_rate_from, None)
        if dual != primal and self.size > self._dual_rate_from:
            torch.add(z[..., rest], direction[..., rest], alpha=dual, out=result[..., rest])
        return result

    def on_weights(self, value: float) -> Tensor:
        """A vector like z that holds a penalty of `value` on the networks' parameters, and zero on bare variables."""
        factors = {weight: each for net in self.networks.values() for weight, each in penalty_factors(net).items()}
        pieces = (torch.full_like(s.parameter, value * factors.get(s.parameter, bool(s.name))) for s in self.slots)
        return torch.cat([piece.flatten() for piece in pieces])

    def views(self, z: Tensor) -> list[Tensor]:
        """For each slot, its piece of z in the parameter's shape."""
        pieces = zip(z.split(self._sizes, -1), self.slots, strict=True)
        return [piece.view(z.shape[:-1] + slot.parameter.shape) for piece, slot in pieces]

    def project(self, z: Tensor) -> Tensor:
        """Project z in place."""
        if self._constrained:
            views = zip(self.slots, self.views(torch.atleast_2d(z)), strict=True)
            self.task.project({slot.part: view for slot, view in views if not slot.name})
        return z

    def read(self) -> tuple[Tensor, Buffers]:
        """A copy of what the task's parts hold."""
        z = torch.cat([slot.parameter.detach().flatten() for slot in self.slots])
        return z, self.read_buffers()

    def read_buffers(self) -> Buffers:
        return {name: buffer.detach().clone() for name, buffer in self._buffers().items()}

    def saved_names(self) -> set[str]:
        return {f"{part}.{name}" for part, network in self.networks.items() for name in network.state_dict()}

    def unsaved_indices(self) -> Buffers:
        saved = self.saved_names()
        return {name: each for name, each in self._buffers().items() if not (each.is_floating_point() or name in saved)}

    def frozen(self) -> dict[str, nn.Parameter]:
        weights = (pair for part, network in self.networks.items() for pair in network.named_parameters(part))
        return {name: weight for name, weight in weights if not weight.requires_grad}

    def evaluate(self) -> None:
        """Put the networks in evaluation mode."""
        for network in self.networks.values():
            if network in self._modes:
                self._modes[network].evaluate()
            else:
                network.eval()

    def unmerge(self) -> None:
        """Take back what the layers' own methods did for evaluation, such as merging adapters into a weight."""
        for modes in reversed(self._modes.values()):
            modes.restore()

    @contextmanager
    def unmerged(self) -> Iterator[None]:
        """A pause in evaluation, in which the weights can be read or loaded."""
        self.unmerge()
        yield
        self.evaluate()

    def train(self, batch_size: int) -> None:
        self.unmerge()
        for layer in self._training:
            layer.training = True
        if batch_size == 1:
            # One sample has no batch statistics, so a client that small uses the running ones.
            for layer in self.batch_norms:
                layer.eval()

    @torch.no_grad()
    def write(self, z: Tensor, buffers: Mapping[str, Tensor]) -> None:
        self.unmerge()
        for slot, view in zip(self.slots, self.views(z), strict=True):
            slot.parameter.copy_(view)
        for name, buffer in self._buffers().items():
            buffer.copy_(buffers[name])

    def _buffers(self) -> Buffers:
        buffers = (pair for part, network in self.networks.items() for pair in network.named_buffers(part))
        return {name: buffer for name, buffer in buffers if name not in self.scratch}


def _precision(slots: list[Slot]) -> torch.dtype:
    """Return the type of z. It is the first real weight's, unless that is half and some network's weights are wider."""
    slots = [slot for slot in slots if not slot.parameter.is_complex()] or slots
    first = slots[0].parameter.dtype
    if first not in HALVES.values():
        return first
    return reduce(torch.promote_types, (slot.parameter.dtype for slot in slots if slot.name), first)


def _slots(name: str, part: nn.Module | nn.Parameter) -> list[Slot]:
    if isinstance(part, nn.Module):
        return [Slot(name, key, parameter) for key, parameter in part.named_parameters() if parameter.requires_grad]
    return [Slot(name, "", part)]
