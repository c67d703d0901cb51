"""`--compress`: every vector of a reply goes through a compressor C, with error feedback.

An update, or any other change, is sent as m = C(v + e), and the client keeps e ← v + e − m. So all of it arrives in
the end (Seide et al., 2014).

A field does not shrink as training converges, since clients disagree, and its error would not either. Where every
client is asked in each round, a client sends m = C(v − g), and both ends add m to g (EF21: Richtárik, Sokolov,
Fatkhullin, 2021). The server keeps only the mean of the g.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.compute.store import Shape
from fedminimax.config.catalog import COMPRESSORS
from fedminimax.config.code_digests import is_own
from fedminimax.config.user_code import call_part, call_with, load_class
from fedminimax.errors import InputError
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.federation.compressors import Compressor, Message, Shapes, size_of
from fedminimax.federation.messages import Memory, Replies, Request
from fedminimax.federation.transforms import ReplyTransform, Senders, Traffic
from fedminimax.utils.randomness import stream


@dataclass(frozen=True, kw_only=True)
class Compression(ReplyTransform):
    compress: str
    compress_args: Mapping[str, Any]
    error_feedback: bool
    seed: int
    traffic: Traffic

    feature = Feature(
        "`--compress`",
        "compress",
        {
            Capability.WHOLE_REPLIES: "--compress chooses the bits that are sent. Leave --reply-precision out.",
            Capability.SHORT_REPLIES: "a masked reply is as long as the model, so --compress would save nothing. "
            "Leave it out, or give --secure-aggregation false.",
        },
    )

    @cached_property
    def compressor(self) -> Compressor:
        if is_own(self.compress):
            return call_with("compress", load_class(COMPRESSORS, self.compress, Compressor), self.compress_args)
        name, _, amount = self.compress.partition(":")
        return COMPRESSORS.load(name)(float(amount), is_unbiased=not self.error_feedback)

    def state_shapes(self, game: Game) -> dict[str, Shape]:
        sent = self.traffic.vectors.items() if self.error_feedback else ()
        return {_kept(*vector): (math.prod(shape),) for vector, shape in sent}

    def encode(self, replies: Replies, senders: Senders) -> Replies:
        request, messages = senders.request, dict[str, Tensor]()
        for name, vectors in replies.vectors.items():
            if (sent := self.traffic.vectors.get((request.phase, name))) != vectors.shape[1:]:
                raise InputError(
                    f"{request.method} sends {name} in the shape {tuple(vectors.shape[1:])}, and in the first rounds "
                    f"it sent {sent or 'none'}. Under --compress, an algorithm must send the same in every round."
                )
            rows, kept = vectors.reshape(len(vectors), math.prod(sent)), senders.state.get(_kept(request.phase, name))
            if kept is not None:
                rows = rows - kept if self._tracks(name) else rows + kept
            message = self._encoded(rows, replies.clients, request, name)
            if kept is not None:
                arrives = self._decoded(message, rows, replies.clients, request, name)
                senders.state[_kept(request.phase, name)] = kept + arrives if self._tracks(name) else rows - arrives
            messages |= {f"{name}/{part}": values for part, values in message.items()}
        return replace(replies, vectors=messages)

    def decode(self, replies: Replies, request: Request) -> Replies:
        vectors, game = {}, self.traffic.game
        for name in replies.shapes:
            shape, prefix = self.traffic.vectors[request.phase, name], f"{name}/"
            message = {key.removeprefix(prefix): x for key, x in replies.vectors.items() if key.startswith(prefix)}
            like = torch.empty(len(replies.clients), math.prod(shape), dtype=game.dtype, device=game.task.device)
            try:
                rows = self._decoded(message, like, replies.clients, request, name)
            except InputError:
                if not self.traffic.is_remote:
                    raise
                rows = like.fill_(math.nan)  # As any reply that is not finite, it is dropped.
            vectors[name] = rows.view(len(like), *shape)
        return replace(replies, vectors=vectors)

    def finish(self, vectors: dict[str, Tensor], request: Request, share: float, memory: Memory) -> dict[str, Tensor]:
        for name, change in list(vectors.items()):
            if self._tracks(name):
                mean = memory.get(key := _kept(request.phase, name), 0)
                vectors, memory[key] = vectors | {name: mean + change}, mean + share * change
        return vectors

    def _tracks(self, name: str) -> bool:
        return self.error_feedback and name in self.traffic.fields_of_all

    def _encoded(self, rows: Tensor, clients: list[int], request: Request, name: str) -> dict[str, Tensor]:
        # A group without clients still shows the shapes of a message.
        pairs = zip(clients, rows, strict=True) if clients else [(0, rows.new_zeros(rows.shape[1]))]
        shapes = self._shapes(rows)
        messages = [
            call_part("compressor", self.compressor.encode, row.clone(), shapes, self._rng(request, name, client))
            for client, row in pairs
        ]
        layouts = list(map(_layout, messages))
        expected = self._layouts.setdefault(rows.shape[1], layouts[0])
        if any(layout != expected for layout in layouts):
            raise InputError("your compressor's messages differ in their shapes or types. Pad them to one size.")
        return {part: torch.stack([each[part] for each in messages])[: len(clients)] for part in expected}

    def _decoded(self, message: Message, like: Tensor, clients: list[int], request: Request, name: str) -> Tensor:
        rows, shapes = torch.empty_like(like), self._shapes(like)
        for index, client in enumerate(clients):
            own = {part: values[index] for part, values in message.items()}
            row = call_part("compressor", self.compressor.decode, own, shapes, self._rng(request, name, client))
            if not isinstance(row, Tensor) or row.shape != rows.shape[1:]:
                raise InputError(f"your compressor's decode must return a vector of {rows.shape[1]:,} values.")
            rows[index] = row
        return rows

    @cached_property
    def _layouts(self) -> dict[int, dict[str, Any]]:
        """Of the first message for each length of vector."""
        return {}

    def _shapes(self, rows: Tensor) -> Shapes:
        return self.traffic.weights if rows.shape[1] == size_of(self.traffic.weights) else [(rows.shape[1],)]

    def _rng(self, request: Request, name: str, client: int) -> np.random.Generator:
        return stream(self.seed, "compression", request.round, request.phase, name, client)


def _kept(phase: str, name: str) -> str:
    return f"compression of {phase}: {name}"


def _layout(message: Any) -> dict[str, Any]:
    if not (isinstance(message, Mapping) and message and all(isinstance(x, Tensor) for x in message.values())):
        raise InputError('your compressor\'s encode must return named tensors, as in {"values": vector.half()}.')
    return {part: (values.shape, values.dtype) for part, values in message.items()}
