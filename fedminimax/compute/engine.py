"""Computing the field G = (∇x loss_x, ∇y loss_y) for a group of clients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedminimax.compute.backbone import Backbone, frozen_backbone
from fedminimax.compute.fusion import Fused, Mapped, NotFusableError, fuse, mapped
from fedminimax.compute.fusion.layers import SharedWeight
from fedminimax.compute.game import Buffers, Game, Measurement
from fedminimax.compute.gradients import gradients_of, leaves_of
from fedminimax.compute.graphs import Draw, Graphs, NotReplayableError, draws_of
from fedminimax.compute.losses import losses_at
from fedminimax.compute.points import FusedPoint, ResidentPoint
from fedminimax.compute.trial_pass import trial_batch
from fedminimax.compute.untrained_messages import of_recast
from fedminimax.config.specs import Spec
from fedminimax.data.dataset import WEIGHT
from fedminimax.errors import InputError, describe
from fedminimax.models import made_up
from fedminimax.models.recurrent import differentiable, recurrent_layers
from fedminimax.models.traces import traceless
from fedminimax.tasks import Batch
from fedminimax.tasks.task import logged
from fedminimax.utils.capacity import memory_of

# On a processor, larger groups gain no more. A GPU is limited only by its memory.
GROUP_BYTES = {"cpu": 128 << 20, "cuda": 2 << 30}
# A group takes at most this part of a rank's share of its GPU, and so do the CUDA graphs. The data may take half.
GPU_PARTS = 8
# vmap saves dispatch and no arithmetic, so a batch whose backward pass keeps more than this gains nothing from it.
MOST_MAPPED_BYTES = {"cpu": 8 << 20, "cuda": 128 << 20}
COPIES_OF_Z = 4  # The point, its field, a correction and the next point.
# All of a client's data goes through in pieces. Batch statistics and noise depend on their size, so only the
# input's shape may decide it.
INPUT_VALUES_PER_PIECE = 100_000
SMALLEST_PIECE = 64
# Lifts small gradients clear of fp16's underflow. It is fixed, since adapting it would make the host wait for a GPU.
FP16_LOSS_SCALE = 256
# Enough for spectral norm to catch up with what a round has done to the weights.
POWER_ITERATIONS = 10

# For each shape of sample that a network is given, a batch of such samples.
Examples = dict[tuple[int, ...], Tensor]


@dataclass(frozen=True, kw_only=True)
class EngineSpec(Spec):
    task: str
    batch_size: int
    precision: str
    l1: float
    l2: float
    fuse: bool
    cuda_graphs: bool


class Engine:
    def __init__(self, game: Game, spec: EngineSpec) -> None:
        if spec.batch_size == 1 and game.batch_norms:
            raise InputError("the model has BatchNorm, which cannot train on one sample. Raise --batch-size.")
        self.game, self._has_own_task = game, ":" in spec.task
        self._l1 = game.on_weights(spec.l1) if spec.l1 else None
        self._l2 = game.on_weights(spec.l2) if spec.l2 else None
        self._loss_scale = FP16_LOSS_SCALE if spec.precision == "fp16" else 1
        self._fused: dict[str, Fused | Mapped] = {}
        self.steps_together = self._is_mapped = self._draws = False
        self.graphs: Graphs | None = None
        self.backbones: dict[str, Backbone] = {}
        self._recurrent = recurrent_layers(*game.networks.values())
        frozen = {name: weight._version for name, weight in game.frozen().items()}
        with _noting_inputs(game.networks) as examples:
            trial = self._trial(samples=2)
        self.changing_frozen = [name for name, weight in game.frozen().items() if weight._version != frozen[name]]
        self.loss_names = list(trial.losses)
        # Tables of indices, such as a transformer's positions, which a model neither saves nor changes.
        self.constant_buffers = {
            name for name, was in game.unsaved_indices().items() if was.equal(trial.buffers[name][0])
        }
        self._group_bytes = GROUP_BYTES.get(game.task.device.type, GROUP_BYTES["cuda"])
        on_gpu = game.task.device.type == "cuda"
        self._room = min(self._group_bytes, memory_of(game.task.device) // GPU_PARTS) if on_gpu else self._group_bytes
        if spec.fuse:
            self._find_backbones(examples)
        # Why clients step one by one, if they do.
        self.why_apart = ""
        try:
            self._fused = {name: self._for_groups(name, seen, spec) for name, seen in examples.items()}
            self._check_stand_ins()
        except NotFusableError as reason:
            self._fused, self.why_apart = {}, str(reason)
        self.steps_together = not self.why_apart
        self._is_mapped = any(isinstance(network, Mapped) for network in self._fused.values())
        self._draws = any(network.draws for network in self._fused.values())
        # The faster paths below need to know all that a pass does, which they cannot of a user's own Python.
        self._is_known = self.steps_together and not (self._is_mapped or self._has_own_task)
        # Whether rows of no weight may fill a batch up. Neither its statistics nor its noise may depend on them.
        has_statistics = bool(game.batch_norms or game.read_buffers())
        self.takes_padding = self._is_known and not (has_statistics or self._draws)
        # A GAN's penalties reach the weights through a backward pass too, which a `SharedWeight` does not follow.
        self.shares_weights = self._is_known and not game.task.is_adversarial
        # What a backward pass keeps for each further sample.
        self._bytes_per_sample = max(1, self._saved_bytes(samples=3) - self._saved_bytes(samples=2))
        self.piece_size = max(SMALLEST_PIECE, INPUT_VALUES_PER_PIECE // game.task.dataset.train.row_size)
        if spec.cuda_graphs and on_gpu and (draws := self.replayable_draws()) is not None:
            self.graphs = Graphs(self._together, draws, self._room)

    def group_size(self, batch_size: int, parameters: int | None = None) -> int:
        """The most clients that step together, if each has its own copy of so many `parameters`, or of all."""
        own = COPIES_OF_Z * (parameters or self.game.size) * self.game.dtype.itemsize
        return max(1, self._room // (own + batch_size * self._bytes_per_sample))

    def least_bytes_of(self, batch_size: int) -> int:
        """What a client's batch takes. A layer's output has been counted twice if the next layer also keeps it."""
        return batch_size * self._bytes_per_sample // 2

    @cached_property
    def positive_rows(self) -> NDArray[np.bool_] | None:
        """Of the training rows, where the task has one label with two sides."""
        task = self.game.task
        is_positive: Tensor | None = getattr(task, "is_positive", None)
        return None if is_positive is None else is_positive[task.dataset.train.labels].cpu().numpy()

    def measure(self, z: Tensor, batch: Batch, buffers: Buffers) -> Measurement:
        """Each client's field on its batch. `z` and `buffers` have a row for each client, and are left unchanged."""
        result = self.unpenalised(z, batch, buffers)
        self.penalise(result.field, z)
        return result

    def measure_change(self, z: Tensor, start: Tensor, batch: Batch, buffers: Buffers) -> tuple[Measurement, Tensor]:
        """The measurement at z, and the field at `start` on the same batch: in one pass, where there is room."""
        clients, samples = batch.labels.shape[:2]
        if buffers or not self._is_known or 2 * clients > self.group_size(samples):
            here = self.measure(z, batch, buffers)
            return here, self.measure(start, batch, here.buffers).field
        field, losses, _ = self.measure(torch.cat([z, start]), batch.twice(), {})
        here = Measurement(field[:clients], {name: rows[:clients] for name, rows in losses.items()}, {})
        return here, field[clients:]

    def unpenalised(self, z: Tensor, batch: Batch, buffers: Buffers) -> Measurement:
        if self.graphs is not None:
            return self.graphs(z, batch, buffers)
        if self._is_mapped:
            self.game.train(batch_size=batch.labels.shape[1])
        # One client gains nothing from vmap. On a GPU it would draw other dropout masks without it, however.
        if self.steps_together and not (self._is_mapped and len(z) == 1 and not (z.is_cuda and self._draws)):
            return self._together(z, batch, buffers)
        return _joined([self._measure_one(index, z, batch, buffers) for index in range(len(z))])

    def at_weights(self, weights: Sequence[Tensor | SharedWeight], batch: Batch, buffers: Buffers) -> Measurement:
        """For clients that step together, given each slot's weights. The field leaves out those that are shared."""
        return self._differentiate(FusedPoint(self.game, self._fused, weights, buffers, batch), batch)

    def penalise(self, field: Tensor, z: Tensor) -> Tensor:
        """Add the gradients of --l1 and --l2, in place."""
        if self._l1 is not None:
            field.addcmul_(self._l1, z.sign())
        return field if self._l2 is None else field.addcmul_(self._l2, z)

    def learning_buffers(self) -> list[str]:
        """Those that a pass changes by its rows, and not by the weights alone as in spectral norm."""
        with traceless(*self.game.networks.values()):
            first, second = (self._trial(samples=2, row=row).buffers for row in (0, 1))
        return [name for name in first if not torch.allclose(first[name], second[name], equal_nan=True)]

    def advanced(self, z: Tensor, buffers: Buffers) -> Buffers:
        """The buffers after some more passes at z, on the rows for trials."""
        for _ in range(POWER_ITERATIONS):
            self.game.write(z, buffers)
            before, buffers = buffers, {name: rows[0] for name, rows in self._trial(samples=2).buffers.items()}
            if all(torch.equal(buffers[name], before[name]) for name in buffers):
                break
        return buffers

    def replayable_draws(self) -> list[Draw] | None:
        """The noise that a pass takes, if a CUDA graph can stand for the pass."""
        if not self._is_known:
            return None
        try:
            return draws_of(self._together, *self.trial_arguments(samples=2))
        except NotReplayableError:
            return None

    def trial_arguments(self, samples: int, row: int = 0) -> tuple[Tensor, Batch, Buffers]:
        batch = trial_batch(self.game, [row] * samples)
        z, buffers = self.game.read()
        return z[None], batch, {name: buffer[None] for name, buffer in buffers.items()}

    def _find_backbones(self, examples: Mapping[str, Examples]) -> None:
        task = self.game.task
        rows = sum(len(split or ()) for split in (task.dataset.train, task.dataset.validation, task.dataset.test))
        for name, network in self.game.networks.items():
            example = examples[name].get(task.dataset.train.shape)
            if example is not None and (backbone := frozen_backbone(network, example, rows)):
                self.backbones[name], task.shortcuts[network] = backbone, backbone.on_slice

    def _for_groups(self, name: str, examples: Examples, spec: EngineSpec) -> Fused | Mapped:
        network, device = self.game.networks[name], self.game.task.device.type
        if not spec.fuse:
            raise NotFusableError("--fuse is false")
        if not examples:
            raise NotFusableError(f"the {name} is scripted, or was not run on a trial batch")
        if any(slot.parameter.dtype != self.game.dtype for slot in self.game.slots):
            raise NotFusableError("the weights that train have several precisions")
        if self.game.scratch:
            raise NotFusableError(f"the buffer {min(self.game.scratch)} takes the shape of each batch")
        if name in self.backbones:
            raise NotFusableError(f"the {name} is mostly a frozen backbone")
        # A model that fills a group by itself runs faster as it is.
        if COPIES_OF_Z * self.game.size * self.game.dtype.itemsize < self._group_bytes:
            if len(examples) == 1 and (fused := fuse(network, *examples)):
                return fused
            two, three = map(self._saved_bytes, (2, 3))
            if two + (spec.batch_size - 2) * (three - two) <= MOST_MAPPED_BYTES.get(device, 0):
                return mapped(network, list(examples.values()))
        raise NotFusableError(f"the {name} is too large to gain from stepping together")

    @torch.enable_grad()
    def _check_stand_ins(self) -> None:
        """Clients step together on stand-ins for the weights. What goes round those would get no gradient."""
        game = self.game
        names: dict[Tensor, str] = {slot.parameter: slot.name or slot.part for slot in game.slots}
        if len(names) < len(game.slots):
            raise NotFusableError("two of the task's parts share a weight")
        if not (self._has_own_task or any(isinstance(network, Mapped) for network in self._fused.values())):
            return
        z, batch, buffers = self.trial_arguments(samples=2)
        point = FusedPoint(game, self._fused, game.views(z), buffers, batch)
        try:
            primal, dual, _ = losses_at(game, point, batch)
        except Exception as error:  # The same pass has worked on the task's own modules.
            raise NotFusableError(f"the losses fail together, with {describe(error)}") from None
        game.write(z[0], {name: rows[0] for name, rows in buffers.items()})
        used = leaves_of(primal) | (set() if dual is None else leaves_of(dual))
        if direct := [name for weight, name in names.items() if weight in used]:
            raise NotFusableError(f"the losses use the weight {direct[0]} directly")

    def _together(self, z: Tensor, batch: Batch, buffers: Buffers) -> Measurement:
        return self.at_weights(self.game.views(z.detach()), batch, buffers)

    def _measure_one(self, index: int, z: Tensor, batch: Batch, buffers: Buffers) -> Measurement:
        own_batch, own_buffers = batch.of_client(index), {name: rows[index] for name, rows in buffers.items()}
        point = ResidentPoint(self.game, self.backbones, z[index], own_buffers, own_batch)
        with differentiable(self._recurrent):
            return self._differentiate(point, own_batch)

    @torch.enable_grad()
    def _differentiate(self, point: FusedPoint | ResidentPoint, batch: Batch) -> Measurement:
        primal_losses, dual_losses, more = losses_at(self.game, point, batch)
        for weights in (batch.padding and batch.padding.weights, batch.fields.get(WEIGHT)):
            if weights is not None:
                primal_losses = primal_losses * weights
                dual_losses = None if dual_losses is None else dual_losses * weights
        if dual_losses is None:
            gradients = self._gradients(primal_losses, point.leaves)
        else:
            # Primal weights that examples share are no leaves, so the dual player's are counted from the end.
            first_dual = len(point.leaves) - (len(self.game.slots) - self.game.primal_slots)
            x, y = point.leaves[:first_dual], point.leaves[first_dual:]
            gradients = self._gradients(primal_losses, x, keep_graph=True) + self._gradients(dual_losses, y)
        field = torch.cat([gradient.to_dense().reshape(len(batch.labels), -1) for gradient in gradients], dim=1)
        if self._loss_scale != 1:
            field /= self._loss_scale
        if dual_losses is None and self.game.task.dual:
            field[:, field.shape[1] - self.game.dual_size :].neg_()
        named = {"train_loss": primal_losses, "dual_loss": dual_losses}
        for name, values in more.items():
            if values.shape[:1] != primal_losses.shape[:1]:
                raise InputError(
                    f"the task logs {name} in the shape {tuple(values.shape)}. Give a row for each client."
                )
            named[logged(name)] = values.reshape(len(values), -1).to(primal_losses.dtype)
        detached = {name: losses.detach() for name, losses in named.items() if losses is not None}
        return Measurement(field, detached, point.buffers())

    def _gradients(self, losses: Tensor, leaves: list[Tensor], keep_graph: bool = False) -> tuple[Tensor, ...]:
        """The gradient of each client's mean loss. Clients share no leaf rows, so one backward pass serves them all."""
        total = losses.sum() * (self._loss_scale / losses.shape[1])
        are_stand_ins = not isinstance(leaves[0], nn.Parameter)  # As where clients step together.
        if are_stand_ins and total.requires_grad:
            return torch.autograd.grad(total, leaves, retain_graph=keep_graph, materialize_grads=True)
        pairs = zip(leaves, gradients_of(total, leaves, keep_graph), strict=True)
        return tuple(torch.zeros_like(leaf) if gradient is None else gradient for leaf, gradient in pairs)

    def _trial(self, samples: int, row: int = 0) -> Measurement:
        """One pass that leaves no trace."""
        z, batch, buffers = self.trial_arguments(samples, row)
        try:
            trial = self.measure(z, batch, buffers)
            self.game.write(z[0], {name: rows[0] for name, rows in buffers.items()})
        except InputError:
            raise
        except Exception as error:
            raise InputError(self._of_failed_trial(error)) from error
        return trial

    def _of_failed_trial(self, error: Exception) -> str:
        task = self.game.task
        if self.game.recast and isinstance(error, RuntimeError):
            return f"a training step fails with {describe(error)}. The likely cause is that {of_recast(self.game)}"
        if self._has_own_task:
            message = f"{type(task).__name__}.losses fails with {describe(error)}."
        else:
            message = (
                f"a training step of --model fails with {describe(error)}. "
                "In training mode it must give one tensor that can be differentiated."
            )
        return f"{message} {made_up.ADVICE}." if task.network_builder.trial_rows.is_made_up else message

    def _saved_bytes(self, samples: int) -> int:
        sizes = []

        def count(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self._trial(samples)
        return sum(sizes)


@contextmanager
def _noting_inputs(networks: Mapping[str, nn.Module]) -> Iterator[dict[str, Examples]]:
    examples: dict[str, Examples] = {name: {} for name in networks}

    def note(name: str, network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        examples[name][tuple(inputs[0].shape[1:])] = inputs[0].detach().clone()

    with ExitStack() as hooks:
        for name, network in networks.items():
            if not isinstance(network, torch.jit.ScriptModule):  # It takes no hooks.
                hooks.enter_context(network.register_forward_pre_hook(partial(note, name), prepend=True))
        yield examples


def _joined(parts: Sequence[Measurement]) -> Measurement:
    if len(parts) == 1:
        return parts[0]
    fields, *tables = zip(*parts, strict=True)
    losses, buffers = ({name: torch.cat([row[name] for row in table]) for name in table[0]} for table in tables)
    return Measurement(torch.cat(fields), losses, buffers)
