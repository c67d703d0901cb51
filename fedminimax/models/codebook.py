"""Between a table's codes and the numbers that its networks take and give.

Each column has a basis, with a row for each code. A network takes that row as the cell's features. It gives as many
numbers, and their products with the rows, added to the logarithms of the codes' shares, are the codes' logits. So a
network that gives zeros draws each column by itself, in the shares that the summaries show.

A category's basis is its centred indicators. A number's is cosines of its rank, which fade as they get finer, so that
a few rows teach a trend and many teach detail. A common value, and a missing one, have an indicator too. Its last
feature is its level: the value in standard units. Stored models depend on all of this.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

# An indicator is scaled as if its code had this much more of the rows, which keeps a rare one's from growing large.
RARE_SHARE = 0.05
# One value with this share of the rows gets an indicator, and takes no more of the ranks than this.
COMMON_SHARE = 0.1
# A cosine's size falls with this power of its frequency.
FADING = 0.75
# In deviations.
FARTHEST_LEVEL = 4
# The pull towards an estimate is a Student's t. Its precision is learnt as a logarithm, and only its change counts.
TAIL_POWER = 3
FIRST_SHARPNESS, HIGHEST_SHARPNESS, PACE_OF_SHARPNESS = -1, 12, 3


class Codebook:
    """Its methods take rows of codes as [..., columns], in the table's order, and give features as [..., width]."""

    def __init__(self, encoding: Mapping[str, Any], device: torch.device) -> None:
        self.columns: Sequence[Mapping[str, Any]] = encoding["columns"]
        names = [column["name"] for column in self.columns]
        self.label = names.index(encoding["label"]) if encoding["label"] in names else None
        # The order of the features. The label comes last, so that a chain predicts it from all the rest.
        self.order = sorted(range(len(names)), key=lambda place: place == self.label)
        columns = [self.columns[place] for place in self.order]
        self.sizes = [len(column["shares"]) for column in columns]

        def on_device(values: Any) -> Tensor:
            return torch.as_tensor(np.asarray(values), dtype=torch.float32).to(device)

        self._bases = [on_device(_basis(column)) for column in columns]
        self._priors = [on_device(np.log(column["shares"])) for column in columns]
        self._offset_scales = on_device(np.concatenate([_offset_scales(column) for column in columns]))
        # A cell without a code has the features of an average one, which are zeros.
        self._lookups = [functional.pad(basis, (0, 0, 1, 0)) for basis in self._bases]
        self.has_level = [_is_ordered(column) for column in columns]
        self._has_gaps = [column["flag_missing"] for column in columns]
        self.widths = [basis.shape[1] for basis in self._bases]
        self.starts = list(accumulate(self.widths, initial=0))
        # For each level that a chain estimates: its feature, its column, and the code of a missing cell there.
        levels = [
            (self.starts[step + 1] - 1, place, len(self.columns[place]["lows"]))
            for step, place in enumerate(self.order)
            if step and self.has_level[step]
        ]
        self._levels = torch.tensor(levels, dtype=torch.int64).view(-1, 3).T.contiguous().to(device)

    @property
    def width(self) -> int:
        return self.starts[-1]

    @property
    def estimates_levels(self) -> bool:
        return any(self.has_level[1:])

    def features(self, codes: Tensor) -> Tensor:
        cells = codes.long().unbind(-1)
        return torch.cat([self.features_of(step, cells[place]) for step, place in enumerate(self.order)], -1)

    def features_of(self, step: int, codes: Tensor) -> Tensor:
        """Return the features of the column that has this `step` in the order."""
        return functional.embedding(codes + 1, self._lookups[step])

    def mixed(self, step: int, weights: Tensor) -> Tensor:
        """Return the features of cells that are given as a weight for each code."""
        return weights @ self._bases[step].to(weights.dtype)

    def logits(self, step: int, outputs: Tensor) -> Tensor:
        return outputs @ self._bases[step].T.to(outputs.dtype) + self._priors[step]

    def chain_logits(self, step: int, outputs: Tensor, offsets: Tensor, sharpness: Tensor) -> Tensor:
        """A chain's last output for a number estimates its level, and codes far from that estimate lose.

        Weights alone would have to grow huge for a column that all but follows from others, as a total does.
        """
        if not (step and self.has_level[step]):
            return self.logits(step, outputs) + offsets
        basis, prior = self._bases[step].to(outputs.dtype), self._priors[step]
        # The estimate learns by least squares, since its gradient here would grow with the sharpness.
        errors = basis[:, -1] - outputs[..., -1:].detach()
        precision = (PACE_OF_SHARPNESS * sharpness + FIRST_SHARPNESS).clamp(max=HIGHEST_SHARPNESS).exp()
        at_first = (math.exp(FIRST_SHARPNESS) * basis[:, -1].square()).log1p()
        pull = TAIL_POWER * (at_first - (precision * errors.square()).log1p())
        if self._has_gaps[step]:  # The pull leaves the chance of a missing cell as it is.
            among_values = (pull[..., :-1] + prior[:-1].log_softmax(0)).logsumexp(-1, keepdim=True)
            pull = torch.cat([pull[..., :-1], among_values], -1) - among_values
        return outputs[..., :-1] @ basis[:, :-1].T + prior + offsets + pull

    def level_errors(self, outputs: Tensor, features: Tensor, codes: Tensor) -> Tensor:
        """Return the sum of each row's errors in the estimates of its levels. `outputs` are as wide as `features`."""
        places, steps, gaps = self._levels
        cells = codes.index_select(-1, steps)
        estimates, levels = (each.index_select(-1, places) for each in (outputs, features))
        errors = functional.huber_loss(estimates, levels, reduction="none")
        return (errors * ((cells >= 0) & (cells != gaps))).sum(-1)

    def offsets(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Return, for each column, what these learnt `weights` add to its logits whatever the other cells are."""
        return (weights * self._offset_scales).split(self.sizes, -1)


def _basis(column: Mapping[str, Any]) -> NDArray[np.float64]:
    shares = np.array(column["shares"])
    indicators = np.eye(len(shares)) / np.sqrt(shares + RARE_SHARE)
    values = len(shares) - column["flag_missing"]
    if len(shares) <= 2:
        basis = indicators[:, -1:]
    elif not _is_ordered(column):
        basis = indicators
    else:
        spans = shares[:values].clip(max=COMMON_SHARE) + 0.2 / values
        ranks = (spans.cumsum() - spans / 2) / spans.sum()
        frequencies = np.arange(1, min(values - 1, column["knots"]) + 1)
        waves = np.cos(np.pi * ranks[:, None] * frequencies) * np.sqrt(2) * frequencies**-FADING
        stands_out = np.ones(len(shares), bool)
        stands_out[:values] = np.equal(column["lows"], column["highs"]) & (shares[:values] >= COMMON_SHARE)
        waves, levels = (np.pad(each, [(0, len(shares) - values), (0, 0)]) for each in (waves, _levels(column)))
        basis = np.hstack([waves, indicators[:, stands_out], levels])
    return basis - shares @ basis


def _is_ordered(column: Mapping[str, Any]) -> bool:
    return len(column.get("lows", ())) > 2


def _levels(column: Mapping[str, Any]) -> NDArray[np.float64]:
    middles = (np.array(column["lows"]) + column["highs"]) / 2
    return ((middles - column["mean"]) / column["scale"]).clip(-FARTHEST_LEVEL, FARTHEST_LEVEL)[:, None]


def _offset_scales(column: Mapping[str, Any]) -> NDArray[np.float64]:
    """A rare code's offset gets small gradients, and this lets it learn about as fast as a common one's."""
    shares = np.array(column["shares"])
    return 1 / np.sqrt(shares + 1 / len(shares))
