"""The sums over training rows by which a model is held to its limits. Those of several sites add up."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fedminimax.data import Samples
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.tasks.limits.features import LastLayer, has_indicator, products_that_hide_rows
from fedminimax.tasks.limits.rates import Cell, Limits, membership
from fedminimax.tasks.scoring import logit, predict, rows_per_pass
from fedminimax.utils.digest import digest
from fedminimax.utils.inputs import in_precision

# A row this many widths from the threshold has no weight to speak of.
REACH = 12
ROWS_AT_A_TIME = 1 << 14
# The products are only a step's measure of length, for which this many rows are plenty.
MOST_ROWS_IN_PRODUCTS = 1 << 15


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
        self._members = torch.from_numpy(membership(limits.counted, cells[0]))
        self._places, self._fewest_rows = torch.from_numpy(cells[1]), fewest_rows
        # Only the rates that the gaps need have a gradient. Cells that those do not tell apart are one stratum.
        needed = self._members * torch.tensor([[limits.bears_on(rate)] for rate in limits.counted])
        self._rates_of_strata, strata_of_cells = needed.unique(dim=1, return_inverse=True)
        self._strata = strata_of_cells[self._places]
        # The last layer's inputs, or the outputs if there is none, and the digest of the weights that gave them.
        self._passed, self._passed_by = torch.empty(0), ""

    @torch.no_grad()
    def sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Answer a question of the correction's.

        With `cuts`, in ascending order, the answer has each rate's `rows`, and its `calls` above each cut.

        With a `width` too, a call is smoothed to the sigmoid of its score over that width, and the answer has the
        `gradients` of each rate's calls in the last layer. With a number of `directions`, it has the `products` of the
        features along those, in which a row whose score is a `neighbourhood` from the threshold weighs half.
        """
        scores = self._scores()
        sums = self._calls(scores, question["cuts"])
        if self._last and "width" in question:
            sums["gradients"] = self._gradients(self._last, scores, float(question["width"]))
        if self._last and "directions" in question:
            weights = 1 / (1 + (scores / question["neighbourhood"]).square())
            sums["products"] = self._products(self._last, weights, int(question["directions"]))
        return sums

    def _calls(self, scores: Tensor, cuts: Tensor) -> dict[str, Tensor]:
        cuts_below, bins = torch.searchsorted(cuts, scores), len(cuts) + 1
        counts = (self._places * bins + cuts_below).bincount(minlength=self._members.shape[1] * bins)
        at_least = (self._members @ counts.view(-1, bins)).flip(1).cumsum(1).flip(1)
        return {"rows": at_least[:, 0].int(), "calls": at_least[:, 1:].int()}

    def _gradients(self, last: LastLayer, scores: Tensor, width: float) -> Tensor:
        """A difference of rates can be one stratum, so each stratum's width holds several of its rows."""
        by_stratum = torch.zeros(self._rates_of_strata.shape[1], last.size, dtype=torch.float64)
        strata = self._strata.argsort(stable=True).split(self._strata.bincount().tolist())
        for stratum, rows in enumerate(strata):
            if len(rows) < self._fewest_rows:
                continue
            distances = scores[rows].abs()
            own_width = distances.kthvalue(self._fewest_rows).values.clamp(min=width)
            for near in rows[distances < REACH * own_width].split(ROWS_AT_A_TIME):
                smoothed = (scores[near] / own_width).sigmoid()
                by_stratum[stratum] += (smoothed * (1 - smoothed) / own_width) @ last.features(self._passed[near])
        return self._rates_of_strata.double() @ by_stratum

    def _products(self, last: LastLayer, weights: Tensor, directions: int) -> Tensor:
        stride = math.ceil(len(weights) / MOST_ROWS_IN_PRODUCTS)
        inputs, weights = self._passed[::stride], weights[::stride]
        # Where an input stays as it is, weights that change from sum to sum would tell its few rows apart.
        is_learnt = any(weight.requires_grad for weight in self._other_than_last(self._network.parameters()))
        if not is_learnt or has_indicator(inputs, self._fewest_rows):
            weights = torch.ones_like(weights)
        features = weights.sqrt()[:, None] * last.features_along(inputs, directions)
        return stride * products_that_hide_rows(features, self._fewest_rows)

    def _other_than_last(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        own = set(self._last.layer.parameters()) if self._last else set()
        return [tensor for tensor in tensors if tensor not in own]

    def _scores(self) -> Tensor:
        # A correction moves only the last layer, so the rest of the network runs once for all of its questions.
        own = list(self._last.layer.parameters()) if self._last else []
        rest = self._other_than_last((*self._network.parameters(), *self._network.buffers()))
        name = digest(*(tensor.float() for tensor in rest))
        if name != self._passed_by:
            self._passed, self._passed_by = self._pass().cpu(), name
        outputs = linear(self._passed, *(each.cpu() for each in own)) if own else self._passed
        return logit(outputs.double())

    def _pass(self) -> Tensor:
        if not self._last:
            return predict(self._network, self._samples, self._communicator)
        layer, seen = self._last.layer, list[Tensor]()

        def inputs_of_layer(rows: slice) -> Tensor:
            self._network(in_precision(self._samples.inputs(rows), layer.weight.dtype))
            return seen.pop()

        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return self._communicator.map_rows(inputs_of_layer, len(self._samples), rows_per_pass(self._samples))


def blank_sums(question: Mapping[str, Tensor], rates: int, last: LastLayer | None) -> dict[str, Tensor]:
    """Return what `TrainingRows.sums` would for no rows."""
    counts = {"rows": (rates,), "calls": (rates, len(question["cuts"]))}
    sums = {name: torch.zeros(shape, dtype=torch.int32) for name, shape in counts.items()}
    if last and "width" in question:
        sums["gradients"] = torch.zeros(rates, last.size, dtype=torch.float64)
    if last and "directions" in question:
        size = min(last.size, int(question["directions"]) + 1)
        sums["products"] = torch.zeros(size, size, dtype=torch.float64)
    return sums
