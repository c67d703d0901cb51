"""The server's end of the transport: it decodes the replies, and streams them or gathers them on every rank."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.distributed.communicator import Communicator
from fedminimax.federation.messages import Cohort, Memory, Replies, Request, Transport
from fedminimax.federation.transforms import ReplyTransform
from fedminimax.utils.memory import upload

# A model's buffers are judged as two more vectors. No algorithm's vector can have these names.
STATISTICS, COUNTERS = "buffer statistics", "buffer counters"


Mask = NDArray[np.bool_]


class Lateness(NamedTuple):
    # The model from which the client started, how many versions ago that was, and the server's model now.
    start: Tensor
    delay: int
    z: Tensor


class Gathered:
    """All of a phase's replies, in client order."""

    def __init__(self, groups: Sequence[Replies], cohort: Cohort, like: Tensor, communicator: Communicator) -> None:
        first = groups[0]
        self._vector_shapes = {name: rows.shape[1:] for name, rows in first.vectors.items()}
        self._buffer_shapes: dict[str, dict[str, torch.Size]] = {}
        for name, rows in first.buffer_changes.items():
            if math.prod(rows.shape[1:]):
                kind = STATISTICS if rows.is_floating_point() else COUNTERS
                self._buffer_shapes.setdefault(kind, {})[name] = rows.shape[1:]
        widths = {name: shape.numel() for name, shape in self._vector_shapes.items()}
        widths |= {kind: sum(map(torch.Size.numel, shapes.values())) for kind, shapes in self._buffer_shapes.items()}

        own = like.new_empty((sum(len(group.clients) for group in groups), sum(widths.values()) + len(first.reports)))
        for group, block in zip(groups, own.split([len(group.clients) for group in groups]), strict=True):
            columns = [group.vectors[name] for name in self._vector_shapes]
            columns += [group.buffer_changes[name] for shapes in self._buffer_shapes.values() for name in shapes]
            columns += [group.reports[name] for name in first.reports]
            if columns and len(block):
                torch.cat([column.reshape(len(block), -1).to(like.dtype) for column in columns], dim=1, out=block)
        # A group's count of gradients travels with its first client.
        tags = [
            (client, 0 if index else group.gradients) for group in groups for index, client in enumerate(group.clients)
        ]
        clients, gradients = communicator.concatenate(torch.tensor(tags, dtype=torch.int64).view(-1, 2)).unbind(1)
        matrix = communicator.concatenate(own)
        if (clients.diff() < 0).any():
            matrix = matrix[clients.argsort().to(matrix.device)]
        *pieces, reports = matrix.split([*widths.values(), len(first.reports)], dim=1)

        self.clients, self.gradients = clients.sort().values.numpy(), gradients.sum()
        # A [clients, values] matrix for each name.
        self.rows = dict(zip(widths, pieces, strict=True))
        self.reports = dict(zip(first.reports, reports.unbind(1), strict=True))
        self.weights = cohort.weights[np.searchsorted(cohort.clients, self.clients)]
        self.releases, self.seconds = first.releases, {"noise": sum(group.noise_seconds for group in groups)}
        # Only a simulation knows these. The log tells who is hostile, and no rule may look.
        self.hostile: Mask = np.zeros(len(self.clients), dtype=bool)
        self.lateness: Lateness | None = None

    def shaped(self, results: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Buffers]:
        """The vectors and the buffers' changes, from one row for each name."""
        changes: Buffers = {}
        for kind, shapes in self._buffer_shapes.items():
            pieces = results[kind].split([shape.numel() for shape in shapes.values()])
            changes |= {name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}
        return {name: results[name].view(shape) for name, shape in self._vector_shapes.items()}, changes

    def statistics_of(self, buffers: Buffers) -> Tensor:
        """Floating buffers, as a row of STATISTICS."""
        return torch.cat([buffers[name].flatten() for name in self._buffer_shapes[STATISTICS]])


class ServerPart:
    """What the server tells of each round's end, and saves with its own state."""

    def end_round(self, z: Tensor) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Interference(ServerPart, ABC):
    """Wraps the transport of a simulation, to change what is asked or what comes back."""

    @abstractmethod
    def around(self, deliver: Callable[[Request], Gathered], request: Request) -> Gathered: ...


class Channel:
    def __init__(
        self, transport: Transport, transforms: Sequence[ReplyTransform], like: Tensor, communicator: Communicator
    ) -> None:
        """`like` has the model's type and device."""
        self.transport, self.like, self.communicator = transport, like, communicator
        # They act on gathered replies, the innermost first.
        self.interferences: list[Interference] = []
        self._transforms = transforms
        self.summed_as = next((each.summed_as for each in reversed(transforms) if each.summed_as), like.dtype)
        # Of one client's vectors in the last phase, as they travelled.
        self.reply_bytes = 0
        # Of all the messages of the last phase.
        self.framing_bytes = 0
        # It is saved, and goes back with a round that is undone.
        self.memory: Memory = {}

    def stream(self, request: Request, cohort: Cohort) -> Iterator[Replies]:
        """This rank's share of the replies, group by group."""
        self.framing_bytes = 0
        for replies in self.transport.deliver(request, cohort.clients):
            self.reply_bytes = replies.bytes_of_a_row
            self.framing_bytes += replies.framing_bytes
            yield self.decoded(replies, request)

    def gather(self, request: Request, cohort: Cohort, *, undisturbed: bool = False) -> Gathered:
        def gathered(asked: Request) -> Gathered:
            started = time.perf_counter()
            replies = Gathered(list(self.stream(asked, cohort)), cohort, self.like, self.communicator)
            replies.seconds = {"gradients": time.perf_counter() - started - replies.seconds["noise"], **replies.seconds}
            return replies

        deliver: Callable[[Request], Gathered] = gathered
        for interference in () if undisturbed else self.interferences:
            deliver = partial(interference.around, deliver)
        return deliver(request)

    def finished(self, vectors: dict[str, Tensor], request: Request, share: float) -> dict[str, Tensor]:
        for transform in reversed(self._transforms):
            vectors = transform.finish(vectors, request, share, self.memory)
        return vectors

    def decoded(self, replies: Replies, request: Request) -> Replies:
        if replies.is_malformed:  # As a reply that is not finite, it is dropped, and counts against --tolerate.
            nans = {name: self.like.new_full((1, *shape), math.nan) for name, shape in replies.shapes.items()}
            return replace(replies, vectors=nans)
        for transform in reversed(self._transforms):
            replies = transform.decode(replies, request)
        return replies


def rows_of(rows: Tensor, chosen: Mask) -> Tensor:
    return rows if chosen.all() else rows[upload(chosen, rows.device)]
