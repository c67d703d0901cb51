"""A user's functions, called after each evaluation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError


@dataclass(frozen=True)
class Event:
    """What a callback gets after each evaluation, from round 0 on. Only the first rank calls it.

    A callback that returns `True` ends the run, which counts as finished. If one raises an exception, the run is saved
    as interrupted, and `train` then raises it.

    Attributes:
        round: The rounds that have been played.
        metrics: This evaluation's row of `metrics.csv`.
        model: The network that was evaluated. Copy it to keep it.
        folder: The run folder.

    >>> result = train(Config(rounds=50, eval_every=1), callbacks=[lambda event: event.round == 2])
    >>> result.metrics[-1]["round"]
    2
    """

    round: int
    metrics: Mapping[str, float]
    model: nn.Module
    folder: Path


Callback = Callable[[Event], object]


def checked(callbacks: Sequence[Callback]) -> Sequence[Callback]:
    if not (isinstance(callbacks, list | tuple) and all(map(callable, callbacks))):
        raise InputError("callbacks must be a list of functions. Write callbacks=[f], where f takes an event.")
    return callbacks


class Callbacks:
    """All ranks learn what the first one's callbacks ask for."""

    def __init__(self, functions: Sequence[Callback], folder: Path, communicator: Communicator) -> None:
        self._functions, self._folder, self._communicator = functions, folder, communicator
        self.stopped = self.failed = False
        # Only the first rank has it.
        self.error: Exception | None = None

    def call(self, row: Mapping[str, float], model: nn.Module) -> None:
        if self._functions and not self.failed:
            event = Event(int(row["round"]), dict(row), model, self._folder)
            stops, self.failed = self._communicator.json_from_leader(lambda: self._outcome(event))
            self.stopped |= stops

    def _outcome(self, event: Event) -> tuple[bool, bool]:
        try:
            return any([_is_true(function(event)) for function in self._functions]), False  # noqa: C419 - all run
        except Exception as error:
            self.error = error
            return False, True


def _is_true(answer: object) -> bool:
    """Not just any value: `lambda event: file.write(...)` returns a count."""
    is_flag = isinstance(answer, torch.Tensor) and answer.dtype == torch.bool
    return (is_flag or isinstance(answer, bool | np.bool_)) and bool(answer)
