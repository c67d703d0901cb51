"""A table's generator that predicts each column from those before it, in the manner of NADE.

It gives every row a probability, so it learns from the rows' likelihood and needs no discriminator.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

# From small weights, the hidden layer takes in only what the rows show.
FIRST_SIZE = 0.2


class Span(nn.Module):
    """It takes some of the features. As a layer, it lets clients step together."""

    def __init__(self, start: int, end: int) -> None:
        super().__init__()
        self.start, self.end = start, end

    def forward(self, features: Tensor) -> Tensor:
        return features[..., self.start : self.end]


class Link(nn.Module):
    """It predicts one column. All the links share one hidden layer, to which each adds the column before its own."""

    def __init__(self, previous: int, start: int, width: int, hidden: int) -> None:
        """That column's features begin at `previous`, and its own `width` at `start`."""
        super().__init__()
        self.earlier, self.previous = Span(0, start), Span(previous, start)
        self.direct = _silent(nn.Linear(start, width))
        self.into = nn.Linear(start - previous, hidden) if hidden else None
        self.out = _silent(nn.Linear(hidden, width)) if hidden else None

    def forward(self, features: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        outputs = self.direct(self.earlier(features))
        if self.into is None or self.out is None:
            return outputs, None
        added = self.into(self.previous(features))
        state = added if state is None else state + added
        return outputs + self.out(state.relu()), state


class Chain(nn.Module):
    """From the features of whole rows to the outputs for every column but the first, which depends on none."""

    def __init__(self, widths: Sequence[int], hidden: int) -> None:
        super().__init__()
        starts = list(accumulate(widths, initial=0))
        self.links = nn.ModuleList(Link(*each, hidden) for each in zip(starts, starts[1:], widths[1:], strict=False))
        for link in self.links:
            if isinstance(link.into, nn.Linear):  # The hidden layer adds up all the columns.
                nn.init.normal_(link.into.weight, std=FIRST_SIZE / math.sqrt(len(widths)))
                nn.init.zeros_(link.into.bias)

    def forward(self, features: Tensor) -> Tensor:
        outputs, state = [], None
        for link in self.links:
            own, state = link(features, state)
            outputs.append(own)
        return torch.cat(outputs, 1)


class TableChain(nn.Module):
    def __init__(self, widths: Sequence[int], codes: int, hidden: int) -> None:
        super().__init__()
        self.generator = Chain(widths, hidden)
        self.offsets = nn.Parameter(torch.zeros(codes))
        self.sharpness = nn.Parameter(torch.zeros(len(widths)))


def table_chain(widths: Sequence[int], codes: int, hidden: int = 64) -> TableChain:
    """`widths` are the columns' numbers of features, and they have so many `codes` in all."""
    return TableChain(widths, codes, hidden)


def _silent(layer: nn.Linear) -> nn.Linear:
    """An untrained chain then draws each column by itself."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
