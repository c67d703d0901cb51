"""The ε that a site's data has spent in all its studies. The ε of studies add up, whatever their mechanisms."""

import hashlib
import math
from pathlib import Path

from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.site.keys import keep_state, read_state


class DataAccount:
    """Data is the same if it lies at the same path, or is a file with the same bytes."""

    def __init__(self, state_dir: Path, dataset: str, entry: str, limit: float) -> None:
        """`entry` names this study's own record."""
        self._path, self._limit = state_dir / "accounts" / f"{entry}.json", limit
        path = Path(dataset)
        self._marks = [str(path.resolve()) if path.exists() else dataset]
        if path.is_file():
            with path.open("rb") as file:
                self._marks.append(hashlib.file_digest(file, "sha256").hexdigest())

    def check(self, epsilon: float) -> None:
        """Refuse if this study may not spend so much."""
        records = (read_state(path) for path in self._path.parent.glob("*.json") if path != self._path)
        elsewhere = math.fsum(record["epsilon"] for record in records if {*record["data"]} & {*self._marks})
        if elsewhere + epsilon > self._limit:
            needed = math.ceil(100 * (elsewhere + epsilon)) / 100
            raise RefusalError(
                f"the site's data has spent ε = {elsewhere:.3g} in other studies, and this one would take it past "
                f"{self._limit:g}. To allow it, give join --total-epsilon {needed:g}."
            )

    def charge(self, epsilon: float, delta: float) -> None:
        """Before anything that costs it leaves. `epsilon` is all that this study has then spent."""
        self.check(epsilon)
        if not (self._path.exists() and read_state(self._path)["epsilon"] >= epsilon):
            keep_state(self._path, {"data": self._marks, "epsilon": epsilon, "delta": delta})
