"""A site's one outbound connection."""

import itertools
import queue
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

import grpc

from fedminimax.errors import InputError
from fedminimax.sites import certificates, wire
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.invitations import Invitation
from fedminimax.sites.wire import ClosedError, Message
from fedminimax.utils.text import shown

REFUSALS = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)
# How gRPC words a certificate that the invitation's authority did not sign, or not for a coordinator.
UNVERIFIED = ("certificate", "verification check failed")


class StoppedError(ClosedError):
    """The coordinator has stopped, and may come back. The message is its reason."""


class Connection:
    """Raises `ClosedError` where trying again may help, and `InputError` where it cannot."""

    def __init__(self, invitation: Invitation) -> None:
        self._address = invitation.address
        certificate, key = (text.encode() for text in invitation.identity)
        credentials = grpc.ssl_channel_credentials(invitation.authority.encode(), key, certificate)
        options: list[tuple[str, Any]] = [
            *wire.CONNECTION_OPTIONS,
            ("grpc.ssl_target_name_override", certificates.COORDINATOR),
            ("grpc.enable_http_proxy", int(not self._address.is_loopback)),
            # It would keep a copy of all that is sent, and its own waits between tries would outlive the channel.
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self._channel = grpc.secure_channel(str(self._address), credentials, options)
        self._outgoing: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        frames = itertools.chain.from_iterable(iter(self._outgoing.get, None))
        self._call = self._channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(frames)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._outgoing.put(None)
        self._channel.close()

    def send(self, answer: Message[pb.Answer]) -> None:
        self.send_frames(wire.frames(answer))

    def send_frames(self, frames: Iterator[bytes]) -> None:
        self._outgoing.put(frames)

    def receive(self, most_tensor_bytes: int) -> Message[pb.Instruction]:
        try:
            return wire.receive(self._call, pb.Instruction, most_tensor_bytes)
        except grpc.RpcError as error:
            details = error.details() or ""
            if error.code() in REFUSALS:
                raise InputError(f"the coordinator turns this site away: {shown(details, 800)}") from None
            if error.code() == grpc.StatusCode.ABORTED:
                raise StoppedError(shown(details, 800).removesuffix(".")) from None
            if any(words in details.lower() for words in UNVERIFIED):
                raise InputError(
                    f"what answers at {self._address} is not the coordinator that made this invitation. Check the "
                    "address and this machine's clock, or ask for a new invitation."
                ) from None
            raise ClosedError(shown(details.rpartition(": ")[2], 80)) from None

    def flush(self, seconds: float) -> None:
        """Let the last answer arrive before the connection is closed."""
        self._outgoing.put(None)
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        if self._call.add_callback(lambda: ended.put(None)):
            with suppress(queue.Empty):
                ended.get(timeout=seconds)
