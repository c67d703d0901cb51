"""The sums over training rows by which a model is held to its limits. Those of several sites add up."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from fedminimax.data import Samples
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator
from fedminimax.tasks.limits.rates import Cell, Rate, membership
from fedminimax.tasks.scoring import logit, predict, rows_per_pass
from fedminimax.utils.digest import digest
from fedminimax.utils.inputs import in_precision
from fedminimax.utils.randomness import stream

# The moments grow with the square of the features, so a wider layer is moved within a random subspace.
MOST_FEATURES = 256
# A row this many widths from the threshold has no weight to speak of.
REACH = 12
ROWS_AT_A_TIME = 1 << 14


class LastLayer:
    """A network's last dense layer, seen as weights on some features and a constant that give the score."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer, self._subspace = layer, None
        if layer.in_features > MOST_FEATURES:
            directions = stream(0, "subspace").normal(size=(layer.in_features, MOST_FEATURES))
            self._subspace = torch.from_numpy(directions / np.sqrt(layer.in_features))
        self.size = min(layer.in_features, MOST_FEATURES) + 1

    def features(self, inputs: Tensor) -> Tensor:
        """Return [rows, size] from the layer's inputs."""
        inputs = inputs.double()
        return pad(inputs if self._subspace is None else inputs @ self._subspace, (0, 1), value=1)

    @torch.no_grad()
    def move(self, step: Tensor) -> None:
        """Add `step` · features to every row's score."""
        weights = step[:-1] if self._subspace is None else self._subspace @ step[:-1]
        # The score is the last output, less the first if there are two.
        self.layer.weight[-1] += weights.to(self.layer.weight)
        self.layer.bias[-1] += step[-1].item()


class TrainingRows:
    """The training rows that lie in one place, as the network now scores them."""

    def __init__(
        self,
        network: nn.Module,
        last: LastLayer | None,
        samples: Samples,
        cells: tuple[Sequence[Cell], Indices],
        rates: Sequence[Rate],
        fewest_rows: int,
        communicator: Communicator,
    ) -> None:
        """`cells` are those that occur, and each row's place among them. No sum of features rests on fewer rows."""
        self._network, self._last, self._samples, self._communicator = network, last, samples, communicator
        self._members, self._places = torch.from_numpy(membership(rates, cells[0])), torch.from_numpy(cells[1])
        self._fewest_rows = fewest_rows
        self._rows_of_rates = _without_rare_rates(self._members, self._places, fewest_rows)
        # The last layer's inputs, or the outputs if there is none, and the digest of the weights that gave them.
        self._passed, self._passed_by = torch.empty(0), ""

    @torch.no_grad()
    def sums(self, question: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Answer a question of the correction's.

        With `cuts`, in ascending order, the answer has each rate's `rows`, and its `calls` above each cut. With a
        `width` too, a call is smoothed to the sigmoid of its score over that width. The answer then also has the
        `gradients` of each rate's calls in the last layer, and the `products` of all rows' gradients and features.
        """
        scores = self._scores()
        sums = self._calls(scores, question["cuts"])
        if self._last and "width" in question:
            sums |= self._moments(self._last, scores, float(question["width"]))
        return sums

    def _calls(self, scores: Tensor, cuts: Tensor) -> dict[str, Tensor]:
        cuts_below, bins = torch.searchsorted(cuts, scores), len(cuts) + 1
        counts = (self._places * bins + cuts_below).bincount(minlength=self._members.shape[1] * bins)
        at_least = (self._members @ counts.view(-1, bins)).flip(1).cumsum(1).flip(1)
        return {"rows": at_least[:, 0].int(), "calls": at_least[:, 1:].int()}

    def _moments(self, last: LastLayer, scores: Tensor, width: float) -> dict[str, Tensor]:
        # A rate's rows are smoothed over a width that holds several of them, so that no sum shows a single row.
        widths = torch.zeros_like(scores)
        for rows in self._rows_of_rates:
            reach = scores[rows].abs().kthvalue(self._fewest_rows).values.item()
            widths[rows] = widths[rows].clamp(min=max(width, reach))
        by_cell = torch.zeros(self._members.shape[1], last.size, dtype=torch.float64)
        products = torch.zeros(last.size, last.size, dtype=torch.float64)
        for rows in (scores.abs() < REACH * widths).nonzero().flatten().split(ROWS_AT_A_TIME):
            features, smoothed = last.features(self._passed[rows]), (scores[rows] / widths[rows]).sigmoid()
            gradients = features * (smoothed * (1 - smoothed) / widths[rows])[:, None]
            by_cell.index_add_(0, self._places[rows], gradients)
            products += gradients.T @ features
        return {"gradients": self._members.double() @ by_cell, "products": products}

    def _scores(self) -> Tensor:
        # A correction moves only the last layer, so the rest of the network runs once for all of its questions.
        own = list(self._last.layer.parameters()) if self._last else []
        rest = (*self._network.parameters(), *self._network.buffers())
        name = digest(*(tensor.float() for tensor in rest if not any(tensor is each for each in own)))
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


def _without_rare_rates(members: Tensor, places: Tensor, fewest_rows: int) -> list[Tensor]:
    """Return the rows of each rate, once all rows that belong to a rate with too few of them have been left out."""
    sizes = places.bincount(minlength=members.shape[1])
    while (is_rare := ((rows := members @ sizes) > 0) & (rows < fewest_rows)).any():
        sizes[members[is_rare].any(0)] = 0
    return [(cells * sizes)[places].nonzero().flatten() for cells in members[rows > 0]]


def blank_sums(question: Mapping[str, Tensor], rates: int, last: LastLayer | None) -> dict[str, Tensor]:
    """Return what `TrainingRows.sums` would for no rows."""
    counts = {"rows": (rates,), "calls": (rates, len(question["cuts"]))}
    sums = {name: torch.zeros(shape, dtype=torch.int32) for name, shape in counts.items()}
    if last and "width" in question:
        moments = {"gradients": (rates, last.size), "products": (last.size, last.size)}
        sums |= {name: torch.zeros(shape, dtype=torch.float64) for name, shape in moments.items()}
    return sums
