"""study.csv, which has a row for every round."""

from collections.abc import Mapping

from fedminimax.runs.folder import RunFolder

NAME = "study.csv"


class StudyLog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / NAME
        self._has_header = False

    def add(self, row: Mapping[str, float]) -> None:
        if not (self._has_header and self._path.exists()):
            self._folder.write(NAME, ",".join(row).encode() + b"\n")
            self._has_header = True
        with self._path.open("a") as file:
            print(
                *(f"{value:.7g}" if isinstance(value, float) else value for value in row.values()), sep=",", file=file
            )

    def rewind(self, round: int) -> None:
        """Take back the rows after `round`, and one that a kill left unfinished."""
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._folder.owns(NAME) else []
        if lines:
            kept = [line for line in lines[1:] if (first := line.partition(b",")[0]).isdigit() and int(first) <= round]
            self._folder.write(NAME, b"\n".join([lines[0], *kept, b""]))
            self._has_header = True
