"""Holding a model to its limits, and what is then known of its calls on the training rows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.config.constraints import FEWEST_ROWS
from fedminimax.models.last_layer import last_dense_layer
from fedminimax.statistics.statistic import Scored, Statistic, Statistics
from fedminimax.statistics.thresholds import CountsAbove
from fedminimax.tasks.correction import Ask, Correction, Question
from fedminimax.tasks.limits.cells import Cells
from fedminimax.tasks.limits.counting import Total, TrainingRows, unions_of
from fedminimax.tasks.limits.features import LastLayer, directions_hidden_by
from fedminimax.tasks.limits.rates import ALL, FALSE_ALERTS, RECALL, Limits, Rate
from fedminimax.tasks.limits.reporting import Calls
from fedminimax.tasks.limits.search import Search, Tally, rows_in
from fedminimax.tasks.scoring import logit
from fedminimax.tasks.task import Task
from fedminimax.utils.text import some

# A model falls short if it gives one of its answers to less than this share of the rows that should have it.
IDLE_SHARE = 0.1
# It also does if its threshold has cost more than this share of its accuracy's lead over the commonest class.
COSTLY_SHARE = 0.5
# Weights on rows may never close the gap of a group that has less than this share of a rate's rows.
SMALL_GROUP = 0.1


class WithinLimits(Correction):
    """It finds the `cut`, and each counted rate's `rows` and `calls`, with the deviation of any `noise` on those."""

    def __init__(self, task: Task, planned: Limits, cells: Cells) -> None:
        self._task, self._planned, self._cells = task, planned, cells
        nothing = np.zeros(len(planned.counted))
        self.found = _as_tensors(Tally(0, nothing, nothing, nothing, 0))
        # Whether the game weighs each row after clipping, which makes it slower to reach the limits.
        self.game_weighs_rows = False

    @property
    def cut(self) -> float:
        """A row is called positive where its score is above this."""
        return float(self.found["cut"])

    @property
    def counts(self) -> dict[Rate, Calls]:
        columns = (self.found[name].tolist() for name in ("calls", "rows", "noise") if name in self.found)
        counts = zip(self._planned.counted, map(Calls, *columns), strict=True)
        return {rate: calls for rate, calls in counts if calls.rows}

    @property
    def limits(self) -> Limits:
        """Those that the model has been held to. Only exact counts overrule the sizes that the game goes by."""
        rows = self.found["rows"]
        return self._planned.with_rows(rows.tolist()) if rows.any() and "noise" not in self.found else self._planned

    def apply(self, ask: Ask) -> None:
        values, limits, config = ask({"cuts": torch.zeros(1, dtype=torch.float64)}), self._planned, self._task.config
        if not values["calls"].noise.any():
            limits = limits.with_rows(rows_in(values).tolist())
        rows_of_a_holder = self.access.rows_of_a_holder or len(self._task.dataset.train)
        directions = directions_hidden_by(rows_of_a_holder, config.fewest_rows)
        tally = Search(limits, ask, self._last_layer, directions).apply()
        # The counts are saved with the model, so none of a group may show a few rows.
        hides_rows = (tally.rows >= min(config.fewest_rows, FEWEST_ROWS)) | (tally.noise > 0)
        is_saved = hides_rows | [rate.group == ALL for rate in limits.counted]
        self.found = _as_tensors(replace(tally, rows=tally.rows * is_saved, calls=tally.calls * is_saved))

    def statistics(self, question: Question) -> Statistics:
        """Each rate has its `rows`, and its `calls` above each of the question's `cuts`, which ascend.

        With a `width`, a call is smoothed to the sigmoid of its score over that width, and each rate has the
        `gradients` of its calls in the last layer. With a number of `directions`, there are the `products` of the
        features along those, in which a row whose score is a `neighbourhood` from the threshold weighs half.
        """
        limits, last, rates = self._planned, self._last_layer, len(self._planned.counted)
        cuts = question.get("cuts", torch.empty(0)).numpy()
        overlap = 1 if limits.is_budget else self._cells.overlap
        statistics: dict[str, Statistic[Any]] = {
            "rows": Total(np.zeros(rates, np.int32), lambda _: self._rows.sizes),
            "calls": CountsAbove(cuts, unions_of(limits), overlap, lambda rows: self._rows.ranked(rows)),
        }
        if last and "width" in question:
            width = float(question["width"])
            statistics["gradients"] = Total(
                np.zeros((rates, last.size)), lambda rows: self._rows.gradients(rows, width)
            )
        if last and "directions" in question:
            directions, neighbourhood = int(question["directions"]), float(question["neighbourhood"])
            size = min(last.size, directions + 1)
            statistics["products"] = Total(
                np.zeros((size, size)), lambda rows: self._rows.products(rows, directions, neighbourhood)
            )
        return statistics

    def scored(self) -> Scored:
        return self._rows.scored()

    def like(self, found: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        ones = np.ones(len(self._planned.counted))
        return _as_tensors(Tally(0, ones, ones, ones * ("noise" in found), 0))

    def shortfall(self, report: Mapping[str, Any]) -> str:
        if self.limits.limit_nothing:
            return "no two groups could be compared, so nothing was limited. Check --protected and --constraint"
        section = report.get("constraint", {})
        if section.get("broken") and not self.access.counts_every_model:
            return f"it breaks its limit on {some(section['broken'])}. In a new run, {self._remedy_for_a_breach()}"
        idle = self._how_idle()
        if idle and self.counts[RECALL].noise:
            idle = f"by noisy counts, {idle}"
        how = idle or _how_costly(section.get("threshold_cost"))
        return how and f"{how}. In a new run, {self._remedy()}"

    def _how_idle(self) -> str:
        """Say how the model keeps its limits by giving nearly all rows one answer, if it does."""
        counts = self.counts
        if not counts.keys() >= {RECALL, FALSE_ALERTS}:
            return ""
        positives, negatives = counts[RECALL], counts[FALSE_ALERTS]
        called, rows = positives.called + negatives.called, positives.rows + negatives.rows
        if called in (0, rows):
            return f"it calls {'every' if called else 'no'} training row positive"
        if self._planned.is_budget:
            return ""
        # A sound model calls about as many rows as are positive, or as its budget allows.
        usual = min(positives.rows, self._task.config.max_fpr * negatives.rows or math.inf)
        if called < IDLE_SHARE * usual or rows - called < IDLE_SHARE * negatives.rows:
            return f"it calls {called:,} of the {rows:,} training rows positive, and {positives.rows:,} are"
        return ""

    def _remedy(self) -> str:
        config = self._task.config
        if self._planned.is_budget:
            return f"give {'--max-fpr' if config.max_fpr else '--slack'} a value further from 0 and 1"
        if self.game_weighs_rows:  # The threshold has had to close what the game left of a gap.
            rows = self._planned.rows
            has_small_group = any(rows[rate] < SMALL_GROUP * rows[rate.overall] for rate in self._planned.of_groups)
            return "raise --slack, or " + ("join small groups" if has_small_group else "give more --rounds")
        if config.max_fpr or not config.slack:
            return "raise --slack, or protect fewer groups"
        return "give --max-fpr 0.05 if positives are rare, which calls the likeliest rows, or else raise --slack"

    def _remedy_for_a_breach(self) -> str:
        if not self.counts:
            return "let noisy counts choose the threshold, which takes --dp example without --statistics-epsilon 0"
        if self._planned.is_budget:
            return "raise --epsilon, so that the counts which choose the threshold have less noise"
        return self._remedy()

    @cached_property
    def _last_layer(self) -> LastLayer | None:
        """None where it may not move."""
        if self._planned.is_budget or not self.access.sums_features:
            return None
        inputs = self._task.network_builder.trial_rows.inputs(slice(0, 2))
        layer = last_dense_layer(self._task.model, inputs, logit)
        return LastLayer(layer) if layer and layer.out_features <= 2 else None

    @cached_property
    def _rows(self) -> TrainingRows:
        """A site's task gets its rows after it is built, and a coordinator's never does."""
        task = self._task
        train, fewest = task.dataset.train, task.config.fewest_rows
        cells = self._cells.of(train)
        return TrainingRows(task.model, self._last_layer, train, cells, self._planned, fewest, task.communicator)


def _how_costly(cost: Mapping[str, float] | None) -> str:
    """Say how the threshold has taken most of what the model had learnt, if it has."""
    if cost is None:
        return ""
    before, after, commonest = cost["accuracy_at_zero"], cost["accuracy"], cost["commonest_class"]
    if before - after <= COSTLY_SHARE * (before - commonest):
        return ""
    return (
        f"moving its threshold for the limits has lowered its accuracy from {before:.3f} to {after:.3f}, where "
        f"the commonest class has {commonest:.3f}"
    )


def _as_tensors(tally: Tally) -> dict[str, Tensor]:
    rows, calls = (torch.tensor(counts.round(), dtype=torch.int64) for counts in (tally.rows, tally.calls))
    tensors = {"cut": torch.tensor(tally.cut, dtype=torch.float64), "rows": rows, "calls": calls}
    return tensors | {"noise": torch.tensor(tally.noise, dtype=torch.float64)} if tally.noise.any() else tensors
