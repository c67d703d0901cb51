"""Compressors for a whole group of clients at once. `Bfloat16` wraps either of the other two."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fedminimax.config.user_code import call_part
from fedminimax.errors import InputError
from fedminimax.federation.compressors import Compressor, Message
from fedminimax.federation.messages import Request
from fedminimax.federation.transforms import Traffic
from fedminimax.utils.randomness import stream


class Address(NamedTuple):
    """Which vector of a reply is meant, and whose."""

    request: Request
    name: str
    clients: list[int]


class GroupCompressor(Protocol):
    """Every tensor that it takes or returns has a row for each client."""

    def encode(self, vectors: Tensor, address: Address) -> Message:
        """Return the tensors that travel, under names that no other vector's message has."""

    def decode(self, message: Message, address: Address) -> Tensor:
        """Return the vectors. The message may hold the parts of other vectors too."""


class Whole:
    """Sends the vectors as they are."""

    def encode(self, vectors: Tensor, address: Address) -> Message:
        return {address.name: vectors}

    def decode(self, message: Message, address: Address) -> Tensor:
        return message[address.name]


@dataclass(frozen=True)
class Bfloat16:
    """Sends the floats of another compressor's message in 16 bits. They are decoded as `dtype`."""

    inner: GroupCompressor
    dtype: torch.dtype

    def encode(self, vectors: Tensor, address: Address) -> Message:
        return _with_floats_as(torch.bfloat16, self.inner.encode(vectors, address))

    def decode(self, message: Message, address: Address) -> Tensor:
        return self.inner.decode(_with_floats_as(self.dtype, _parts_of(address.name, message)), address)


class OneByOne:
    """Runs a `Compressor` on each client's vector in turn."""

    def __init__(self, compressor: Compressor, traffic: Traffic, seed: int) -> None:
        self._compressor = compressor
        self._traffic = traffic
        self._seed = seed
        # The shapes and types of the first message for each length of vector.
        self._layouts: dict[int, dict[str, Any]] = {}

    def encode(self, vectors: Tensor, address: Address) -> Message:
        request, name, clients = address
        sent = self._traffic.vectors.get((request.phase, name))
        if sent != vectors.shape[1:]:
            raise InputError(
                f"{request.method} sends {name} in the shape {tuple(vectors.shape[1:])}, and in the first rounds "
                f"it sent {sent or 'none'}. Under --compress, an algorithm must send the same in every round."
            )
        size = math.prod(sent)
        shapes, rows = self._traffic.shapes_in(size), vectors.reshape(len(vectors), size)
        # A group without clients still shows the shapes of a message.
        pairs = zip(clients, rows, strict=True) if clients else [(0, rows.new_zeros(size))]
        messages = [
            call_part("compressor", self._compressor.encode, row.clone(), shapes, self._rng(address, client))
            for client, row in pairs
        ]
        layouts = [_layout(message) for message in messages]
        expected = self._layouts.setdefault(size, layouts[0])
        if any(layout != expected for layout in layouts):
            raise InputError("your compressor's messages differ in their shapes or types. Pad them to one size.")
        return {f"{name}/{part}": torch.stack([each[part] for each in messages])[: len(clients)] for part in expected}

    def decode(self, message: Message, address: Address) -> Tensor:
        request, name, clients = address
        game, shape = self._traffic.game, self._traffic.vectors[request.phase, name]
        size = math.prod(shape)
        parts = {key.removeprefix(f"{name}/"): values for key, values in _parts_of(name, message).items()}
        shapes = self._traffic.shapes_in(size)
        rows = torch.empty(len(clients), size, dtype=game.dtype, device=game.task.device)
        for index, client in enumerate(clients):
            own = {part: values[index] for part, values in parts.items()}
            row = call_part("compressor", self._compressor.decode, own, shapes, self._rng(address, client))
            if not isinstance(row, Tensor) or row.shape != (size,):
                raise InputError(f"your compressor's decode must return a vector of {size:,} values.")
            rows[index] = row
        return rows.view(len(clients), *shape)

    def _rng(self, address: Address, client: int) -> np.random.Generator:
        return stream(self._seed, "compression", address.request.round, address.request.phase, address.name, client)


def _parts_of(name: str, message: Message) -> Message:
    return {key: values for key, values in message.items() if key == name or key.startswith(f"{name}/")}


def _with_floats_as(dtype: torch.dtype, message: Message) -> Message:
    return {key: values.to(dtype) if values.is_floating_point() else values for key, values in message.items()}


def _layout(message: Any) -> dict[str, Any]:
    if not (isinstance(message, Mapping) and message and all(isinstance(x, Tensor) for x in message.values())):
        raise InputError('your compressor\'s encode must return named tensors, as in {"values": vector.half()}.')
    return {part: (values.shape, values.dtype) for part, values in message.items()}
