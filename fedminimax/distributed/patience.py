"""Waiting for a rank that downloads or decodes, for as long as it gets further."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError, LostRankError
from fedminimax.utils.meter import Meter

SECONDS_BETWEEN_SIGNS = 10.0


@contextmanager
def working_together(communicator: Communicator) -> Iterator[None]:
    """`failing_together` for a block that may take hours. Only a rank that stands still runs out the timeout."""
    with communicator.failing_together():
        signs = SignsOfLife(communicator)
        signs.start()
        try:
            yield
        except InputError:
            signs.wait_for_the_others()
            raise
        finally:
            signs.done.set()
        signs.wait_for_the_others()


class SignsOfLife(threading.Thread):
    """Ranks count, again and again, how many of them are still at work. Each count starts their timeout anew."""

    def __init__(self, communicator: Communicator) -> None:
        super().__init__(daemon=True)
        self._communicator, self._step = communicator, Meter.last_step
        self._loss: LostRankError | None = None
        self.done = threading.Event()

    def run(self) -> None:
        try:
            while not self.done.wait(SECONDS_BETWEEN_SIGNS):
                if self._step != Meter.last_step:
                    self._step = Meter.last_step
                    self._count(is_working=True)
        except LostRankError as error:
            self._loss = error

    def wait_for_the_others(self) -> None:
        self.done.set()
        self.join()
        if self._loss:
            raise self._loss
        while self._count(is_working=False):
            pass

    def _count(self, is_working: bool) -> int:
        return int(self._communicator.sum(torch.tensor([is_working], dtype=torch.int32)))
