"""What differs between the kinds of thing that a generator makes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fedminimax.config import Config
from fedminimax.data import Dataset, Samples
from fedminimax.statistics.statistic import HeldOut, Scored, Statistics, Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.task import Evaluation, Inspection, Losses, Point, Task

Figures = Mapping[str, float]

# Every run is scored and drawn on the same noise.
EVALUATION_SEED = 0


class Medium(ABC):
    """The networks, losses and scores for one kind of data. Each method stands for the task's of its name."""

    # It has a `generator`, and in an adversarial game a `discriminator`.
    model: nn.Module

    def __init__(self, task: Task) -> None:
        self.task = task

    @classmethod
    def defaults(cls, config: Config, dataset: Dataset) -> dict[str, Any]:
        return {}

    @abstractmethod
    def check_rows(self) -> None: ...

    @abstractmethod
    def losses(self, point: Point, batch: Batch) -> Losses: ...

    def prepare(self) -> None:
        return

    def statistics(self) -> Statistics:
        return {}

    def scored(self, samples: Samples) -> Scored:
        """Return held-out rows in the form that the `statistics` take."""
        raise NotImplementedError

    def metrics_from(self, values: Values) -> dict[str, float]:
        return {}

    def report(self, held_out: HeldOut) -> dict[str, Any]:
        return {}

    def may_be_chosen(self, metrics: Figures) -> bool:
        """Whether validation may choose a generator that has these metrics."""
        return True

    @abstractmethod
    def evaluate(self, samples: Samples) -> Evaluation: ...

    @abstractmethod
    def completed(self, evaluation: Evaluation, values: Values) -> Evaluation:
        """Return the evaluation with all that can be drawn and said of the generator without any rows."""

    @abstractmethod
    def facts(self) -> dict[str, Any]: ...

    @abstractmethod
    def inspect(self) -> Inspection: ...

    def relapse(self, history: Sequence[Figures]) -> str:
        return ""

    @abstractmethod
    def shortfall(self, final: Figures) -> str: ...
