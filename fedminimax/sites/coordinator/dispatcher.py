"""Putting one question to many sites, with a deadline and a quorum."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from fedminimax.distributed.signals import held_signal
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_manager import Hub
from fedminimax.sites.coordinator.client_proxy import Line, RefusedError, T, Talk
from fedminimax.sites.wire import Letter, MalformedError
from fedminimax.utils.text import some

SECONDS_BEFORE_TELLING = 10
# After a stopping signal, a phase has this long to end by itself.
SECONDS_OF_GRACE = 3


class AbandonedError(KeyboardInterrupt):
    """A signal came while sites were being waited for. Its argument is the signal's number."""


@dataclass
class Poll(Generic[T]):
    """An order leaves `open` when it is answered, so no answer counts twice."""

    title: str
    open: dict[str, Letter[pb.Order]]
    # It may raise MalformedError.
    read: Callable[[Line, Letter[pb.Answer]], T]
    most_tensor_bytes: int = 0
    answers: dict[str, T] = field(default_factory=dict)
    malformed: set[str] = field(default_factory=set)
    refusals: dict[str, str] = field(default_factory=dict)


class Desk:
    def __init__(self, hub: Hub) -> None:
        self.hub, self.journal = hub, hub.journal
        self._lock = threading.Lock()
        self._poll: Poll[Any] | None = None
        self._quorum = 0

    def gather(self, poll: Poll[T], quorum: int | None = None, patience: float = math.inf) -> Poll[T]:
        """Wait for the quorum, and until the deadline for the others that are connected. Never beyond `patience`."""
        quorum = self.hub.rules.quorum or len(poll.open) if quorum is None else quorum
        self.hub.invited()
        self._poll, self._quorum = poll, quorum
        self.hub.wake_all()
        try:
            self._wait(poll, quorum, patience)
        finally:
            with self._lock:
                self._poll = None
        lines = self.hub.lines()
        for name in poll.open:
            self.journal.note(name, "is left out", f"no answer in {poll.title}")
            if name in lines:
                lines[name].overdue = True
        return poll

    def serve(self, line: Line) -> Talk[None]:
        """In the site's thread. A slow site gets only the latest order."""
        while True:
            yield from self._put(line, *line.wait_for(lambda: self._order_for(line.name)))

    def _put(self, line: Line, poll: Poll[Any], order: Letter[pb.Order]) -> Talk[None]:
        answer: Letter[pb.Answer] | str
        try:
            answer = yield from line.call(order, poll.most_tensor_bytes)
        except RefusedError as error:
            answer = str(error)
        with self._lock:
            if poll is not self._poll or not poll.open.pop(line.name, None):
                self.journal.note(line.name, "answered too late, which is ignored", poll.title)
            elif isinstance(answer, str):
                self.journal.note(line.name, "refuses", answer)
                poll.refusals[line.name] = answer
            else:
                try:
                    poll.answers[line.name] = poll.read(line, answer)
                except MalformedError as error:
                    self.journal.note(line.name, "is rejected", f"in {poll.title} it sent {error}")
                    poll.malformed.add(line.name)
        if not poll.open or len(poll.answers) >= self._quorum:
            self.hub.changed.set()

    def _order_for(self, name: str) -> tuple[Poll[Any], Letter[pb.Order]] | None:
        poll = self._poll
        return (poll, order) if poll and (order := poll.open.get(name)) else None

    def _wait(self, poll: Poll[Any], quorum: int, patience: float) -> None:
        start, told, signalled = time.monotonic(), False, math.inf
        while (seconds := time.monotonic() - start) < patience and (awaited := self._awaited(poll, quorum, seconds)):
            if seconds > SECONDS_BEFORE_TELLING and not told:
                self.journal.say(f"Waiting for {some(awaited)} in {poll.title}.")
                told = True
            if held_signal() and seconds > (signalled := min(signalled, seconds)) + SECONDS_OF_GRACE:
                raise AbandonedError(held_signal())
            self.hub.wait()

    def _awaited(self, poll: Poll[Any], quorum: int, seconds: float) -> list[str]:
        invited, lines = self.hub.invited(), self.hub.lines()
        with self._lock:
            if len(poll.answers) < quorum:
                return [name for name in poll.open if name in invited]
            present = [name for name in poll.open if name in lines and not lines[name].overdue]
        return present if seconds < self.hub.rules.deadline else []
