"""`--compress` and `--reply-precision bf16`: every vector of a reply goes through a compressor C.

`--compress` adds error feedback. An update, or any other change, is sent as m = C(v + e), and the client keeps
e ← v + e − m. So all of it arrives in the end (Seide et al., 2014).

A field does not shrink as training converges, since clients disagree, and its error would not either. Where every
client is asked in each round, a client sends m = C(v − g), and both ends add m to g (EF21: Richtárik, Sokolov,
Fatkhullin, 2021). The server keeps only the mean of the g.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedminimax.compute.game import Game
from fedminimax.compute.store import Shape
from fedminimax.config.catalog import COMPRESSORS
from fedminimax.config.code_digests import is_own
from fedminimax.config.user_code import call_with, load_class
from fedminimax.errors import InputError
from fedminimax.federation.capabilities import Feature
from fedminimax.federation.compressors import Compressor
from fedminimax.federation.group_compressors import Address, Bfloat16, GroupCompressor, OneByOne, Whole
from fedminimax.federation.messages import Memory, Replies, Request
from fedminimax.federation.transforms import ReplyTransform, Senders, Traffic


@dataclass(frozen=True, kw_only=True)
class Compression(ReplyTransform):
    compress: str
    compress_args: Mapping[str, Any]
    error_feedback: bool
    reply_precision: str
    seed: int
    traffic: Traffic

    feature = Feature("compression", lambda compress, reply_precision: compress or reply_precision == "bf16")

    @cached_property
    def compressor(self) -> GroupCompressor:
        inner = OneByOne(self._named_compressor(), self.traffic, self.seed) if self.compress else Whole()
        return Bfloat16(inner, self.traffic.game.dtype) if self.reply_precision == "bf16" else inner

    @property
    def summed_as(self) -> torch.dtype | None:
        # No client sees how a sum is rounded, so error feedback could not make up for that.
        return None if self.compress else torch.bfloat16

    def state_shapes(self, game: Game) -> dict[str, Shape]:
        sent = self.traffic.vectors.items() if self._feeds_back else ()
        return {_kept(phase, name): (math.prod(shape),) for (phase, name), shape in sent}

    def encode(self, replies: Replies, senders: Senders) -> Replies:
        messages: dict[str, Tensor] = {}
        for name, vectors in replies.vectors.items():
            address, key = Address(senders.request, name, replies.clients), _kept(senders.request.phase, name)
            # A vector whose shape has changed has no error to go with it. The compressor refuses it.
            if key not in senders.state or senders.state[key].shape[1] != vectors.shape[1:].numel():
                messages |= self.compressor.encode(vectors, address)
                continue
            kept = senders.state[key].reshape_as(vectors)
            wanted = vectors - kept if self._tracks(name) else vectors + kept
            message = self.compressor.encode(wanted, address)
            arrived = self.compressor.decode(message, address)
            kept = kept + arrived if self._tracks(name) else wanted - arrived
            senders.state[key] = kept.reshape_as(senders.state[key])
            messages |= message
        return replace(replies, vectors=messages)

    def decode(self, replies: Replies, request: Request) -> Replies:
        vectors = {name: self._decoded(replies, Address(request, name, replies.clients)) for name in replies.shapes}
        return replace(replies, vectors=vectors)

    def finish(self, vectors: dict[str, Tensor], request: Request, share: float, memory: Memory) -> dict[str, Tensor]:
        vectors = dict(vectors)
        for name in filter(self._tracks, list(vectors)):
            key, change = _kept(request.phase, name), vectors[name]
            mean = memory.get(key, 0)
            vectors[name] = mean + change
            memory[key] = mean + share * change
        return vectors

    @property
    def _feeds_back(self) -> bool:
        """Rounding to 16 bits alone loses too little to be worth a vector's memory at every client."""
        return bool(self.compress) and self.error_feedback

    def _tracks(self, name: str) -> bool:
        """Return whether this vector is a field that is sent as its change, by EF21."""
        return self._feeds_back and name in self.traffic.fields_of_all

    def _named_compressor(self) -> Compressor:
        if is_own(self.compress):
            return call_with("compress", load_class(COMPRESSORS, self.compress, Compressor), self.compress_args)
        name, _, amount = self.compress.partition(":")
        return COMPRESSORS.load(name)(float(amount), is_unbiased=not self.error_feedback)

    def _decoded(self, replies: Replies, address: Address) -> Tensor:
        try:
            return self.compressor.decode(replies.vectors, address)
        except InputError:
            if not self.traffic.is_remote:
                raise
        # A real site may have sent anything. Its reply is dropped, as any that is not finite.
        game, shape = self.traffic.game, self.traffic.vectors[address.request.phase, address.name]
        return torch.full((len(replies.clients), *shape), math.nan, dtype=game.dtype, device=game.task.device)


def _kept(phase: str, name: str) -> str:
    return f"compression of {phase}: {name}"
