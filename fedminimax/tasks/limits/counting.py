"""The sums over training rows by which a model is held to its limits. Those of several sites add up."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fedminimax.data import Samples
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.statistics.statistic import Floats, Scored, Statistic, Sum
from fedminimax.statistics.thresholds import Ranked
from fedminimax.tasks.limits.features import LastLayer, has_indicator, products_that_hide_rows
from fedminimax.tasks.limits.rates import ALL_CALLS, FALSE_ALERTS, RECALL, Cell, Limits, Rate, membership
from fedminimax.tasks.scoring import logit, predict, rows_per_pass
from fedminimax.utils.digest import digest
from fedminimax.utils.inputs import in_precision

# A row this many widths from the threshold has no weight to speak of.
REACH = 12
ROWS_AT_A_TIME = 1 << 14
# The products are only a step's measure of length, for which this many rows are plenty.
MOST_ROWS_IN_PRODUCTS = 1 << 15


class Total(Statistic[Sum]):
    """An array that the training rows add up to. A row's part in it has no bound, so it is exact or not given."""

    def __init__(self, blank: Sum, of_rows: Callable[[Scored], Sum]) -> None:
        self._blank, self._of_rows = blank, of_rows

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return "of those rows too, sums of the last layer's inputs and of their products"

    def of(self, rows: Scored) -> Sum:
        return self._of_rows(rows)

    def blank(self) -> Sum:
        return self._blank

    def as_sum(self, value: Sum) -> Sum:
        return value.astype(self._blank.dtype)

    def from_sum(self, total: Sum) -> Sum:
        return total


def _parts_of(limits: Limits) -> list[Rate]:
    """Return the counted rates but that of all rows, which follows from those of the two sides.

    A row is in one of these for its side, and in at most one more for each protected column.
    """
    return [rate for rate in limits.counted if rate != ALL_CALLS]


def unions_of(limits: Limits) -> Indices:
    """Return the matrix that takes the counts of the parts to those of all the counted rates."""
    unions = ({RECALL, FALSE_ALERTS} if rate == ALL_CALLS else {rate} for rate in limits.counted)
    return np.array([[part in union for part in _parts_of(limits)] for union in unions], np.int64)


class TrainingRows:
    """The training rows that lie in one place, as the network now scores them."""

    def __init__(
        self,
        network: nn.Module,
        last: LastLayer | None,
        samples: Samples,
        cells: tuple[Sequence[Cell], Indices],
        limits: Limits,
        fewest_rows: int,
        communicator: Communicator,
    ) -> None:
        """`cells` are those that occur, and each row's place among them. No sum of features rests on fewer rows."""
        self._network, self._last, self._samples, self._communicator = network, last, samples, communicator
        self._members_of_parts, self._places = membership(_parts_of(limits), cells[0]), cells[1]
        self._fewest_rows = fewest_rows
        members = membership(limits.counted, cells[0])
        # The rows of each counted rate.
        self.sizes = members @ np.bincount(self._places, minlength=len(cells[0]))
        # Only the rates that the gaps need have a gradient. Cells that those do not tell apart are one stratum.
        needed = torch.from_numpy(members) * torch.tensor([[limits.bears_on(rate)] for rate in limits.counted])
        self._rates_of_strata, strata_of_cells = needed.unique(dim=1, return_inverse=True)
        self._strata = strata_of_cells[self._places]
        # The last layer's inputs, or the outputs if there is none, and the digest of the weights that gave them.
        self._passed, self._passed_by = torch.empty(0), ""

    @torch.no_grad()
    def scored(self) -> Scored:
        # A correction moves only the last layer, so the rest of the network runs once for all of its questions.
        own = list(self._last.layer.parameters()) if self._last else []
        rest = self._other_than_last((*self._network.parameters(), *self._network.buffers()))
        name = digest(*(tensor.float() for tensor in rest))
        if name != self._passed_by:
            self._passed, self._passed_by = self._pass().cpu(), name
        outputs = linear(self._passed, *(each.cpu() for each in own)) if own else self._passed
        return Scored(outputs.double(), self._samples.labels, self._samples)

    def ranked(self, rows: Scored) -> Ranked:
        return Ranked(logit(rows.outputs).numpy(), self._members_of_parts, self._places)

    def gradients(self, rows: Scored, width: float) -> Floats:
        """A difference of rates can be one stratum, so each stratum's width holds several of its rows."""
        last, scores = self._last, logit(rows.outputs)
        assert last is not None
        by_stratum = torch.zeros(self._rates_of_strata.shape[1], last.size, dtype=torch.float64)
        strata = self._strata.argsort(stable=True).split(self._strata.bincount().tolist())
        for stratum, own in enumerate(strata):
            if len(own) < self._fewest_rows:
                continue
            distances = scores[own].abs()
            own_width = distances.kthvalue(self._fewest_rows).values.clamp(min=width)
            for near in own[distances < REACH * own_width].split(ROWS_AT_A_TIME):
                smoothed = (scores[near] / own_width).sigmoid()
                by_stratum[stratum] += (smoothed * (1 - smoothed) / own_width) @ last.features(self._passed[near])
        return (self._rates_of_strata.double() @ by_stratum).numpy()

    def products(self, rows: Scored, directions: int, neighbourhood: float) -> Floats:
        assert self._last is not None
        weights = 1 / (1 + (logit(rows.outputs) / neighbourhood).square())
        stride = math.ceil(len(weights) / MOST_ROWS_IN_PRODUCTS)
        inputs, weights = self._passed[::stride], weights[::stride]
        # Where an input stays as it is, weights that change from sum to sum would tell its few rows apart.
        is_learnt = any(weight.requires_grad for weight in self._other_than_last(self._network.parameters()))
        if not is_learnt or has_indicator(inputs, self._fewest_rows):
            weights = torch.ones_like(weights)
        features = weights.sqrt()[:, None] * self._last.features_along(inputs, directions)
        return stride * products_that_hide_rows(features, self._fewest_rows).numpy()

    def _other_than_last(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        own = set(self._last.layer.parameters()) if self._last else set()
        return [tensor for tensor in tensors if tensor not in own]

    def _pass(self) -> Tensor:
        if not self._last:
            return predict(self._network, self._samples, self._communicator)
        layer, seen = self._last.layer, list[Tensor]()

        def inputs_of_layer(rows: slice) -> Tensor:
            self._network(in_precision(self._samples.inputs(rows), layer.weight.dtype))
            return seen.pop()

        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return self._communicator.map_rows(inputs_of_layer, len(self._samples), rows_per_pass(self._samples))
