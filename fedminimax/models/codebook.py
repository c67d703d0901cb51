"""Between a table's codes and the numbers that its networks take and give.

Each column has a basis, with a row for each code. A network takes that row as the cell's features. It gives as many
numbers, and their products with the rows, added to the logarithms of the codes' shares, are the codes' logits. So a
network that gives zeros draws each column by itself, in the shares that the summaries show.

A category's basis is its centred indicators. A number's is cosines of its rank, which fade as they get finer, so that
a few rows teach a trend and many teach detail. A common value, and a missing one, have an indicator too. Stored models
depend on all of this.
"""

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
        self.widths = [basis.shape[1] for basis in self._bases]
        self.starts = list(accumulate(self.widths, initial=0))

    @property
    def width(self) -> int:
        return self.starts[-1]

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

    def offsets(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Return, for each column, what these learnt `weights` add to its logits whatever the other cells are."""
        return (weights * self._offset_scales).split(self.sizes, -1)


def _basis(column: Mapping[str, Any]) -> NDArray[np.float64]:
    shares = np.array(column["shares"])
    indicators = np.eye(len(shares)) / np.sqrt(shares + RARE_SHARE)
    values = len(shares) - column["flag_missing"]
    if len(shares) <= 2:
        basis = indicators[:, -1:]
    elif column["kind"] == "category" or values <= 2:
        basis = indicators
    else:
        spans = shares[:values].clip(max=COMMON_SHARE) + 0.2 / values
        ranks = (spans.cumsum() - spans / 2) / spans.sum()
        frequencies = np.arange(1, min(values - 1, column["knots"]) + 1)
        waves = np.cos(np.pi * ranks[:, None] * frequencies) * np.sqrt(2) * frequencies**-FADING
        stands_out = (shares >= COMMON_SHARE) & np.append(np.equal(column["lows"], column["highs"]), True)[
            : len(shares)
        ]
        stands_out[values:] = True
        basis = np.hstack([np.pad(waves, [(0, len(shares) - values), (0, 0)]), indicators[:, stands_out]])
    return basis - shares @ basis


def _offset_scales(column: Mapping[str, Any]) -> NDArray[np.float64]:
    """A rare code's offset gets small gradients, and this lets it learn about as fast as a common one's."""
    shares = np.array(column["shares"])
    return 1 / np.sqrt(shares + 1 / len(shares))
