"""When to save and when to stop. Clocks and signals differ between ranks, so they vote after every round."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from fedminimax.distributed.communicator import Communicator
from fedminimax.distributed.signals import STOPPING, HeldSignals

# An interval that may stretch grows until saving takes no more than this share of the time.
MOST_TIME_SAVING = 0.02


class Schedule(NamedTuple):
    # Between checkpoints; 0 rounds is never.
    rounds: int = 0
    seconds: float = math.inf
    may_stretch: bool = False
    # When to stop, by `time.monotonic`.
    deadline: float = math.inf


class StopDecision(NamedTuple):
    save: bool = False
    out_of_time: bool = False
    signal: int = 0  # 0 if there was none


class CheckpointPolicy:
    def __init__(self, schedule: Schedule, signals: HeldSignals, communicator: Communicator) -> None:
        self._schedule, self._signals, self._communicator = schedule, signals, communicator
        self._last_vote = time.monotonic()
        self._next_save = self._last_vote + schedule.seconds
        self._seconds_to_save = 0.0

    def decision(self, round: int) -> StopDecision:
        now = time.monotonic()
        # Stop while there is still time for a round and a save like the last.
        late = now + (now - self._last_vote) + self._seconds_to_save >= self._schedule.deadline
        self._last_vote = now
        votes = [now >= self._next_save, late, *(self._signals.received == number for number in STOPPING)]
        due, late, *signalled = map(bool, self._communicator.sum(torch.tensor(votes, dtype=torch.int32)).tolist())
        every = self._schedule.rounds
        number = next((number for number, seen in zip(STOPPING, signalled, strict=True) if seen), 0)
        return StopDecision(due or bool(every and round % every == 0), late, number)

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._last_vote = now = time.monotonic()
        self._seconds_to_save = now - start
        interval = self._schedule.seconds
        if self._schedule.may_stretch:
            interval = max(interval, self._seconds_to_save / MOST_TIME_SAVING)
        self._next_save = now + interval
