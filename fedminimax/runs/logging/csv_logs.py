"""metrics.csv, which has a row for every evaluation, and study.csv, which has a row of diagnostics for every round."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fedminimax.runs.logging.recorder import Row
from fedminimax.runs.storage.folder import RunFolder

METRICS = "metrics.csv"


class MetricsLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / METRICS
        self._rows: list[Row] = []
        self._columns: dict[str, None] = {}
        self._size = 0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        is_as_left = self._size and self._path.exists() and self._path.stat().st_size == self._size
        if is_as_left and row.keys() <= self._columns.keys():
            with self._path.open("ab") as file:
                self._size += file.write(self._line_of(row))
        else:  # It is the first row, it has a new column, or someone has edited or removed the file.
            self.rewrite(self._rows)

    def rewrite(self, rows: list[Row]) -> None:
        self._columns = dict.fromkeys(name for row in rows for name in row)
        content = b"".join([_line(self._columns), *map(self._line_of, rows)])
        self._folder.write(METRICS, content)
        self._rows, self._size = list(rows), len(content)

    def _line_of(self, row: Row) -> bytes:
        return _line(row.get(name, math.nan) for name in self._columns)


def _line(cells: Iterable[Any]) -> bytes:
    return (",".join(map(str, cells)) + "\n").encode()


DIAGNOSTICS = "study.csv"


class DiagnosticsLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / DIAGNOSTICS
        self._has_header = False

    def add(self, row: Mapping[str, float]) -> None:
        if not (self._has_header and self._path.exists()):
            self._folder.write(DIAGNOSTICS, ",".join(row).encode() + b"\n")
            self._has_header = True
        with self._path.open("a") as file:
            print(
                *(f"{value:.7g}" if isinstance(value, float) else value for value in row.values()), sep=",", file=file
            )

    def rewind(self, round: int) -> None:
        """Take back the rows after `round`, and one that a kill left unfinished."""
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._folder.owns(DIAGNOSTICS) else []
        if lines:
            kept = [line for line in lines[1:] if (first := line.partition(b",")[0]).isdigit() and int(first) <= round]
            self._folder.write(DIAGNOSTICS, b"\n".join([lines[0], *kept, b""]))
            self._has_header = True
