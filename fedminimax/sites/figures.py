"""What a site tells of a model on its held-out rows: the sums of the task's statistics, and the task's metrics."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedminimax.config.privacy import covers_statistics
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.wire import MalformedError
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.statistic import HeldOut, Sum
from fedminimax.statistics.sums import PARTS, ExactSums, Form, NoisySums, Sizes, Sums, held_out_from
from fedminimax.tasks.evaluator import all_statistics, metrics_of
from fedminimax.tasks.task import COMMON_COLUMNS, Evaluation, Task, metric_name

METRIC_NAME = re.compile(r"[A-Za-z][\w.@/-]{0,99}")
MOST_METRICS = 1000
LARGEST_METRIC = 1e100


@dataclass(frozen=True)
class Figures:
    """One site's, or under masks those of all the sites together."""

    sizes: Sizes
    sums: Sums = field(default_factory=dict)
    # One that the rows cannot give is NaN.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # Whether the model has stopped telling the test rows apart.
    collapsed: bool = False
    # As in `Measured`.
    exact: Mapping[str, float] = field(default_factory=dict)

    @property
    def has_main_metric(self) -> bool:
        return not math.isnan(next(iter(self.metrics.values()), math.nan))

    def rows_behind(self, metric: str) -> int:
        return self.sizes["validation" if metric.startswith("val_") else "test"]


class Questionnaire:
    """What the sites are asked about each model. Both ends of a study work it out from the task."""

    def __init__(self, task: Task) -> None:
        self._task, self.is_noisy = task, covers_statistics(task.config)
        self.exact, self.noisy = ExactSums(all_statistics(task)), NoisySums(all_statistics(task))
        self.form: Form = self.noisy if self.is_noisy else self.exact

    def is_answered_in(self, round: int) -> bool:
        """Each noisy answer costs ε, so a private study has one for its last model alone."""
        return not self.is_noisy or round >= self._task.config.rounds

    def blank(self, round: int) -> Sums:
        return self.form.blank() if self.is_answered_in(round) else {}

    @cached_property
    def of_no_rows(self) -> HeldOut:
        sizes = {"test": 1, "validation": int(bool(self._task.validating_splits))}
        return held_out_from(self.form, self.form.blank(), sizes)

    @cached_property
    def summed_metrics(self) -> list[str]:
        """The metrics that follow from the sums. The coordinator averages any other by the sites' rows."""
        task = self._task
        # Both ends count the validation rows' metrics, since a site may have none of those rows.
        blank = held_out_from(self.form, self.form.blank(), dict.fromkeys(PARTS, 1))
        names = list(metrics_of(task, blank))
        if self.is_noisy or type(task).evaluate is Task.evaluate:
            return names
        # The task's own `evaluate` may have changed a mean, so its word counts.
        means = [name for name, each in task.held_out_statistics().items() if isinstance(each, Mean)]
        changed = {metric_name(name, part) for name in means for part in PARTS}
        return [name for name in names if name not in changed]

    def exact_answer(self, evaluation: Evaluation, held_out: HeldOut) -> Figures:
        """Return a site's figures, without what rests on too few rows. No metric may rest on those rows either."""
        task = self._task
        test, validation = (
            part and part._replace(values=self.exact.without_few_rows(part.values, task.config.fewest_rows))
            for part in (held_out.test, held_out.validation)
        )
        assert test is not None
        told = HeldOut(test, validation)
        summed = {name: value for name, value in metrics_of(task, told).items() if name in self.summed_metrics}
        metrics = {}
        for name, value in evaluation.metrics.items():
            is_sound = math.isfinite(value) or name in evaluation.undefined
            # NaN stands for an undefined metric, so one that has diverged is told as infinite.
            metrics[name] = summed.get(name, value) if is_sound else math.inf
        exact = self.exact.exact_figures(test.values)
        return Figures(sizes_of(held_out), self.exact.of(told), metrics, bool(evaluation.collapse), exact)

    def check(self, figures: Figures, round: int) -> Figures:
        """Return figures that have arrived, if rows can have them."""
        if bool(figures.metrics) == self.is_noisy:
            raise MalformedError("metrics with impossible names")
        check_metrics(figures.metrics)
        if not all(0 <= value <= 1 for value in figures.exact.values()):
            raise MalformedError("impossible figures of its own")
        if self.is_answered_in(round) and not self.form.can_be(figures.sums, figures.sizes):
            raise MalformedError("sums that do not hold its rows")
        return figures


def check_metrics(metrics: Mapping[str, float]) -> None:
    are_names = all(METRIC_NAME.fullmatch(name) and name not in COMMON_COLUMNS for name in metrics)
    if not (are_names and len(metrics) <= MOST_METRICS):
        raise MalformedError("metrics with impossible names")
    if any(abs(value) >= LARGEST_METRIC for value in metrics.values()):
        raise MalformedError("figures that are not finite")


def usual_metrics(answers: Collection[Figures]) -> list[str]:
    """Return the metrics that most of the sites with such rows have told."""
    holders = Counter(name for answer in answers for name in answer.metrics)
    able = {name: sum(bool(answer.rows_behind(name)) for answer in answers) for name in holders}
    usual = [name for name in holders if able[name] and 2 * holders[name] >= able[name]]
    return usual or list(holders)[:1]


def mean_of(name: str, answers: Collection[Figures]) -> float:
    """Return a metric's mean by rows, over the sites where it is defined."""
    defined = [answer for answer in answers if not math.isnan(answer.metrics.get(name, math.nan))]
    rows = sum(answer.rows_behind(name) for answer in defined)
    return sum(answer.metrics[name] * answer.rows_behind(name) for answer in defined) / rows if rows else math.nan


def sizes_of(held_out: HeldOut) -> Sizes:
    return dict.fromkeys(PARTS, 0) | {part: measured.rows for part, measured in held_out.parts.items()}


def as_message(figures: Figures) -> pb.Figures:
    rows = pb.Label(test=figures.sizes["test"], validation=figures.sizes["validation"])
    message = pb.Figures(collapsed=figures.collapsed, exact=figures.exact, rows=rows)
    for name, value in figures.metrics.items():
        message.metrics.add(name=name, value=None if math.isnan(value) else value)
    for name, total in figures.sums.items():
        places = np.flatnonzero(total)
        message.sums[name].CopyFrom(pb.Cells(places=places.tolist(), values=total.flat[places].tolist()))
    return message


def figures_in(message: pb.Figures, blank: Sums, sizes: Sizes) -> Figures:
    """`blank` has the shapes and types that the sums must have."""
    if message.sums.keys() != blank.keys():
        raise MalformedError("other sums than were asked for")
    if any(math.isnan(each.value) for each in message.metrics):
        raise MalformedError("figures that are not finite")
    sums = {name: _dense(message.sums[name], like) for name, like in blank.items()}
    metrics = {each.name: each.value if each.HasField("value") else math.nan for each in message.metrics}
    return Figures(sizes, sums, metrics, message.collapsed, dict(message.exact))


def _dense(cells: pb.Cells, like: Sum) -> Sum:
    are_counts = all(value.is_integer() and abs(value) < 2**32 for value in cells.values)
    fits = len(cells.places) == len(cells.values) and max(cells.places, default=-1) < like.size
    if not (fits and (are_counts or like.dtype.kind == "f")):
        raise MalformedError("sums of another shape than was asked for")
    total = np.zeros_like(like)
    total.flat[list(cells.places)] = list(cells.values)
    return total
