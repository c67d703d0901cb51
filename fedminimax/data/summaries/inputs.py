"""The scale of arrays and images, which a built-in network applies (`models/input_scaling.py`).

The training rows are summarised as columns of numbers, so the rule on few rows and the masks cover them as they cover a
table. A flat row has a column for each input. Any other has two for each channel: the row's own mean and deviation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedminimax.data.dataset import Indices, Samples
from fedminimax.data.schema import Summary
from fedminimax.data.specs import DataSpec
from fedminimax.data.summaries.targets import moments_in
from fedminimax.data.tabular.encoding import Encoding, Scaling
from fedminimax.data.tabular.features import Cells
from fedminimax.data.tabular.robust import BLIND
from fedminimax.utils.randomness import stream

# A row with more inputs or channels than this has one mean and deviation for them all.
MOST_APART = 2048
# In deviations. Small bright details lie far out, but a channel that was nearly blank must not swamp the others.
CHANNEL_LIMIT = 50.0
# A simulation takes a sample of so many rows. Images and rows that must be loaded cost more.
MOST_FLAT_ROWS, MOST_COSTLY_ROWS = 20_000, 2_000
VALUES_IN_A_PIECE = 1 << 22
# Sites agree on the shape of the images that they list only after their summaries, so grey ones count as colour.
LISTED_SHAPE = (3, 1, 1)


@dataclass(frozen=True)
class InputColumns:
    """The columns that stand for rows of this shape in a summary."""

    shape: Sequence[int]
    spec: DataSpec

    @property
    def is_flat(self) -> bool:
        return len(self.shape) == 1 and self.shape[0] <= MOST_APART

    @property
    def names(self) -> list[str]:
        if self.spec.columns.needs.generates and len(self.shape) > 2:  # Generated images are pixels, at any scale.
            return []
        if self.is_flat:
            return [f"x[{place}]" for place in range(self.shape[0])]
        return [f"{moment} of x[{channel}]" for channel in range(self._channels) for moment in ("mean", "deviation")]

    def added_to(self, summary: Summary, samples: Samples, rows: Indices) -> Summary:
        """Return the summary with the columns of these training rows."""
        if not self.names:
            return summary
        pieces = torch.from_numpy(rows).split(max(1, VALUES_IN_A_PIECE // samples.row_size))
        table = torch.cat([self._cells(samples.inputs(piece)) for piece in pieces]).numpy()
        columns = (Cells.of_numbers(name, own.astype(float)) for name, own in zip(self.names, table.T, strict=True))
        return self.spec.summariser.with_columns(summary, columns, table.shape[1])

    def fit(self, summaries: Sequence[Summary]) -> list[Encoding]:
        """Return the scaling of each input or channel, or nothing if the summaries were made without these columns."""
        names = self.names
        if not any(name in each.columns for each in summaries for name in names):
            return []
        if self.is_flat:
            scalings = {name: self._of_input(name, summaries) for name in names}
        else:
            pairs = zip(names[::2], names[1::2], strict=True)
            scalings = {means: self._of_channel(means, deviations, summaries) for means, deviations in pairs}
        return [{"name": name, "kind": "number", **self._widened(each).stored()} for name, each in scalings.items()]

    @property
    def _channels(self) -> int:
        # A classifier's rows of two dimensions may have their steps first.
        has_channels = len(self.shape) > 2 or (len(self.shape) == 2 and self.spec.columns.needs.generates)
        return self.shape[0] if has_channels and self.shape[0] <= MOST_APART else 1

    def _cells(self, inputs: Tensor) -> Tensor:
        if self.is_flat:
            return inputs
        by_channel = inputs.double().reshape(len(inputs), min(self._channels, inputs.shape[1]), -1)
        moments = torch.stack([by_channel.mean(2), by_channel.std(2, correction=0)], 2)
        return moments.expand(-1, self._channels, -1).flatten(1)

    def _widened(self, scaling: Scaling) -> Scaling:
        """A scale with a knee is not in the input's units, and its logarithm already tames a large move."""
        least = 0 if scaling.knee else self.spec.columns.needs.perturbation
        return replace(scaling, scale=max(scaling.scale, least))

    def _of_input(self, name: str, summaries: Sequence[Summary]) -> Scaling:
        """A table would drop a column that is constant or too rare. Here it is kept within the limit."""
        if self.spec.columns.needs.generates:  # Its scale must have an inverse.
            mean, deviation = moments_in(summaries, name)
            return Scaling(mean, deviation or 1.0)
        fitted = self.spec.summariser.fit(name, summaries, "number")
        return BLIND if isinstance(fitted, str) else Scaling.of(fitted)

    def _of_channel(self, means: str, deviations: str, summaries: Sequence[Summary]) -> Scaling:
        """The variance is that between the rows' means, plus the mean square of their own deviations."""
        between, within = moments_in(summaries, means), moments_in(summaries, deviations)
        deviation = math.hypot(between.deviation, *within) or 1.0
        limit = CHANNEL_LIMIT if self.spec.summary.scaling == "robust" else Scaling.limit
        return Scaling(between.mean, deviation, limit)


def scales_of(columns: Sequence[Encoding]) -> list[Encoding]:
    """Return what a network needs of the fitted columns, as its file holds that."""
    stored = (Scaling.of(column).stored() for column in columns)
    return [{name: each[name] for name in ("mean", "scale", "limit", "knee", "spikes")} for each in stored]


def simulated_scales(train: Samples, spec: DataSpec) -> list[Encoding]:
    """Return the scales that a study finds whose only site has these rows, or a fixed sample of them."""
    columns = InputColumns(train.shape, spec)
    most = MOST_FLAT_ROWS if columns.is_flat and not train.is_lazy else MOST_COSTLY_ROWS
    rows = np.sort(stream(0, "rows to scale by").permutation(len(train))[:most])
    summary = columns.added_to(Summary([""], np.array([[len(rows)], [0], [0]])), train, rows)
    return scales_of(columns.fit([summary]))
