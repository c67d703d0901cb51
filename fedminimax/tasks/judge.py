"""Who evaluates a run's model."""

from collections.abc import Mapping
from typing import Any, Protocol

from fedminimax.communication import Communicator
from fedminimax.tasks.task import Evaluation


class Judge(Protocol):
    """The task itself, or the real sites that hold the rows. Each method is as in `Task`."""

    def prepare(self, communicator: Communicator) -> None: ...

    def evaluate_all(self) -> Evaluation: ...

    def saved_facts(self) -> dict[str, Any]: ...

    def report(self) -> dict[str, Any]: ...

    def shortfall(self, first: Mapping[str, float], final: Mapping[str, float], report: Mapping[str, Any]) -> str: ...
