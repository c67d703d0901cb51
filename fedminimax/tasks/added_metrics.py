"""The metrics that the settings add to a task's own."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fedminimax.config.user_code import call_part, load
from fedminimax.errors import InputError
from fedminimax.statistics.mean import Mean
from fedminimax.statistics.statistic import LocalValues, Statistics, Sum, Values

# Keeps their statistics' names apart from the task's own.
PREFIX = "added/"


class AddedMetrics:
    """Each of --metrics is a `Mean`, which is a statistic like any other, or a function of all the rows at once.

    Attributes:
        derived: Further metrics by name, each as a function of the values of the task's own statistics.
    """

    def __init__(self, references: Sequence[str]) -> None:
        self._metrics = {re.split("[:.]", each)[-1]: load(each) for each in references}
        if self._metrics.keys() & {"<lambda>", Mean.__name__}:
            raise InputError('a metric needs a name. Give a dictionary, as in metrics={"error": lambda ...}.')
        self._means = {name: each for name, each in self._metrics.items() if isinstance(each, Mean)}
        self.derived: dict[str, Callable[[Values], float]] = {}

    @property
    def statistics(self) -> Statistics:
        return {
            PREFIX + name: _AddedMean(partial(_called, mean.function), bounds=mean.bounds)
            for name, mean in self._means.items()
        }

    @property
    def directions(self) -> dict[str, str]:
        return {name: mean.direction for name, mean in self._means.items() if mean.direction}

    def check_adding_up(self) -> None:
        """Refuse the functions that need all the rows at once, for a run whose rows are not in one place."""
        for name in self._metrics.keys() - self._means.keys():
            raise InputError(
                f"--metrics {name} is a function of all the held-out rows, which no sum over sites gives. If it is a "
                "mean over the rows, make it a fedminimax.Mean. Otherwise leave it out, and use it at each site."
            )

    def from_values(self, values: Values) -> dict[str, float]:
        means = {name: values[PREFIX + name].mean for name in self._means if PREFIX + name in values}
        return means | {name: metric(values) for name, metric in self.derived.items()}

    def of_rows(self, values: LocalValues) -> dict[str, float]:
        """Return them all, beginning with those of --metrics in the order in which they were given."""
        found: dict[str, float] = {}
        for name, function in self._metrics.items():
            if name in self._means:
                found[name] = values[PREFIX + name].mean
            else:
                found |= _figures(name, _called(function, values.rows.outputs, values.rows.targets))
        return found | self.from_values(values)


class _AddedMean(Mean):
    def can_be(self, total: Sum, rows: int) -> bool:
        """An added metric may be undefined, which is no sign of divergence."""
        return bool(0 <= total[0] <= rows)


def _called(function: Callable[..., Any], outputs: Tensor, targets: Tensor) -> Any:
    return call_part("metric", function, outputs.to("cpu", copy=True), targets.to("cpu", copy=True))


def _figures(name: str, result: Any) -> dict[str, float]:
    named = result if isinstance(result, Mapping) else {name: result}
    try:
        return {key: float(number) for key, number in named.items()}
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"your metric {name} must return one number. Take a mean over the rows.") from None
