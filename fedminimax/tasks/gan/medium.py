"""What differs between the kinds of thing that a generator makes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fedminimax.data import Samples
from fedminimax.statistics.statistic import Values
from fedminimax.tasks.batch import Batch
from fedminimax.tasks.task import Evaluation, Inspection, Losses, Point, Task

Figures = Mapping[str, float]


class Medium(ABC):
    """The networks, losses and scores for one kind of data. Each method stands for the task's of its name."""

    # It has a `generator`, and in an adversarial game a `discriminator`.
    model: nn.Module

    def __init__(self, task: Task) -> None:
        self.task = task

    @abstractmethod
    def check_rows(self) -> None: ...

    @abstractmethod
    def losses(self, point: Point, batch: Batch) -> Losses: ...

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def evaluate(self, samples: Samples) -> Evaluation: ...

    @abstractmethod
    def completed(self, evaluation: Evaluation, values: Values) -> Evaluation:
        """Return the evaluation with all that can be drawn and said of the generator without any rows."""

    @abstractmethod
    def facts(self) -> dict[str, Any]: ...

    @abstractmethod
    def inspect(self) -> Inspection: ...

    @abstractmethod
    def relapse(self, history: Sequence[Figures]) -> str: ...

    @abstractmethod
    def shortfall(self, final: Figures) -> str: ...
