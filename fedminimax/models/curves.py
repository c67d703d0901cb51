"""A fine curve for each of a table's numbers, whose sum is an additive model (Hastie, Tibshirani, 1986).

Large tables have effects at single amounts, such as a fee or a tax band, which trees find and a few knots blur. A curve
is piecewise linear and passes through 0. It is looked up, so its cost does not grow with its pieces.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fedminimax.models.tabular import REACH, spans_of, taken

# The more pieces there are, the fewer rows teach each. The weights count times a gain, which makes up for that.
PIECES_AT_UNIT_GAIN = 16


class Curves(nn.Module):
    """It takes [rows, inputs], and gives [rows, folds, outputs]."""

    def __init__(self, numbers: Sequence[int], pieces: int, folds: int, outputs: int, penalty: float) -> None:
        super().__init__()
        self.gain = math.sqrt(pieces / PIECES_AT_UNIT_GAIN)
        self.penalty = penalty * self.gain**2
        self._spans, self._on_each_side = spans_of(numbers), pieces // 2
        self.weight = nn.Parameter(torch.zeros(len(numbers), 2 * self._on_each_side + 1, folds, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.of_clients(x[None], self.weight[None])[0]

    def of_clients(self, x: Tensor, weight: Tensor) -> Tensor:
        """Each tensor has a first dimension of clients."""
        return self._heights(taken(x, self._spans), weight).sum(2)

    def along_chords(self, x: Tensor, ends: Tensor) -> Tensor:
        """Return the output if each curve were a straight line from 0 to its height at the row's end."""
        numbers, ends = taken(x, self._spans), taken(ends, self._spans)
        (heights,) = self._heights(ends[None], self.weight[None])
        return torch.einsum("rn,rnfo->rfo", numbers / ends.where(ends != 0, 1), heights)

    def _heights(self, numbers: Tensor, weight: Tensor) -> Tensor:
        """Return [clients, rows, numbers, folds, outputs]."""
        side, (count, knots) = self._on_each_side, weight.shape[1:3]
        places = numbers.clamp(-REACH, REACH).unsqueeze(-1) * (side / REACH)
        below = places.detach().nan_to_num().floor().clamp(-side, side - 1)
        nearest = torch.cat([below, below + 1], -1)
        # Missing and flagged cells are 0. Were there a height for so many rows, it would hold the rate down.
        shares = torch.cat([below + 1 - places, places - below], -1) * (self.gain * (nearest != 0))
        entries = nearest.long() + side + knots * torch.arange(count, device=numbers.device)[:, None]
        table = weight.flatten(3).flatten(1, 2)
        found = table.gather(1, entries.flatten(1)[..., None].expand(-1, -1, table.shape[-1]))
        return (found.view(*entries.shape, *weight.shape[3:]) * shares[..., None, None].to(found.dtype)).sum(3)


@contextmanager
def straightened(network: nn.Module, ends: Tensor) -> Iterator[None]:
    """Within it, the network's curves are their chords. A few slopes along a rough curve would not add up to it."""
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, Curves):
                hooks.enter_context(layer.register_forward_hook(lambda own, given, _: own.along_chords(*given, ends)))
        yield
