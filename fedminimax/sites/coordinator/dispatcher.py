"""Putting one question to many sites, with a deadline and a quorum."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from fedminimax.distributed.signals import held_signal
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.coordinator.client_manager import ClientManager
from fedminimax.sites.coordinator.client_proxy import ClientProxy, RefusedError, T, Talk
from fedminimax.sites.wire import MalformedError, Message
from fedminimax.utils.text import shown, some

SECONDS_BEFORE_TELLING = 10
# After a stopping signal, a phase has this long to end by itself.
SECONDS_OF_GRACE = 3


class AbandonedError(KeyboardInterrupt):
    """A signal came while sites were being waited for. Its argument is the signal's number."""


@dataclass
class Poll(Generic[T]):
    """An instruction leaves `open` when it is answered, so no answer counts twice."""

    title: str
    open: dict[str, Message[pb.Instruction]]
    # It may raise MalformedError.
    read: Callable[[ClientProxy, Message[pb.Answer]], T]
    most_tensor_bytes: int = 0
    # Then a site that has left is not waited for, since it could not answer when it came back.
    is_for_one_connection: bool = False
    answers: dict[str, T] = field(default_factory=dict)
    malformed: set[str] = field(default_factory=set)
    refusals: dict[str, str] = field(default_factory=dict)

    @property
    def why_too_few(self) -> str:
        return next((f"{name} says: {shown(why, 400)}" for name, why in self.refusals.items()), "Some are revoked.")


class Dispatcher:
    def __init__(self, manager: ClientManager) -> None:
        self.manager, self.journal = manager, manager.journal
        self._lock = threading.Lock()
        self._poll: Poll[Any] | None = None
        self._quorum = 0

    def gather(self, poll: Poll[T], quorum: int | None = None, patience: float = math.inf) -> Poll[T]:
        """Wait for the quorum, and until the deadline for the others that are connected. Never beyond `patience`."""
        quorum = self.manager.rules.quorum or len(poll.open) if quorum is None else quorum
        self.manager.invited()
        self._poll, self._quorum = poll, quorum
        self.manager.wake_all()
        try:
            self.wait_while(poll.title, partial(self._awaited, poll, quorum), patience)
        finally:
            with self._lock:
                self._poll = None
        proxies = self.manager.proxies()
        for name in poll.open:
            self.journal.note(name, "is left out", f"no answer in {poll.title}")
            if name in proxies:
                proxies[name].overdue = True
        return poll

    def serve(self, proxy: ClientProxy) -> Talk[None]:
        """In the site's thread. A slow site gets only the latest instruction."""
        while True:
            yield from self._put(proxy, *proxy.wait_for(lambda: self._instruction_for(proxy.name)))

    def serve_until(self, proxy: ClientProxy, find: Callable[[], T | None]) -> Talk[T]:
        """For a site that cannot take the instructions which come once `find` has found something."""
        while not (found := find()):
            work = proxy.wait_for(lambda: self._instruction_for(proxy.name) or find())
            if isinstance(work, tuple) and not find():
                yield from self._put(proxy, *work)
        return found

    def _put(self, proxy: ClientProxy, poll: Poll[Any], instruction: Message[pb.Instruction]) -> Talk[None]:
        answer: Message[pb.Answer] | str
        try:
            answer = yield from proxy.call(instruction, poll.most_tensor_bytes)
        except RefusedError as error:
            answer = str(error)
        with self._lock:
            if poll is not self._poll or not poll.open.pop(proxy.name, None):
                self.journal.note(proxy.name, "answered too late, which is ignored", poll.title)
            elif isinstance(answer, str):
                self.journal.note(proxy.name, "refuses", answer)
                poll.refusals[proxy.name] = answer
            else:
                try:
                    poll.answers[proxy.name] = poll.read(proxy, answer)
                    asked = {"round": instruction.message.ask.round + 1} if instruction.kind == "ask" else {}
                    self.manager.note_news(proxy.name, time=time.time(), **asked)
                except MalformedError as error:
                    self.journal.note(proxy.name, "is rejected", f"in {poll.title} it sent {error}")
                    poll.malformed.add(proxy.name)
        if not poll.open or len(poll.answers) >= self._quorum or poll.refusals:
            self.manager.changed.set()

    def _instruction_for(self, name: str) -> tuple[Poll[Any], Message[pb.Instruction]] | None:
        poll = self._poll
        return (poll, instruction) if poll and (instruction := poll.open.get(name)) else None

    def wait_while(self, title: str, lacking: Callable[[float], list[str]], patience: float = math.inf) -> None:
        """`lacking` gives the sites that are still waited for after so many seconds."""
        start, told, signalled = time.monotonic(), False, math.inf
        while (seconds := time.monotonic() - start) < patience and (awaited := lacking(seconds)):
            if seconds > SECONDS_BEFORE_TELLING and not told:
                self.journal.say(f"Waiting for {some(awaited)} in {title}.")
                told = True
            if held_signal() and seconds > (signalled := min(signalled, seconds)) + SECONDS_OF_GRACE:
                raise AbandonedError(held_signal())
            self.manager.wait()

    def _awaited(self, poll: Poll[Any], quorum: int, seconds: float) -> list[str]:
        invited, proxies = self.manager.invited(), self.manager.proxies()
        with self._lock:
            if len(poll.answers) < quorum:
                return [name for name in poll.open if name in (proxies if poll.is_for_one_connection else invited)]
            present = [name for name in poll.open if name in proxies and not proxies[name].overdue]
        return present if seconds < self.manager.rules.deadline else []
