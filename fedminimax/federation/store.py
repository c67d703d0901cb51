"""The clients' state between rounds."""

import tempfile
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from fedminimax.errors import InputError


class ClientStore:
    """A row for each client that has been visited; the others read as zeros.

    Rows past `memory_bytes` go to a nameless file, which the system removes however the process ends. Clients are
    drawn uniformly, so no row is more worth keeping in memory than another.
    """

    def __init__(self, blank: Tensor, memory_bytes: int) -> None:
        self.blank = blank
        self.spill_folder: Path | None = None
        # The round in which each stored row was last written.
        self.rounds: dict[int, int] = {}
        self._capacity = memory_bytes // max(1, blank.nbytes)
        self._staged: dict[int, Tensor] = {}
        self._in_memory: dict[int, Tensor] = {}
        self._offsets: dict[int, int] = {}
        self._file: IO[bytes] | None = None

    def read(self, client: int) -> Tensor:
        if client in self._staged:
            return self._staged[client]
        if client in self._offsets:
            return self._read_spilled(client)
        return self._in_memory.get(client, self.blank)

    def stage(self, client: int, row: Tensor) -> None:
        self._staged[client] = row

    def unstage(self, client: int) -> Tensor:
        return self._staged.pop(client)

    def commit(self, round: int) -> None:
        for client, row in self._staged.items():
            if client in self._in_memory:
                self._in_memory[client].copy_(row)
            elif len(self._in_memory) < self._capacity:
                self._in_memory[client] = row.clone()  # A view would keep its whole group alive.
            else:
                self._spill(client, row)
            self.rounds[client] = round
        self._staged.clear()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _spill(self, client: int, row: Tensor) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self.spill_folder)  # noqa: SIM115
            self._file.seek(self._offsets.setdefault(client, len(self._offsets) * self.blank.nbytes))
            self._file.write(row.cpu().contiguous().view(torch.uint8).numpy().data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot write client state to {self.spill_folder or tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, choose another --out, or raise --client-memory."
            ) from None

    def _read_spilled(self, client: int) -> Tensor:
        assert self._file is not None
        self._file.seek(self._offsets[client])
        row = torch.frombuffer(bytearray(self._file.read(self.blank.nbytes)), dtype=self.blank.dtype)
        return row.view_as(self.blank).to(self.blank.device)
