"""The rates that a run limits. A rate is the share of some rows that the model calls positive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fedminimax.config import Config
from fedminimax.config.constraints import BUDGET, FEWEST_ROWS, KINDS_OF_CONSTRAINT, SIDES, in_words
from fedminimax.data.dataset import Indices
from fedminimax.statistics.statistic import Floats
from fedminimax.utils.text import quoted

ALL = "(all)"


class Cell(NamedTuple):
    """The rows that have one side of the label, and the same group in each protected column."""

    groups: tuple[str, ...]
    # None for rows whose cell was too rare to be named.
    is_positive: bool | None


class Rate(NamedTuple):
    kind: str
    group: str

    @property
    def overall(self) -> "Rate":
        return Rate(self.kind, ALL)

    def covers(self, cell: Cell) -> bool:
        return cell.is_positive in SIDES[self.kind] and self.group in (ALL, *cell.groups)

    def describe(self) -> str:
        whose = "all rows" if self.group == ALL else quoted(self.group)
        return f"the {in_words(self.kind)} of {whose}"


RECALL, FALSE_ALERTS = Rate("true_positive_rate", ALL), Rate("false_positive_rate", ALL)
ALL_CALLS = Rate("positive_rate", ALL)


def membership(rates: Sequence[Rate], cells: Sequence[Cell]) -> Indices:
    """Return a matrix of [rates, cells], with 1 where the rate is taken over the cell's rows."""
    covered = [[rate.covers(cell) for cell in cells] for rate in rates]
    return np.array(covered, dtype=np.int64).reshape(len(rates), len(cells))


@dataclass(frozen=True)
class Limits:
    """Each limit bounds a gap: a group's rate less that of all rows, or else the rate of false alerts itself."""

    constraint: str
    # The constraint's own bound, and that on false alerts if there is one.
    slack: float
    max_fpr: float | None
    # The training rows of each rate that the constraint is about, and of the overall rates.
    rows: Mapping[Rate, int]

    @classmethod
    def of(cls, config: Config, groups: Sequence[str], cells: Sequence[Cell], sizes: Indices) -> Self:
        """`sizes` are the training rows of each cell.

        Sites report no rare cell, so a rate that seems to have no rows may well have enough. All rates are counted.
        """
        wanted = (Rate(kind, group) for kind in KINDS_OF_CONSTRAINT[config.constraint] for group in groups)
        rates = list(dict.fromkeys([RECALL, FALSE_ALERTS, *wanted]))
        rows = dict(zip(rates, (membership(rates, cells) @ sizes).tolist(), strict=True))
        if config.constraint == BUDGET:
            return cls(BUDGET, config.max_fpr or config.slack, config.max_fpr or config.slack, rows)
        return cls(config.constraint, config.slack, config.max_fpr or None, rows)

    @cached_property
    def counted(self) -> list[Rate]:
        """The rates that are counted on the training rows. The gaps and the model's errors follow from them."""
        return list(self.rows)

    def with_rows(self, rows: Sequence[int]) -> Self:
        """Return the limits that follow from the exact rows of the counted rates."""
        return replace(self, rows=dict(zip(self.counted, rows, strict=True)))

    @property
    def is_budget(self) -> bool:
        """Whether the only limit is that on false alerts."""
        return self.constraint == BUDGET

    def bears_on(self, rate: Rate) -> bool:
        """Whether a gap may rest on this rate. The others are counted only for the model's errors."""
        return rate.kind in KINDS_OF_CONSTRAINT[self.constraint] or (rate == FALSE_ALERTS and self.max_fpr is not None)

    @cached_property
    def of_groups(self) -> list[Rate]:
        """The groups' rates that are limited."""
        if self.is_budget:
            return []
        return [rate for rate, rows in self.rows.items() if rate.group != ALL and rows >= FEWEST_ROWS]

    @property
    def free(self) -> list[Rate]:
        """The groups' rates that have too few training rows to be limited."""
        return [rate for rate, rows in self.rows.items() if rate.group != ALL and rows < FEWEST_ROWS]

    @property
    def limit_nothing(self) -> bool:
        """A group that holds nearly all of a rate's rows is only compared with itself."""
        others = (self.rows[rate.overall] - self.rows[rate] for rate in self.of_groups)
        return not self.is_budget and max(others, default=0) < FEWEST_ROWS

    @cached_property
    def bounds(self) -> dict[Rate, float]:
        """The largest gap that each limited rate may have."""
        of_alerts = {} if self.max_fpr is None else {FALSE_ALERTS: self.max_fpr}
        return dict.fromkeys(self.of_groups, self.slack) | of_alerts

    def differences(self) -> Floats:
        """Return the matrix of [limits, counted rates] that takes the rates to the gaps."""
        places = {rate: place for place, rate in enumerate(self.counted)}
        matrix = np.zeros((len(self.bounds), len(self.counted)))
        for row, rate in zip(matrix, self.bounds, strict=True):
            row[places[rate]] = 1
            if rate.group != ALL:
                row[places[rate.overall]] = -1
        return matrix
