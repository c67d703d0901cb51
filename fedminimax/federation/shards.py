"""Clients' rows on disk. A shard is a safetensors file that never changes, so a checkpoint need only name it."""

import json
import struct
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from fedminimax.files import Sealed, write_sealed

HEADER_LENGTH = struct.Struct("<Q")
DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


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
