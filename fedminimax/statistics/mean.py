"""The mean of a number that each row has."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION, Floats, Scored, Statistic, Sum

# A noisy mean must lie so many deviations of its noise above its lower bound, unless that noise is slight.
CLEAR_OF_THE_BOUND = 4
# As a share of the distance between the bounds.
SLIGHT_NOISE = 0.01


class Average(NamedTuple):
    """The totals of some rows' numbers, with an entry for each of a `Mean`'s columns."""

    totals: Floats
    rows: float
    # The totals once each number has been brought within the bounds, where the rows are at hand.
    capped: Floats | None = None
    # The deviation of the privacy noise on each mean.
    noise: float = 0

    @property
    def means(self) -> Floats:
        return self.totals / self.rows if self.rows else np.full_like(self.totals, math.nan)

    @property
    def mean(self) -> float:
        if self.totals.size > 1:
            raise InputError(f"a Mean of {self.totals.size} columns has no one mean. Read its means, as in means[0].")
        return float(self.means.item())


@dataclass(frozen=True)
class Mean(Statistic[Average]):
    """A metric that is a mean over the rows. It adds up, so it works at real sites, and with `bounds` under `--dp`.

    Give it to `--metrics`, or return it from a task's `held_out_statistics`.

    Args:
        function: Takes the model's outputs and the targets, and returns a number for each row. That number must
            depend on its own row alone.
        direction: "min" or "max", for validation, sweeps and reports to judge by.
        bounds: The lowest and the highest number that a private run counts for a row. Narrow bounds need less noise.
            Without any, the metric stays in `private/`.
        columns: How many numbers each row has. With several, it is no metric by itself, and `metrics_from` reads
            the array `means` in place of `mean`.

    >>> error = Mean(lambda outputs, targets: outputs.argmax(1) != targets, direction="min", bounds=(0, 1))
    >>> error(torch.eye(4), torch.tensor([0, 1, 2, 0]))
    0.25
    """

    function: Callable[[Tensor, Tensor], Tensor]
    _: KW_ONLY
    direction: str | None = None
    bounds: tuple[float, float] | None = None
    columns: int = 1

    def __post_init__(self) -> None:
        if self.bounds is not None and not (
            len(self.bounds) == 2 and -math.inf < self.bounds[0] < self.bounds[1] < math.inf
        ):
            raise InputError(f"a Mean has the bounds {self.bounds}. Give a lower and a higher one, as in (0, 1).")

    def __call__(self, outputs: Tensor, targets: Tensor) -> float:
        return float(self.by_row(outputs, targets).mean())

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return "metrics on the held-out rows, and the totals that they follow from"

    @classmethod
    def describe_noisy(cls) -> str:
        return "the totals of the metrics that have bounds"

    def of(self, rows: Scored) -> Average:
        numbers = self.by_row(rows.outputs, rows.targets)
        capped = np.nan_to_num(numbers, nan=self.bounds[0]).clip(*self.bounds).sum(0) if self.bounds else None
        return Average(numbers.sum(0), len(numbers), capped)

    def blank(self) -> Sum:
        return np.zeros(1 + self.columns)

    def as_sum(self, value: Average) -> Sum:
        return np.append(value.rows, value.totals)

    def from_sum(self, total: Sum) -> Average:
        return Average(total[1:], float(total[0]))

    def can_be(self, total: Sum, rows: int) -> bool:
        return bool(0 <= total[0] <= rows) and super().can_be(total, rows)

    @property
    def bounded_size(self) -> int:
        return 2 * self.columns if self.bounds else 0

    def as_bounded_sum(self, value: Average) -> Floats:
        """Each row is shared out between the two bounds, by how near its number is to each."""
        assert self.bounds is not None
        assert value.capped is not None
        low, high = self.bounds
        at_high = (value.capped - low * value.rows) / (high - low)
        return np.concatenate([value.rows - at_high, at_high]) / math.sqrt(self.columns)

    def from_noisy_sum(self, total: Floats, deviation: float) -> Average:
        assert self.bounds is not None
        low, high = self.bounds
        at_low, at_high = total.clip(min=0).reshape(2, self.columns)
        rows = at_low + at_high
        is_clear = (at_high >= CLEAR_OF_THE_BOUND * deviation) | (deviation <= SLIGHT_NOISE * rows)
        if not (is_clear & (rows > ROWS_FOR_A_DEVIATION * deviation)).all():
            return self.from_sum(self.blank())
        return Average(low + (high - low) * at_high / rows, rows=1, noise=(high - low) * deviation / rows.min())

    def by_row(self, outputs: Tensor, targets: Tensor) -> Floats:
        """Return a matrix of [rows, columns]."""
        numbers = torch.as_tensor(self.function(outputs, targets)).detach().double()
        if numbers.shape[:1] != outputs.shape[:1] or numbers.numel() != len(outputs) * self.columns:
            raise InputError(
                f"a Mean's function gives a shape of {tuple(numbers.shape)} for outputs of {tuple(outputs.shape)} and "
                f"targets of {tuple(targets.shape)}. Return one number for each row, and take no mean."
            )
        return numbers.reshape(len(outputs), self.columns).cpu().numpy()
