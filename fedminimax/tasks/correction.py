"""The part of a task that changes a model before it is evaluated or saved. Training goes on from the unchanged one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedminimax.statistics.statistic import LocalValues, Scored, Statistics, Values

# The numbers that a correction's statistics depend on, such as thresholds. They travel to wherever the rows lie.
Question = Mapping[str, Tensor]
# Returns the values of a question's statistics over all the training rows, for the model as it now stands.
Ask = Callable[[Question], Values]


@dataclass(frozen=True, kw_only=True)
class Access:
    """What those who hold the training rows will answer."""

    # Whether they answer about every model. Otherwise the last one alone is corrected, or none.
    counts_every_model: bool = True
    # Whether the answers may go beyond counts, to sums of the rows' features.
    sums_features: bool = True
    # Such a sum must hide each row of a holder that has this many. It is 0 where all the rows lie together.
    rows_of_a_holder: int = 0
    # Whether each holder has left out of the dataset's sizes, and leaves out of its figures, what rests on few rows.
    withholds_rare_counts: bool = False


class Correction:
    """This base class corrects nothing.

    Attributes:
        found: What the correction has found beside the weights, such as a threshold. It is saved with the model, and is
            empty only if nothing is corrected.
        access: The run's builder sets it before the task meets its clients.
    """

    found: Mapping[str, Tensor] = {}
    access = Access()

    def apply(self, ask: Ask) -> None:
        """Change the model's weights and `found`. An answer may have noise, and then lacks what has no bound."""

    def statistics(self, question: Question) -> Statistics:
        """Return the sums over training rows that answer a question. A bounded sum is the same for every question."""
        return {}

    def scored(self) -> Scored:
        """Return the training rows that lie here, with the model's outputs on them."""
        raise NotImplementedError

    def values_here(self, question: Question) -> Values:
        """Answer a question from the training rows that lie here."""
        return LocalValues(self.statistics(question), self.scored)

    def like(self, found: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Return tensors of the names, shapes and types that `found` must have if it comes from elsewhere."""
        return self.found

    def shortfall(self, report: Mapping[str, Any]) -> str:
        """Say how the model falls short by what was found and by its report, if it does."""
        return ""
