"""What a report compares. A panel is one task on one dataset, and each of its lines is one contender."""

import math
import statistics
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fedminimax.runs.storage.logged import Run


@dataclass(frozen=True)
class Candidate:
    """One choice of the tuned settings, with a run for each seed."""

    tuned: dict[str, Any]
    runs: list[Run] = field(default_factory=list)

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.has_finished]

    def count(self, condition: str) -> int:
        return sum(run.condition == condition for run in self.runs)

    def mean(self, column: str) -> float:
        return statistics.fmean([run.final(column) for run in self.finished] or [math.nan])

    def validation(self, metric: str) -> float:
        return self.mean(self.finished[0].judging_column(metric)) if self.finished else math.nan


@dataclass
class Line:
    label: str
    # The settings in which it differs from its neighbours, its algorithm among them.
    compared: dict[str, Any]
    candidates: list[Candidate]
    # Which sweep and group it comes from.
    origin: tuple[str, int] = ("", 0)

    @property
    def runs(self) -> list[Run]:
        return [run for candidate in self.candidates for run in candidate.runs]

    def count(self, condition: str) -> int:
        return sum(candidate.count(condition) for candidate in self.candidates)

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The tuned settings that take several values."""
        return varying([candidate.tuned for candidate in self.candidates])


@dataclass
class Panel:
    title: str
    metric: str
    target: float | None
    lines: list[Line]

    @cached_property
    def higher_is_better(self) -> bool:
        runs = (run for line in self.lines for run in line.runs if run.columns)
        return all(run.higher_is_better(self.metric) for run in runs)

    def merit(self, value: float) -> float:
        """Higher is better, and an undefined value is worst."""
        return -math.inf if math.isnan(value) else value if self.higher_is_better else -value

    def chosen(self, line: Line) -> Candidate:
        """The best mean on the validation rows. Settings that finish on every seed come before those that do not."""

        def rank(candidate: Candidate) -> tuple[int, int, float]:
            return len(candidate.finished), -candidate.count("collapsed"), self.merit(candidate.validation(self.metric))

        return max(line.candidates, key=rank)


def varying(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The keys that take several values, each with those values. Numbers are in order."""
    axes = {}
    for key in dict.fromkeys(key for each in settings for key in each):
        choices = list({repr(each[key]): each[key] for each in settings if key in each}.values())
        if len(choices) > 1:
            axes[key] = sorted(choices) if are_numbers(choices) else choices
    return axes


def are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
