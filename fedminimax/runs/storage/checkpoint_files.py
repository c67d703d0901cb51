"""A checkpoint on disk.

    round-N.json            the manifest: the state's numbers, and the size and checksum of every file that it needs
    server-N.safetensors    the state's tensors
    metrics-*.jsonl         the rows of metrics, to which each checkpoint adds
    clients-*.safetensors   shards of the client store, which successive checkpoints share

The manifest is written last and atomically. Until it is there, the checkpoint does not exist.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
from torch import Tensor

from fedminimax.config import migrations
from fedminimax.runs.storage.contents import CHECKPOINT_FILES, CHECKPOINT_MANIFESTS
from fedminimax.utils.files import Sealed, make_durable, write_atomically
from fedminimax.utils.outputs import named

KEPT = 2
METRICS_FILES = ("metrics-a.jsonl", "metrics-b.jsonl")
# Stands in the manifest for a tensor, and holds its name in the server's file.
TENSOR = "$tensor"

Tree = dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    round: int
    # What must be the same for a run to go on from here.
    identity: Tree
    state: Tree
    server: Sealed
    shards: list[Sealed]
    # The start of a file, which later checkpoints make longer.
    metrics: Sealed | None = None

    @classmethod
    def of(cls, fields: Tree) -> Self:
        files: Tree = {"server": Sealed(*fields["server"]), "shards": [Sealed(*shard) for shard in fields["shards"]]}
        files["metrics"] = fields["metrics"] and Sealed(*fields["metrics"])
        return cls(**fields | files)

    @property
    def files(self) -> list[Sealed]:
        return [self.server, *self.shards]

    @property
    def names(self) -> list[str]:
        return [file.name for file in (*self.files, self.metrics) if file]

    def write(self, folder: Path) -> None:
        content = {"format": migrations.CHECKPOINT.number, **vars(self)}
        make_durable(folder)
        text = json.dumps(content | {"crc32": _checksum(content)})
        write_atomically(folder / f"round-{self.round:06}.json", text.encode(), locked=True)
        make_durable(folder)


def manifests(folder: Path) -> list[Path]:
    """Newest first."""
    return sorted(named(folder, CHECKPOINT_MANIFESTS), key=lambda path: (len(path.name), path.name), reverse=True)


def read_manifest(path: Path) -> Manifest | None:
    """None if it is damaged."""
    try:
        content = json.loads(path.read_bytes())
        if content.pop("crc32") != _checksum(content):
            return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    manifest = Manifest.of(migrations.CHECKPOINT.read(content, path))
    return manifest if all(Path(name).name == name for name in manifest.names) else None


def newest_state(run: Path) -> Tree | None:
    """The state in a run's newest readable checkpoint, without the clients' and the metrics."""
    folder = run / "checkpoint"
    for manifest in map(read_manifest, manifests(folder)):
        if manifest and manifest.server.is_whole_in(folder):
            state = unpacked(manifest.state, (folder / manifest.server.name).read_bytes(), torch.device("cpu"))
            return state | {"settings": manifest.identity["settings"]}
    return None


def prune(folder: Path, kept: list[Path]) -> None:
    """Remove all our files but those of the `kept` manifests. Manifests go first, so none is left without its files."""
    needed = {path.name for path in kept}
    needed |= {name for manifest in map(read_manifest, kept) if manifest for name in manifest.names}
    for pattern in CHECKPOINT_FILES:
        for path in named(folder, pattern):
            if path.name not in needed:
                path.unlink(missing_ok=True)
    with suppress(OSError):  # Unless it is empty.
        folder.rmdir()


def packed(state: Tree) -> tuple[Tree, bytes]:
    """Nested dictionaries, as JSON and the bytes of a safetensors file. A tensor that appears twice is stored once."""
    names: dict[int, str] = {}
    tensors: dict[str, Tensor] = {}

    def pack(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: pack(item, f"{path}/{key}") for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        if names.setdefault(id(value), path) == path:
            tensors[path] = value.detach().to("cpu", copy=True).contiguous()
        return {TENSOR: names[id(value)]}

    return pack(state, ""), safetensors.torch.save(tensors)


def unpacked(state: Tree, content: bytes, device: torch.device) -> Tree:
    tensors = {name: tensor.to(device, copy=True) for name, tensor in safetensors.torch.load(content).items()}

    def unpack(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return tensors[value[TENSOR]] if TENSOR in value else {key: unpack(item) for key, item in value.items()}

    return unpack(state)


def _checksum(content: Tree) -> int:
    return zlib.crc32(json.dumps(content).encode())


class Mark(NamedTuple):
    """How far a file has been written."""

    file: Sealed
    rows: int

    @classmethod
    def start_of(cls, name: str) -> "Mark":
        return cls(Sealed(name, 0, 0), 0)


class History:
    """The rows of metrics. A save appends the new ones, and its manifest seals the file so far.

    metrics.csv cannot serve, since users edit it. Saves take turns between two files, so that one damaged file never
    costs both of the checkpoints that are kept.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next, self._last = map(Mark.start_of, METRICS_FILES)

    def save(self, rows: Sequence[Mapping[str, float]]) -> Sealed:
        """`rows` are all of the run's so far."""
        mark = self._next
        with (self._folder / mark.file.name).open("ab") as file:
            if file.tell() < mark.file.size:  # Someone has removed it.
                mark = Mark.start_of(mark.file.name)
            name, size, crc32 = mark.file
            lines = "".join(json.dumps(row) + "\n" for row in rows[mark.rows :]).encode()
            file.truncate(size)  # A save that was killed may have left more.
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        self._next, self._last = self._last, Mark(Sealed(name, size + len(lines), zlib.crc32(lines, crc32)), len(rows))
        return self._last.file

    def is_whole(self, file: Sealed) -> bool:
        try:
            content = self._content(file)
        except OSError:
            return False
        return (len(content), zlib.crc32(content)) == (file.size, file.crc32)

    def restore(self, file: Sealed) -> list[dict[str, float]]:
        rows = [json.loads(line) for line in self._content(file).splitlines()]
        other = next(name for name in METRICS_FILES if name != file.name)
        self._next, self._last = Mark.start_of(other), Mark(file, len(rows))
        return rows

    def _content(self, file: Sealed) -> bytes:
        return (self._folder / file.name).read_bytes()[: file.size]
