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
from fedminimax.sites.certificates import Identity
from fedminimax.sites.invitations import Address, Invitation
from fedminimax.sites.wire import ClosedError, Message
from fedminimax.utils.text import shown

REFUSALS = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.INVALID_ARGUMENT)
# How gRPC words a certificate that the invitation's authority did not sign, or not for a coordinator.
UNVERIFIED = ("certificate", "verification check failed")
SECONDS_TO_ENROL = 30


class StoppedError(ClosedError):
    """The coordinator has stopped, and may come back. The message is its reason."""


def enrol(invitation: Invitation, public_key: str) -> str:
    """Use the invitation up, for the certificate of the site's own key."""
    with _channel(invitation, invitation.identity) as channel:
        call = channel.unary_unary(f"/{wire.SERVICE}/{wire.ENROL}", pb.Pem.SerializeToString, pb.Pem.FromString)
        try:
            return str(call(pb.Pem(text=public_key), timeout=SECONDS_TO_ENROL).text)
        except grpc.RpcError as error:
            raise _explained(error, invitation.address) from None


def _channel(invitation: Invitation, identity: Identity) -> Any:
    certificate, key = (text.encode() for text in identity)
    credentials = grpc.ssl_channel_credentials(invitation.authority.encode(), key, certificate)
    options: list[tuple[str, Any]] = [
        *wire.CONNECTION_OPTIONS,
        ("grpc.ssl_target_name_override", certificates.COORDINATOR),
        ("grpc.enable_http_proxy", int(not invitation.address.is_loopback)),
        # It would keep a copy of all that is sent, and its own waits between tries would outlive the channel.
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.secure_channel(str(invitation.address), credentials, options)


def _explained(error: Any, address: Address) -> Exception:
    details = error.details() or ""
    if error.code() in REFUSALS:
        return InputError(f"the coordinator turns this site away: {shown(details, 800)}")
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return InputError("the coordinator runs an earlier release than made this invitation. Have it upgraded.")
    if error.code() == grpc.StatusCode.ABORTED:
        return StoppedError(shown(details, 800).removesuffix("."))
    if any(words in details.lower() for words in UNVERIFIED):
        return InputError(
            f"what answers at {address} is not the coordinator that made this invitation. Check the address and this "
            "machine's clock, or ask for a new invitation."
        )
    return ClosedError(shown(details.rpartition(": ")[2], 80))


class Connection:
    """Raises `ClosedError` where trying again may help, and `InputError` where it cannot."""

    def __init__(self, invitation: Invitation, identity: Identity) -> None:
        self._address, self._channel = invitation.address, _channel(invitation, identity)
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
            raise _explained(error, self._address) from None

    def flush(self, seconds: float) -> None:
        """Let the last answer arrive before the connection is closed."""
        self._outgoing.put(None)
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        if self._call.add_callback(lambda: ended.put(None)):
            with suppress(queue.Empty):
                ended.get(timeout=seconds)
