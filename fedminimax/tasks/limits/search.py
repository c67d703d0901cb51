"""The search for a model that keeps its limits on the training rows, from sums over those rows alone.

The game only approaches its limits: its iterates swing about them, and local steps on clients of one group bias it. So
the last layer takes a few steps that close the gaps. If those do not get there, the threshold moves. Some threshold
always serves, since a model that calls no row has no gap.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.functional import pad

from fedminimax.config.constraints import BUDGET
from fedminimax.data.dataset import Indices
from fedminimax.statistics.statistic import Floats, Sum, Values
from fedminimax.tasks.correction import Ask
from fedminimax.tasks.limits.features import LastLayer, directions
from fedminimax.tasks.limits.rates import ALL, FALSE_ALERTS, RECALL, Limits
from fedminimax.tasks.limits.steps import aims_in_whole_rows, aims_within, covariance_from, smallest_step

# Another processor or batch size may round a score this near the threshold to its other side.
ROUNDING = 1e-4
# The first thresholds to try. They are densest near zero, and reach beyond the scores of any sound model.
LADDER = np.sinh(np.arange(-60, 61) / 4) / 4
FINER_CUTS, REFINEMENTS = 33, 2
# The rates are smoothed over these shares of the scores' deviation. The first steps move many rows, and the last few.
WIDTHS = np.geomspace(0.25, 0.005, 40)
# A step is measured by how it changes the scores that lie within about this share of their deviation of the threshold.
NEIGHBOURHOOD = 0.4
STEPS_BEFORE_WHOLE_ROWS = 4
# A gap of fewer deviations of its noise cannot be told from none.
SURE = 2


@dataclass(frozen=True)
class Tally:
    """How a model does on the training rows at one threshold. The arrays follow `Limits.counted`."""

    cut: float
    rows: Sum
    calls: Sum
    # The deviation of the noise on those counts.
    noise: Floats
    # How far the worst gap may lie outside its bound. It is zero where the limits hold.
    excess: float

    def of_sides(self, limits: Limits) -> tuple[Indices, Indices]:
        """Return the rows and the calls, each of the positives and then of the negatives."""
        places = [limits.counted.index(RECALL), limits.counted.index(FALSE_ALERTS)]
        return self.rows[places], self.calls[places]


def rows_in(values: Values) -> Indices:
    """Return the rows of each counted rate. Counts that have noise come with their own."""
    rows: Indices = values.get("rows", values["calls"].sizes)
    return rows


class Search:
    def __init__(self, limits: Limits, ask: Ask, last: LastLayer | None = None, most_directions: int = 0) -> None:
        """Without a `last` layer, only the threshold moves. The products are asked along `most_directions`."""
        self._limits, self._ask, self._last, self._directions = limits, ask, last, most_directions
        self._differences = limits.differences()
        self._wants_recall = limits.max_fpr is not None

    def apply(self) -> Tally:
        """Change the last layer if need be, and return the threshold at which the model keeps its limits."""
        if self._limits.is_budget or (self._wants_recall and not self._last):
            return self._best_threshold()
        if self._wants_recall and self._last:
            self._spend_the_budget(self._last)
        tally, _ = self._at_zero()
        if tally.excess and self._last:
            tally = self._move(self._last, tally)
        # The steps may have left some of a budget of alerts unspent.
        if tally.excess or self._wants_recall or self._is_behind_one_answer(tally):
            return self._best_threshold()
        return tally

    def _is_behind_one_answer(self, tally: Tally) -> bool:
        """Whether giving every row the same answer, which keeps any limit on gaps, would make fewer errors."""
        (positives, negatives), (hits, false_alerts) = tally.of_sides(self._limits)
        return bool(positives - hits + false_alerts > min(positives, negatives))

    def _spend_the_budget(self, last: LastLayer) -> None:
        """Shift the scores so that zero is the lowest threshold within the budget of false alerts."""
        cut = Search(replace(self._limits, constraint=BUDGET), self._ask).apply().cut
        last.move(pad(torch.tensor([-cut], dtype=torch.float64), (last.size - 1, 0)))

    def _move(self, last: LastLayer, tally: Tally) -> Tally:
        """Step until the limits hold, or else leave the layer where it came nearest."""
        best, since_best = tally, np.zeros(last.size)
        deviation = self._deviation()
        _, values = self._at_zero(directions=self._directions, neighbourhood=NEIGHBOURHOOD * deviation)
        covariance = covariance_from(values["products"], directions(last.size - 1, self._directions).numpy())
        for number, width in enumerate(WIDTHS * deviation):
            tally, values = self._at_zero(width=width)
            if tally.excess <= best.excess:
                best, since_best = tally, np.zeros(last.size)
            gradients = values["gradients"]
            # The last feature is the constant, so its gradient is the weight of the rows near the threshold.
            near = gradients.sum(0)
            if not (tally.excess and near[-1] > 0 and np.isfinite(covariance + near).all()):
                break
            moments = covariance + np.outer(near, near) / near[-1] ** 2
            rows = tally.rows.clip(min=1)
            rates = tally.calls / rows
            if number < STEPS_BEFORE_WHOLE_ROWS:
                aims = aims_within(self._limits, rows)
            else:
                aims = aims_in_whole_rows(self._limits, rows, rates)
            step = smallest_step(aims, rates, gradients / rows[:, None], moments, longest=width)
            last.move(torch.from_numpy(step))
            since_best += step
        last.move(torch.from_numpy(-since_best))
        return best if not since_best.any() else self._at_zero()[0]

    def _deviation(self) -> float:
        """Return that of the scores, from their counts along the ladder."""
        called = np.array([tally.of_sides(self._limits)[1].sum() for tally in self._at(LADDER)[0]])
        middles, shares = (LADDER[1:] + LADDER[:-1]) / 2, -np.diff(called) / max(1, called[0])
        return max(float(np.sqrt(shares @ np.square(middles - shares @ middles))), 100 * ROUNDING)

    def _best_threshold(self) -> Tally:
        """Search ever finer ladders around the best threshold so far."""
        cuts, found = LADDER, list[Tally]()
        for _ in range(1 + REFINEMENTS):
            found += self._at(cuts)[0]
            best = min(found, key=self._cost)
            place = int(np.abs(cuts - best.cut).argmin())
            cuts = np.linspace(cuts[max(0, place - 1)], cuts[min(len(cuts) - 1, place + 1)], FINER_CUTS)
        return best

    def _cost(self, tally: Tally) -> tuple[float, ...]:
        """The limits come first. A budget of alerts then wants the lowest threshold, and else the fewest errors."""
        if self._wants_recall:
            return tally.excess, tally.cut
        (positives, _), (hits, false_alerts) = tally.of_sides(self._limits)
        return tally.excess, positives - hits + false_alerts, abs(tally.cut)

    def _at_zero(self, **more: float) -> tuple[Tally, Values]:
        (tally,), values = self._at(np.zeros(1), **more)
        return tally, values

    def _at(self, cuts: Floats, **more: float) -> tuple[list[Tally], Values]:
        """Ask for the calls just below each cut, at it and just above it, and take each gap at its worst."""
        margins = ROUNDING * np.maximum(1, np.abs(cuts))
        asked, places = np.unique(np.concatenate([cuts - margins, cuts, cuts + margins]), return_inverse=True)
        question = {"cuts": asked, **more}
        values = self._ask({name: torch.tensor(value, dtype=torch.float64) for name, value in question.items()})
        rows, counts = rows_in(values), values["calls"]
        most, calls, fewest = np.split(counts.above[:, places], 3, axis=1)
        highest, lowest = (each / rows.clip(min=1)[:, None] for each in (most, fewest))
        plus, minus = self._differences.clip(min=0), self._differences.clip(max=0)
        widest = np.maximum(plus @ highest + minus @ lowest, -(plus @ lowest + minus @ highest))
        excess = (widest - self._bounds_under(counts.noise, rows)[:, None]).max(0, initial=0).tolist()
        tallies = [
            Tally(float(cut), rows, calls[:, at], counts.noise, float(excess[at])) for at, cut in enumerate(cuts)
        ]
        return tallies, values

    def _bounds_under(self, noise: Floats, rows: Indices) -> Floats:
        """Return the bounds that the counted gaps must keep: the limits, less one deviation of any noise.

        Where the noise is large, that would be met by luck or by calling no row. A group's gap then moves the threshold
        only if it is sure to be one, and a budget of alerts keeps half of its size.
        """
        deviations = np.linalg.norm(self._differences * noise / rows.clip(min=1), axis=1)
        bounds = np.array(list(self._limits.bounds.values()))
        is_budget = np.array([rate.group == ALL for rate in self._limits.bounds])
        return np.maximum(bounds - deviations, np.where(is_budget, bounds / 2, SURE * deviations))
