"""Messages and their tensors as a stream of frames. What arrives is measured before any room is made for it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as ProtobufMessage
from torch import Tensor

from fedminimax.sites import protocol_pb2 as pb

VERSION = 2
SERVICE, METHOD, ENROL = "fedminimax.sites.Coordinator", "Join", "Enrol"
PIECE_BYTES = 1 << 20
MOST_FRAME_BYTES = 2 << 20
MOST_MESSAGE_BYTES = 16 << 20
MOST_DIMENSIONS = 8
_TYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _TYPES}
# A silent peer is pinged after ten seconds, and given up twenty later. The pings also keep a firewall's entry alive.
CONNECTION_OPTIONS = [
    ("grpc.max_receive_message_length", MOST_FRAME_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]

M = TypeVar("M", pb.Instruction, pb.Answer)
Decodable = TypeVar("Decodable", bound=ProtobufMessage)


class MalformedError(Exception):
    """A peer sent what the protocol does not allow. The message says what, as in "a reply of the wrong shape"."""


class ClosedError(Exception):
    """The connection has ended."""


@dataclass(frozen=True)
class Message(Generic[M]):
    message: M
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return self.message.WhichOneof("body") or "nothing"


def frames(message: Message[M]) -> Iterator[bytes]:
    head = message.message.SerializeToString()
    tensors = [
        pb.Tensor(name=name, dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape)
        for name, tensor in message.tensors.items()
    ]
    frame, room = pb.Frame(version=VERSION, message_bytes=len(head), tensors=tensors), PIECE_BYTES
    pieces: list[memoryview] = []
    for rest in (memoryview(head), *map(bytes_of, message.tensors.values())):
        while len(rest) > room:
            frame.piece = b"".join([*pieces, rest[:room]])
            yield frame.SerializeToString()
            frame, pieces, rest, room = pb.Frame(), [], rest[room:], PIECE_BYTES
        pieces.append(rest)
        room -= len(rest)
    frame.piece = b"".join(pieces)
    yield frame.SerializeToString()


def receive(incoming: Iterator[bytes], kind: type[M], most_tensor_bytes: int) -> Message[M]:
    first = _next(incoming)
    if first.version != VERSION:
        raise MalformedError(f"protocol version {first.version}, where this release speaks {VERSION}")
    if any(each.dtype not in DTYPES or len(each.shape) > MOST_DIMENSIONS for each in first.tensors):
        raise MalformedError("a tensor of an unknown type")
    size = sum(_bytes_in(each.shape, DTYPES[each.dtype]) for each in first.tensors)
    if first.message_bytes > MOST_MESSAGE_BYTES or size > most_tensor_bytes:
        raise MalformedError(f"an oversized message, of {first.message_bytes + size:,} bytes")
    message = bytearray(first.message_bytes)
    tensors: dict[str, Tensor] = {t.name: torch.empty(tuple(t.shape), dtype=DTYPES[t.dtype]) for t in first.tensors}
    piece = memoryview(first.piece)
    for room in (memoryview(message), *map(bytes_of, tensors.values())):
        while len(room) > len(piece):
            room[: len(piece)] = piece
            room, piece = room[len(piece) :], memoryview(_next(incoming).piece)
            if not piece:
                raise MalformedError("an empty frame")
        room[:], piece = piece[: len(room)], piece[len(room) :]
    if piece or len(tensors) < len(first.tensors):
        raise MalformedError("a message that is not as its first frame says")
    return Message(_decoded(kind, bytes(message)), tensors)


def room_for(tensors: Mapping[str, Tensor]) -> int:
    """Return the `most_tensor_bytes` with which such tensors are received."""
    return sum(_bytes_in(tensor.shape, tensor.dtype) for tensor in tensors.values())


def _bytes_in(shape: Sequence[int], dtype: torch.dtype) -> int:
    """An empty dimension must not hide the size of the others."""
    return math.prod(filter(None, shape)) * dtype.itemsize


def bytes_of(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def out_of(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    start = f"{prefix}/"
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def without(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{prefix}/")}


def check_like(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    if set(tensors) != set(expected):
        raise MalformedError("other tensors than were expected")
    for name, like in expected.items():
        if (tensors[name].shape, tensors[name].dtype) != (like.shape, like.dtype):
            got, wanted = (f"{each.dtype} of shape {tuple(each.shape)}" for each in (tensors[name], like))
            raise MalformedError(f"{name} as {got}, and not {wanted}")


def _next(incoming: Iterator[bytes]) -> pb.Frame:
    if (frame := next(incoming, None)) is None:
        raise ClosedError
    return _decoded(pb.Frame, frame)


def _decoded(kind: type[Decodable], content: bytes) -> Decodable:
    try:
        return kind.FromString(content)
    except DecodeError:
        raise MalformedError("a message that cannot be decoded") from None
