"""Replaying a group's pass as a CUDA graph, since a small network's kernels take longer to launch than to run.

A graph holds one field, forward and backward. What an algorithm does between two fields is any Python, at rates that
change each round, so those few kernels are launched as usual.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedminimax.compute.game import Buffers, Measurement
from fedminimax.tasks import Batch

Pass = Callable[[Tensor, Batch, Buffers], Measurement]
# The purpose of some noise, and its shape for one sample.
Draw = tuple[str, tuple[int, ...]]

# Recording costs a few passes, which a rare shape of group would not earn back.
PASSES_BEFORE_RECORDING = 3
# Each graph keeps its inputs and outputs. Passes beyond this many, or beyond the room for those, run as they are.
MOST_GRAPHS = 128


class NotReplayableError(Exception):
    """The pass asked for something that a graph would hold fixed."""


@dataclass(frozen=True, kw_only=True)
class _AnonymousBatch(Batch):
    """It has its noise ready, and says neither whose it is nor when."""

    noise: Callable[[Draw], Tensor]

    def __getattribute__(self, name: str) -> Any:
        if name in ("clients", "place"):
            raise NotReplayableError(name)
        return super().__getattribute__(name)

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        return self.noise((purpose, shape))


def _anonymous(batch: Batch, noise: Callable[[Draw], Tensor]) -> Batch:
    return _AnonymousBatch(**vars(batch), noise=noise)


def draws_of(measure: Pass, z: Tensor, batch: Batch, buffers: Buffers) -> list[Draw]:
    """The noise that a pass takes. Raises `NotReplayableError` if it follows from more than that and its tensors."""
    taken: dict[Draw, Tensor] = {}
    measure(z, _anonymous(batch, lambda draw: taken.setdefault(draw, batch.uniform(draw[0], *draw[1]))), buffers)
    return list(taken)


class _Graph(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: dict[Hashable, Tensor]
    outputs: Measurement


class Graphs:
    """Called as the pass is, and gives the same bits whether it replays or not."""

    def __init__(self, measure: Pass, draws: list[Draw], room: int) -> None:
        self._measure, self._draws, self._room = measure, draws, room
        self._graphs: dict[Hashable, _Graph] = {}
        self._passes: Counter[Hashable] = Counter()
        self._kept_bytes = 0
        # Outputs are copied out at once, so all graphs can work in the same memory.
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def __len__(self) -> int:
        return len(self._graphs)

    def __call__(self, z: Tensor, batch: Batch, buffers: Buffers) -> Measurement:
        given = self._tensors(z, batch, buffers)
        shape = (*batch.labels.shape, *given)
        if graph := self._graphs.get(shape):
            for name, tensor in given.items():
                graph.inputs[name].copy_(tensor)
        else:
            # Kernels are chosen by strides and alignment too, so these must be as a graph's inputs have them.
            inputs = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in given.items()}
            self._passes[shape] += 1
            kept = self._kept_bytes + z.nbytes + sum(tensor.nbytes for tensor in inputs.values())
            if self._passes[shape] <= PASSES_BEFORE_RECORDING or len(self) == MOST_GRAPHS or kept > self._room:
                return self._run(inputs, list(buffers))
            graph = self._graphs[shape] = self._recorded(inputs, list(buffers))
            self._kept_bytes = kept
        graph.graph.replay()
        field, *tables = graph.outputs
        return Measurement(field.clone(), *({name: rows.clone() for name, rows in each.items()} for each in tables))

    def _tensors(self, z: Tensor, batch: Batch, buffers: Buffers) -> dict[Hashable, Tensor]:
        """Return all that a pass takes, by name. A draw of noise is its own name."""
        noise = {draw: batch.uniform(draw[0], *draw[1]) for draw in self._draws}
        return {name: each for table in ({"z": z}, batch.tensors(), buffers, noise) for name, each in table.items()}

    def _run(self, tensors: dict[Hashable, Tensor], buffers: list[str]) -> Measurement:
        named = {name: tensor for name, tensor in tensors.items() if isinstance(name, str)}
        batch = _anonymous(Batch.of_tensors(named, [], 0, (0, "", 0)), tensors.__getitem__)
        return self._measure(tensors["z"], batch, {name: tensors[name] for name in buffers})

    def _recorded(self, inputs: dict[Hashable, Tensor], buffers: list[str]) -> _Graph:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream), _no_collection():
            if not self._graphs:
                self._run(inputs, buffers)  # Libraries set themselves up for a new stream, which cannot be recorded.
            # `torch.cuda.graph` would wait for the GPU, and empty the allocator's cache.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = self._run(inputs, buffers)
            finally:
                graph.capture_end()
        usual.wait_stream(self._stream)
        return _Graph(graph, inputs, outputs)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier run's graph would spoil a recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
