"""metrics.csv, which has a row for every evaluation."""

from collections.abc import Iterable
from typing import Any

from fedminimax.runs.folder import RunFolder
from fedminimax.runs.recorder import Row

NAME = "metrics.csv"


class MetricsLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / NAME
        self._rows: list[Row] = []
        self._size = 0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        if self._size and self._path.exists() and self._path.stat().st_size == self._size:
            with self._path.open("ab") as file:
                self._size += file.write(_line(row.values()))
        else:  # It is the first row, or someone has edited or removed the file.
            self.rewrite(self._rows)

    def rewrite(self, rows: list[Row]) -> None:
        content = b"".join(map(_line, [rows[0], *(row.values() for row in rows)]))
        self._folder.write(NAME, content)
        self._rows, self._size = list(rows), len(content)


def _line(cells: Iterable[Any]) -> bytes:
    return (",".join(map(str, cells)) + "\n").encode()
