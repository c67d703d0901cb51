"""The rates that a run limits. A rate is the share of some rows that the model calls positive."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedminimax.data.dataset import Indices
from fedminimax.utils.text import quoted

Floats = NDArray[np.float64]

ALL = "(all)"
BUDGET = "false_positive_rate"
# Each kind of rate, and the sides of the label that it is taken over.
SIDES = {"true_positive_rate": (True,), "false_positive_rate": (False,), "positive_rate": (False, True)}
KINDS_OF_CONSTRAINT = {
    "equal_opportunity": ("true_positive_rate",),
    "equalised_odds": ("true_positive_rate", "false_positive_rate"),
    "demographic_parity": ("positive_rate",),
    BUDGET: (),
}
# A group's rate over fewer training rows is mostly chance, and is left free.
FEWEST_ROWS = 20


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
        return f"the {in_words(self.kind)} of {quoted(self.group)}"


RECALL, FALSE_ALERTS = Rate("true_positive_rate", ALL), Rate("false_positive_rate", ALL)


def in_words(name: str) -> str:
    return name.replace("_", " ").replace("e positive", "e-positive")


def membership(rates: Sequence[Rate], cells: Sequence[Cell]) -> Indices:
    """Return a matrix of [rates, cells], with 1 where the rate is taken over the cell's rows."""
    covered = [[rate.covers(cell) for cell in cells] for rate in rates]
    return np.array(covered, dtype=np.int64).reshape(len(rates), len(cells))


class Limits:
    """Each limit bounds a gap: a group's rate less that of all rows, or else the rate of false alerts itself.

    Attributes:
        is_budget: Whether the only limit is that on false alerts.
        slack: The bound of the constraint itself.
        of_groups: The groups' rates that are limited.
        free: The groups' rates that have too few training rows for that.
        bounds: The largest gap that each limited rate may have.
        counted: The rates from which the gaps and the model's errors follow.
    """

    def __init__(self, constraint: str, slack: float, max_fpr: float, cells: Sequence[Cell], sizes: Indices) -> None:
        """`sizes` are the training rows of each cell."""

        def rows(rate: Rate) -> int:
            return int(membership([rate], cells)[0] @ sizes)

        self.constraint, self.is_budget = constraint, constraint == BUDGET
        self.slack = (max_fpr or slack) if self.is_budget else slack
        groups = sorted({group for cell in cells for group in cell.groups})
        wanted = [Rate(kind, group) for kind in KINDS_OF_CONSTRAINT[constraint] for group in groups]
        self.of_groups = [rate for rate in wanted if rows(rate) >= FEWEST_ROWS]
        self.free = [rate for rate in wanted if rate not in self.of_groups]
        # A group that holds nearly all of a rate's rows is only compared with itself.
        self.compares_groups = any(rows(rate.overall) - rows(rate) >= FEWEST_ROWS for rate in self.of_groups)

        self.bounds = dict.fromkeys(self.of_groups, slack)
        if max_fpr or self.is_budget:
            self.bounds[FALSE_ALERTS] = max_fpr or slack
        overall = (rate.overall for rate in self.of_groups)
        self.counted = list(dict.fromkeys([RECALL, FALSE_ALERTS, *overall, *self.of_groups]))

    def differences(self) -> Floats:
        """Return the matrix of [limits, counted rates] that takes the rates to the gaps."""
        places = {rate: place for place, rate in enumerate(self.counted)}
        matrix = np.zeros((len(self.bounds), len(self.counted)))
        for row, rate in zip(matrix, self.bounds, strict=True):
            row[places[rate]] = 1
            if rate.group != ALL:
                row[places[rate.overall]] = -1
        return matrix
