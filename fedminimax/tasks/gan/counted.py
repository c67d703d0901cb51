"""The scores of generated rows, points and signals. All follow from sums over the held-out rows."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fedminimax.data import Samples
from fedminimax.metrics.memorisation import FEWEST_HELD_OUT, MOST_MEMORISED
from fedminimax.metrics.near_rows import excess_of_copies
from fedminimax.statistics.cells import CellCounts, Indices, Tables
from fedminimax.statistics.copies import Copies, Excess
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.scores import Scores
from fedminimax.statistics.statistic import Floats, HeldOut, LocalValues, Scored, Statistics, Values
from fedminimax.tasks.gan.likeness import Axis, Binned, Likeness
from fedminimax.tasks.gan.medium import EVALUATION_SEED, Figures, Medium
from fedminimax.tasks.gan.utility import Utility
from fedminimax.tasks.task import Evaluation, Inspection, Task
from fedminimax.utils.digest import digest

KINDS = (CellCounts, Scores, Mean, Copies)
# Two metrics, and the statistics that they follow from.
COPIES, LOSS = "copies", "test_loss"
EXCESS, LOSSES = "excess", "losses"
MOST_SEARCHED = 2000
# A share of copies counts only as far as it is so many standard errors above none.
ERRORS = 3
DIRECTIONS = {
    **dict.fromkeys(("mismatch", "column_distance", "pair_distance", COPIES, LOSS), "min"),
    **dict.fromkeys(("utility_auc", "utility_accuracy", "utility_r2"), "max"),
}


class Drawn:
    """The rows by which one model is judged, and their labels. What follows from them is worked out only once."""

    def __init__(self, medium: "CountedMedium", model: str) -> None:
        self._medium, self.model = medium, model
        self.rows, self.labels = medium.draw(medium.task.config.score_samples, EVALUATION_SEED)

    @cached_property
    def tables(self) -> dict[str, Tables]:
        return self._medium.likeness.of_generated(self._medium.binned(self.rows))

    @cached_property
    def predictions(self) -> Sequence[Floats]:
        return self._medium.predictions_after(self.rows, self.labels)


class CountedMedium(Medium):
    """Its `rows` are a table's codes, or arrays in standard units, on the processor."""

    # As in `excess_of_copies`.
    norm: ClassVar[float]
    radius: float
    utility: Utility | None
    has_likelihood = False

    def __init__(self, task: Task, columns: int) -> None:
        """So many `columns` are compared."""
        super().__init__(task)
        self.likeness = Likeness(columns, _binned_in)
        self._drawn: Drawn | None = None

    @abstractmethod
    def draw(self, count: int, seed: int) -> tuple[Tensor, Indices]:
        """Return generated rows, and their labels."""

    @abstractmethod
    def read(self, samples: Samples) -> tuple[Tensor, Indices]:
        """Return real rows in the same form."""

    @abstractmethod
    def binned(self, rows: Tensor) -> Binned: ...

    @abstractmethod
    def axes(self) -> list[Axis]: ...

    @abstractmethod
    def for_trees(self, rows: Tensor) -> Floats:
        """Return what the label is predicted from."""

    def for_copies(self, rows: Tensor) -> Tensor:
        """Return the values by which rows count as near."""
        return rows.flatten(1)

    def held_out_losses(self, rows: Tensor) -> Tensor:
        """Return each real row's loss, if the generator `has_likelihood`."""
        return torch.zeros(len(rows))

    @property
    def drawn(self) -> Drawn:
        weights = (each for each in self.model.state_dict().values() if isinstance(each, Tensor))
        model = digest(*weights)
        if not (self._drawn and self._drawn.model == model):
            self._drawn = Drawn(self, model)
        return self._drawn

    def predictions_after(self, rows: Tensor, labels: Indices) -> Sequence[Floats]:
        """Return the predictions, for the test rows and any validation rows, of trees that learn from these rows."""
        parts = [self.read(part)[0] for part in (self.task.dataset.test, self.task.dataset.validation) if part]
        real = self.for_trees(torch.cat(parts))
        found = self.utility.predicted(self.for_trees(rows), labels, real) if self.utility else np.zeros(len(real))
        return np.split(found, [len(parts[0])])

    def check_rows(self) -> None:
        if len(self.task.dataset.test) < FEWEST_HELD_OUT:
            self.task.warnings.append(
                f"with fewer than {FEWEST_HELD_OUT} held-out rows, the generator cannot be checked for copies of the "
                "training rows. Treat it as private as they are."
            )

    def statistics(self) -> Statistics:
        loss = {LOSSES: Mean(lambda outputs, _: outputs[:, 1])} if self.has_likelihood else {}
        of_trees = self.utility.statistics() if self.utility else {}
        return {**self.likeness.statistics(), **of_trees, EXCESS: Copies(self._copies_beside), **loss}

    def scored(self, samples: Samples) -> Scored:
        """The outputs are each row's prediction, its loss, its fine bins and its coarse bins."""
        rows, labels = self.read(samples)
        predictions = self.drawn.predictions[samples is not self.task.dataset.test]
        outputs = np.column_stack([predictions, self.held_out_losses(rows).numpy(), *self.binned(rows)])
        return Scored(torch.from_numpy(outputs), torch.from_numpy(labels), samples)

    def metrics_from(self, values: Values) -> dict[str, float]:
        """The mismatch adds up the others, but for the copies. A generator that copies is never chosen."""
        metrics = self.likeness.distances(values, lambda: self.drawn.tables)
        terms = list(metrics.values())
        if self.utility:
            metrics[self.utility.name] = self.utility.figure(values)
            terms += [] if math.isnan(metrics[self.utility.name]) else [1 - metrics[self.utility.name]]
        if EXCESS not in values:  # A private release has only some of the terms.
            return metrics
        metrics[COPIES] = _clear_share(values[EXCESS])
        if LOSSES in values:
            metrics[LOSS] = values[LOSSES].mean
            terms.append(metrics[LOSS])
        return {"mismatch": sum(terms)} | metrics

    def evaluate(self, samples: Samples) -> Evaluation:
        return Task.evaluate(self.task, samples)

    def completed(self, evaluation: Evaluation, values: Values) -> Evaluation:
        return evaluation

    def report(self, held_out: HeldOut) -> dict[str, Any]:
        compared = self.likeness.report(held_out.test.values, self.drawn.tables, self.axes())
        return {"likeness": compared | {"generated": len(self.drawn.rows)}} if compared else {}

    def inspect(self) -> Inspection:
        if not self.utility:
            return Inspection()
        test, train = self.task.dataset.test, self.task.dataset.train
        rows, labels = self.read(train)
        chosen = np.sort(np.random.RandomState(0).permutation(len(rows))[: len(self.drawn.rows)])
        predictions = self.predictions_after(rows[chosen], labels[chosen])[0]
        scored = Scored(torch.from_numpy(predictions)[:, None], torch.from_numpy(self.read(test)[1]), test)
        figure = self.utility.figure(LocalValues(self.utility.statistics(), lambda: scored))
        return Inspection({"trees_on_real_rows": {self.utility.name: None if math.isnan(figure) else figure}})

    def may_be_chosen(self, metrics: Figures) -> bool:
        return not _most_copies(metrics) > MOST_MEMORISED

    def shortfall(self, final: Figures) -> str:
        if self.may_be_chosen(final):
            return ""
        return (
            f"at least {_most_copies(final):.0%} of its rows nearly copy a training row, so it must not be shared. "
            "Train for fewer --rounds, or under --dp example"
        )

    def _copies_beside(self, held_out: Scored) -> Excess:
        """A client's or a period's part of the rows comes without their cells, and is not searched."""
        samples = held_out.samples
        if len(samples) < FEWEST_HELD_OUT or not samples.values.numel():
            return Excess()
        train, others = (self.for_copies(self.read(part)[0]) for part in (self.task.dataset.train, samples))
        generated = self.for_copies(self.drawn.rows[:MOST_SEARCHED])
        share, variance = excess_of_copies(generated, train, others, self.radius, self.norm)
        return Excess(share, variance, len(samples))


def _binned_in(rows: Scored) -> Binned:
    return Binned(*np.split(rows.outputs[:, 2:].long().numpy(), 2, axis=1))


def _clear_share(excess: Excess) -> float:
    return float(np.clip(excess.share - ERRORS * excess.error, 0, 1)) if excess.rows else math.nan


def _most_copies(metrics: Figures) -> float:
    return max(np.nan_to_num([metrics.get(COPIES, 0), metrics.get(f"val_{COPIES}", 0)]).tolist())
