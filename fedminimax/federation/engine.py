"""Computing the field G = (∇x loss_x, ∇y loss_y) for a group of clients."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedminimax.config import Config
from fedminimax.errors import InputError
from fedminimax.federation.fused import fuse
from fedminimax.federation.game import Buffers, Game
from fedminimax.federation.one_by_one import batch_norms, run_one_by_one
from fedminimax.tasks import Batch

# A group that outgrows the processor's cache loses to a loop over clients. A GPU is limited only by its memory.
GROUP_BYTES = {"cpu": 24 << 20, "cuda": 2 << 30}
COPIES_OF_Z = 4  # The point, its field, a correction and the next point.
# All of a client's data goes through in pieces. Batch statistics depend on their size, so the device must not.
PIECE_BYTES = 8 << 20
SMALLEST_PIECE = 64


class Measurement(NamedTuple):
    field: Tensor  # [clients, parameters]
    loss: Tensor  # [clients]
    buffers: Buffers  # as the pass left them


class Engine:
    def __init__(self, game: Game, config: Config) -> None:
        if config.batch_size == 1 and any(map(batch_norms, game.networks.values())):
            raise InputError("the model has BatchNorm, which cannot train on one sample. Raise --batch-size.")
        self.game = game
        self.fused = {name: fuse(network) if config.fuse else None for name, network in game.networks.items()}
        self._l1 = game.on_weights(config.l1) if config.l1 else None
        self._l2 = game.on_weights(config.l2) if config.l2 else None
        self._bytes_per_sample = self._measure_activations()
        self.piece_size = max(SMALLEST_PIECE, PIECE_BYTES // self._bytes_per_sample)

    def group_size(self, batch_size: int) -> int:
        """How many clients step together. It comes from sizes alone: a timed choice would change results."""
        per_client = COPIES_OF_Z * self.game.size * self.game.dtype.itemsize + batch_size * self._bytes_per_sample
        return max(1, GROUP_BYTES[self.game.task.device.type] // per_client)

    def measure(self, z: Tensor, batch: Batch, buffers: Buffers) -> Measurement:
        """Each client's field on its batch. `z` and `buffers` have a row for each client, and are left unchanged."""
        leaves = [view.requires_grad_() for view in self.game.views(z.detach())]
        point = _Point(self, leaves, buffers, batch)
        with torch.enable_grad():
            primal_losses, dual_losses = self.game.task.losses(point, batch)
            if dual_losses is None:
                gradients = _gradients(primal_losses, leaves)
            else:
                x, y = leaves[: self.game.primal_slots], leaves[self.game.primal_slots :]
                gradients = _gradients(primal_losses, x, keep_graph=True) + _gradients(dual_losses, y)
        field = torch.cat([gradient.reshape(len(z), -1) for gradient in gradients], dim=1)
        if dual_losses is None:
            self.game.y(field).neg_()
        if self._l1 is not None:
            field.addcmul_(self._l1, z.sign())
        if self._l2 is not None:
            field.addcmul_(self._l2, z)
        return Measurement(field, primal_losses.detach().mean(1), point.buffers)

    def _measure_activations(self) -> int:
        """The bytes that a backward pass keeps for each sample: the difference between batches of 2 and of 3."""
        return max(1, self._saved_bytes(samples=3) - self._saved_bytes(samples=2))

    def _saved_bytes(self, samples: int) -> int:
        train = self.game.task.dataset.train
        rows = torch.zeros((1, samples), dtype=torch.int64, device=self.game.task.device)
        batch = Batch(train.inputs(rows).to(self.game.dtype), train.labels[rows], [0], 0, (0, "sizing", 0))
        z, buffers = self.game.read()
        sizes = []

        def count(tensor: Tensor) -> Any:
            sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self.measure(z[None], batch, {name: buffer[None] for name, buffer in buffers.items()})
        return sum(sizes)


def _gradients(losses: Tensor, leaves: list[Tensor], keep_graph: bool = False) -> tuple[Tensor, ...]:
    """The gradient of each client's mean loss. Clients share no leaf rows, so one backward pass serves them all."""
    weights = torch.full_like(losses, 1 / losses.shape[1])
    return torch.autograd.grad(losses, leaves, weights, retain_graph=keep_graph, materialize_grads=True)


class _Point:
    """The `Point` that a task's losses see."""

    def __init__(self, engine: Engine, leaves: list[Tensor], buffers: Buffers, batch: Batch) -> None:
        self._engine, self._batch, self.buffers = engine, batch, buffers
        self._calls = 0
        self._weights: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for slot, leaf in zip(engine.game.slots, leaves, strict=True):
            self._weights[slot.part][slot.name] = leaf

    def __getitem__(self, variable: str) -> Tensor:
        return self._weights[variable][""]

    def run(self, network: str, inputs: Tensor) -> Tensor:
        self._calls += 1
        if fused := self._engine.fused[network]:
            return fused(self._weights[network], inputs)
        prefix = f"{network}."
        own = {name.removeprefix(prefix): rows for name, rows in self.buffers.items() if name.startswith(prefix)}
        seeds = self._batch.seeds(f"module call {self._calls}")
        module = self._engine.game.networks[network]
        outputs, own = run_one_by_one(module, self._weights[network], own, inputs, seeds)
        self.buffers = self.buffers | {prefix + name: rows for name, rows in own.items()}
        return outputs
