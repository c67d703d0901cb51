"""The clients' state between rounds: in memory, and on disk in shards, which never change."""

import json
import math
import struct
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from fedminimax.errors import InputError
from fedminimax.utils.files import Sealed, write_sealed, writing_to

HEADER_LENGTH = struct.Struct("<Q")
DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

Shape = tuple[int, ...]


class StateLayout:
    """A client's named tensors, of any shapes, as its one row of the store."""

    def __init__(self, shapes: Mapping[str, Shape], z: Tensor) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self._sizes = [math.prod(shape) for shape in shapes.values()]
        # Vectors like z are stacked, which is how checkpoints and sites hold them.
        are_like_z = all(shape == z.shape for shape in self.shapes.values())
        self.blank = z.new_zeros((len(shapes), len(z)) if are_like_z else (sum(self._sizes),))

    def unpack(self, rows: Tensor) -> dict[str, Tensor]:
        pieces = zip(self.shapes.items(), rows.flatten(1).split(self._sizes, dim=1), strict=True)
        return {name: piece.reshape(len(rows), *shape) for (name, shape), piece in pieces}

    def pack(self, state: Mapping[str, Tensor], clients: int) -> Tensor:
        for name, tensor in state.items():
            if name not in self.shapes:
                raise InputError(f"the clients keep {name!r}, which is not declared. Add it to client_state.")
            if tensor.shape != (clients, *self.shapes[name]):
                raise InputError(
                    f"{clients} clients keep {name!r} with the shape {tuple(tensor.shape)}, and it is declared as "
                    f"{self.shapes[name]} for each. Keep a row for each client, or change state_shape."
                )
        pieces = [state[name].reshape(clients, size) for name, size in zip(self.shapes, self._sizes, strict=True)]
        return torch.cat(pieces, dim=1).to(self.blank.dtype).view(clients, *self.blank.shape)


def write_shard(folder: Path, round: int, rows: Mapping[int, Tensor]) -> Sealed:
    """The rows as they are after `round` rounds. Of two shards that hold a client, the later round's counts."""
    return write_sealed(folder / f"clients-{round:010}-{uuid.uuid4().hex}.safetensors", _pieces(rows))


def clients_in(path: Path) -> list[int]:
    with safe_open(path, "pt") as file:
        return file.get_tensor("clients").tolist()


def read_row(path: Path, rows_from_end: int, like: Tensor) -> Tensor:
    row = torch.empty_like(like, device="cpu")
    with path.open("rb") as file:
        file.seek(-rows_from_end * row.nbytes, 2)
        file.readinto(_bytes_of(row))
    return row.to(like.device)


def _pieces(rows: Mapping[int, Tensor]) -> Iterator[bytes | memoryview]:
    """The file, piece by piece. The library would copy every row twice, and rows can come to gigabytes a round."""
    clients, like = torch.tensor(list(rows)), next(iter(rows.values()))
    ends = [clients.nbytes, clients.nbytes + len(rows) * like.nbytes]
    layout = {
        "clients": {"dtype": "I64", "shape": [len(rows)], "data_offsets": [0, ends[0]]},
        "rows": {"dtype": DTYPES[like.dtype], "shape": [len(rows), *like.shape], "data_offsets": ends},
    }
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % 8)
    yield HEADER_LENGTH.pack(len(header)) + header
    yield from map(_bytes_of, (clients, *rows.values()))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(torch.uint8).flatten().numpy().data


SHARD_BYTES = 16 << 20


@dataclass(eq=False)
class Shard:
    file: Sealed
    # The clients whose newest row on disk is here, each with that row's place counted from the end of the file.
    places: dict[int, int]
    # How many of those there were at first.
    rows: int
    # A checkpoint names the file, so the store may no longer remove it.
    pinned: bool = False


class ClientStore:
    """A row for each client that has been visited; the others read as zeros.

    New rows are held in memory. When that is full, or a checkpoint is due, those that changed go to new shards.
    """

    def __init__(self, blank: Tensor, memory_bytes: int) -> None:
        self.blank = blank
        self.folder = Path()
        self._capacity = memory_bytes // max(1, blank.nbytes)
        self._rounds = 0
        self._staged: dict[int, Tensor] = {}
        self._in_memory: dict[int, Tensor] = {}
        self._changed: set[int] = set()
        self._shards: list[Shard] = []
        self._shard_of: dict[int, Shard] = {}

    def read(self, client: int) -> Tensor:
        if client in self._staged:
            return self._staged[client]
        if client in self._in_memory:
            return self._in_memory[client]
        if shard := self._shard_of.get(client):
            return read_row(self.folder / shard.file.name, shard.places[client], self.blank)
        return self.blank

    def stage(self, client: int, row: Tensor) -> None:
        self._staged[client] = row

    def unstage(self, client: int) -> Tensor:
        return self._staged.pop(client)

    def discard(self, clients: Iterable[int]) -> None:
        for client in clients:
            self._staged.pop(client, None)

    def discard_all(self) -> None:
        self._staged.clear()

    def commit(self, round: int) -> None:
        self._rounds = round + 1
        self._changed.update(self._staged)
        if len(self._in_memory) + sum(client not in self._in_memory for client in self._staged) > self._capacity:
            self.flush()
            self._in_memory.clear()
        else:
            # A view would keep its whole group alive.
            self._in_memory |= {client: row.clone() for client, row in self._staged.items()}
        self._staged.clear()

    def flush(self) -> list[Shard]:
        """Write the rows that changed. Returns the shards that now hold all the rows between them."""
        self._write(sorted(self._changed))
        self._changed.clear()
        # The last rows of a mostly outdated shard move on, or the disk would fill with shards kept for one row each.
        sparse = [shard for shard in self._shards if 2 * len(shard.places) < shard.rows]
        self._write([client for shard in sparse for client in shard.places])
        self._remove(sparse)
        return self._shards

    def adopt(self, files: Iterable[Sealed], is_mine: Callable[[int], bool], pinned: bool) -> None:
        """Take this rank's rows from a checkpoint's shards, which any number of ranks may have written."""
        for file in sorted(files):
            places = _places(clients_in(self.folder / file.name))
            self._add(file, {client: place for client, place in places.items() if is_mine(client)}, pinned)
        self._remove([shard for shard in self._shards if not shard.places])

    def close(self) -> None:
        self._remove(self._shards)

    def _write(self, clients: list[int]) -> None:
        for piece in _batched(clients, max(1, SHARD_BYTES // max(1, self.blank.nbytes))):
            rows = {client: self.read(client) for client in piece}
            with writing_to(self.folder):
                self.folder.mkdir(exist_ok=True)
                self._add(write_shard(self.folder, self._rounds, rows), _places(piece), pinned=False)

    def _add(self, file: Sealed, places: dict[int, int], pinned: bool) -> None:
        shard = Shard(file, places, len(places), pinned)
        for client in places:
            if older := self._shard_of.get(client):
                del older.places[client]
            self._shard_of[client] = shard
        self._shards.append(shard)

    def _remove(self, shards: list[Shard]) -> None:
        leaving = set(shards)
        self._shards = [shard for shard in self._shards if shard not in leaving]
        for shard in leaving:
            if not shard.pinned:
                (self.folder / shard.file.name).unlink(missing_ok=True)


def _places(clients: list[int]) -> dict[int, int]:
    return dict(zip(clients, range(len(clients), 0, -1), strict=True))


def _batched(clients: list[int], size: int) -> Iterator[list[int]]:
    return (clients[start : start + size] for start in range(0, len(clients), size))
