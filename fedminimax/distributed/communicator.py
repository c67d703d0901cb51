"""The operations that a run needs from its ranks, and waiting for one that downloads or decodes."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fedminimax.errors import InputError, LostRankError
from fedminimax.utils.meter import Meter

SECONDS_BETWEEN_SIGNS = 10.0


class Communicator(ABC):
    """Every rank makes the same calls in the same order. Only tensors and JSON travel, never pickles."""

    rank: int
    world_size: int
    device: torch.device

    @abstractmethod
    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over ranks. `tensor` may be overwritten."""

    @abstractmethod
    def concatenate(self, rows: Tensor) -> Tensor:
        """Every rank's rows in rank order. Ranks may hold different numbers of rows."""

    @abstractmethod
    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        """Send each of `outgoing` to its rank and fill each of `incoming` from its rank. Other ranks do not wait."""

    @contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        """Within the block, a rank that waits longer for the others raises `LostRankError`."""
        yield

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def from_leader(self, tensor: Tensor) -> Tensor:
        return self.sum(tensor.clone() if self.is_leader else torch.zeros_like(tensor))

    def my_pieces(self, count: int, piece_size: int) -> list[slice]:
        """This rank's share of `count` rows, in the order that `concatenate` restores."""
        first, end = (count * rank // self.world_size for rank in (self.rank, self.rank + 1))
        return [slice(start, min(start + piece_size, end)) for start in range(first, end, piece_size)]

    def map_rows(self, compute: Callable[[slice], Tensor], count: int, piece_size: int) -> Tensor:
        """`compute` on all `count` rows, each rank taking its share."""
        results = [compute(piece) for piece in self.my_pieces(count, piece_size)]
        # A rank whose share is empty still has to know the shape of a row.
        return self.concatenate(torch.cat(results) if results else compute(slice(0, 1))[:0])

    def gather_json(self, value: Any) -> list[Any]:
        line = torch.frombuffer(bytearray(json.dumps(value) + "\n", "ascii"), dtype=torch.uint8)
        lines = self.concatenate(line.to(self.device)).cpu().numpy().tobytes()
        return [json.loads(line) for line in lines.splitlines()]

    def json_from_leader(self, compute: Callable[[], Any]) -> Any:
        with self.failing_together():
            value = compute() if self.is_leader else None
        return self.gather_json(value)[0]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank if any meets bad input, so that none is left waiting. The block must not communicate."""
        failure = None
        try:
            yield
        except InputError as error:
            failure = error
        for rank, message in enumerate(self.gather_json(failure and str(failure))):
            if message is not None:
                failure = failure or InputError(f"on rank {rank}: {message}" if rank else message)
                failure.on_every_rank = True
                raise failure


class SingleProcess(Communicator):
    def __init__(self, device: torch.device) -> None:
        self.rank, self.world_size, self.device = 0, 1, device

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor

    def concatenate(self, rows: Tensor) -> Tensor:
        return rows

    def exchange(self, outgoing: Mapping[int, Tensor], incoming: Mapping[int, Tensor]) -> None:
        if outgoing or incoming:
            raise ValueError("a single process has no other rank to exchange with")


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
