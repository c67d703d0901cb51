"""What a task tells of a site's rows, in the words of the consent screen. It is known before the task is built."""

from dataclasses import dataclass, replace
from typing import Any, Self

from fedminimax.statistics.statistic import Statistic

Kinds = tuple[type[Statistic[Any]], ...]


@dataclass(frozen=True)
class Disclosure:
    # The kinds of the statistics of the held-out rows, and of those that a correction takes of the training rows.
    held_out: Kinds
    training: Kinds = ()
    # What the task's own `evaluate` tells, in the place of any statistic's exact value.
    evaluation: str = ""
    # What the game itself shows of a single site, even under masks.
    unmasked: tuple[str, ...] = ()
    # Whether the statistics of the validation rows may take in the training rows.
    out_of_fold: bool = False
    # What the trained model lets its holders do, where a site might not expect that.
    model: str = ""

    def with_kind(self, kind: type[Statistic[Any]]) -> Self:
        return replace(self, held_out=(*self.held_out, kind))

    def exact(self, fewest_rows: int, counts_training_rows: bool) -> list[str]:
        if self.evaluation:
            return [self.evaluation]
        kinds = self.held_out + self.training if counts_training_rows else self.held_out
        told = [kind.describe(fewest_rows) for kind in kinds]
        if self.out_of_fold:
            told.append("where the study has few rows or few positives, its training rows validate too")
        return told

    def noisy(self) -> list[str]:
        return list(filter(None, (kind.describe_noisy() for kind in self.held_out + self.training)))
