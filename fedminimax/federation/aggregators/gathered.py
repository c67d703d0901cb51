"""All of a phase's replies on every rank, in client order."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedminimax.compute.game import Buffers
from fedminimax.distributed.communicator import Communicator
from fedminimax.federation.messages import Replies

# A model's buffers are judged as two more vectors. No algorithm's vector can have these names.
STATISTICS, COUNTERS = "buffer statistics", "buffer counters"


class Gathered:
    def __init__(self, groups: Sequence[Replies], like: Tensor, wire: torch.dtype, communicator: Communicator) -> None:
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
            columns = [group.vectors[name].to(wire) for name in self._vector_shapes]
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
