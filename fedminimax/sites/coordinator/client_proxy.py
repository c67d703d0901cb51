"""One site's connection. Instructions and answers alternate, so a single thread holds the conversation."""

import secrets
import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from torch import Tensor

from fedminimax.data.schema import Layout, Summary
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import wire
from fedminimax.sites.agreement import PARTS
from fedminimax.sites.coordinator.journal import Journal
from fedminimax.sites.wire import ClosedError, MalformedError, Message

T = TypeVar("T")
# Part of a conversation: it yields the frames to send, and returns its result.
Talk = Generator[bytes, None, T]

ANSWERS = {"study": "layout", "survey": "summary", "plan": "ready"}
ANSWERS |= {"ask": "reply", "evaluate": "figures", "finish": "goodbye", "pool": "summary", "unmask": "seeds"}
ANSWERS |= {"training_sums": "training_sums", "own_model": "figures", "validate": "figures"}
MOST_STALE_IN_A_ROW = 8


class DismissedError(Exception):
    """The site cannot take part. The message tells it why."""


class AdjournedError(Exception):
    """The coordinator stops, and may come back. The message tells the site why."""


class RefusedError(Exception):
    """The site will not carry an instruction out. The message is its reason."""


def instruction(tensors: Mapping[str, Tensor] | None = None, **body: Any) -> Message[pb.Instruction]:
    return Message(pb.Instruction(number=secrets.randbits(64) | 1, **body), tensors or {})


class ClientProxy:
    def __init__(self, name: str, incoming: Iterator[bytes], cut: Callable[[], Any], journal: Journal) -> None:
        self.name, self.cut, self._incoming, self._journal = name, cut, incoming, journal
        # What the site has told so far.
        self.greeting = pb.Hello()
        self.layout: Layout | None = None
        self.summary: Summary | None = None
        # Only a private study and a validation ask for this.
        self.all_rows = 0
        # Under masks: its line of the roster, and a digest of the roster that it is known to have.
        self.member: pb.Member | None = None
        self.roster = b""
        # It has missed a deadline and not answered since, so it is not waited for.
        self.overdue = False
        self._ending: Exception | None = None
        self._wake = threading.Event()
        self._most_tensor_bytes = 0
        # gRPC's reads cannot be interrupted, and a busy site must still be told of an ending.
        self._reader = ThreadPoolExecutor(1)

    @property
    def kind(self) -> str:
        return self.greeting.kind

    def rows(self, part: str) -> int:
        return self.summary.sizes[PARTS.index(part)] if self.summary else 0

    def wake(self) -> None:
        self._wake.set()

    def end(self, ending: Exception) -> None:
        """The proxy's own thread raises it."""
        self._ending = self._ending or ending
        self.wake()

    def closed(self) -> None:
        self.end(ClosedError())

    def wait_for(self, find: Callable[[], T | None]) -> T:
        while True:
            self._wake.clear()
            if self._ending:
                raise self._ending
            if found := find():
                return found
            self._wake.wait()

    def hello(self) -> pb.Hello:
        message = self._receive()
        if message.kind != "hello":
            raise MalformedError(f"{message.kind} before hello")
        return message.message.hello

    def call(self, instruction: Message[pb.Instruction], most_tensor_bytes: int = 0) -> Talk[Message[pb.Answer]]:
        """The answer to this very instruction. Any other is passed over."""
        self._most_tensor_bytes = max(self._most_tensor_bytes, most_tensor_bytes)
        yield from wire.frames(instruction)
        for _ in range(MOST_STALE_IN_A_ROW):
            answer = self._receive()
            if answer.message.number != instruction.message.number:
                self._journal.note(self.name, "sent a stale message, which is ignored")
                continue
            self.overdue = False
            if answer.kind == "refusal":
                raise RefusedError(answer.message.refusal.reason)
            if answer.kind != ANSWERS[instruction.kind]:
                raise MalformedError(f"{answer.kind} in answer to {instruction.kind}")
            return answer
        raise MalformedError("nothing but stale messages")

    def _receive(self) -> Message[pb.Answer]:
        reading = self._reader.submit(wire.receive, self._incoming, pb.Answer, self._most_tensor_bytes)
        reading.add_done_callback(lambda _: self.wake())
        self.wait_for(reading.done)
        return reading.result()

    def release(self) -> None:
        """A read that is under way ends with the connection."""
        self._reader.shutdown(wait=False)
