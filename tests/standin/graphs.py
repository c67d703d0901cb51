"""CUDA graphs, as tapes of kernel calls."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.standin.state import state


class Call(NamedTuple):
    """A call of one of the processor's kernels."""

    kernel: Callable
    positional: list
    named: dict

    def run(self):
        return self.kernel(*self.positional, **self.named)


class Graph:
    """A replay works in the recording's memory. Whatever Python decided while recording stays fixed, as on a GPU."""

    def capture_begin(self, *_, **__):
        # Each call, and its result unless it works in place.
        self._tape = state.tape = []

    def capture_end(self):
        state.tape = None

    @torch.no_grad()
    def replay(self):
        for call, recorded in self._tape:
            result = call.run()
            if recorded is not None:
                for target, source in zip(_tensors_in(recorded), _tensors_in(result), strict=True):
                    target.copy_(source)


def _tensors_in(result):
    return [each for each in result if each is not None] if isinstance(result, list | tuple) else [result]
