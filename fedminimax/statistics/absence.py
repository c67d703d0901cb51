"""The sites that some figures lack. Figures that lack different sites are of different rows, and do not compare."""

from bisect import bisect_right
from collections.abc import Mapping

# The names of the sites that gave no answer, by the kind of question. A kind that all have answered is left out.
Absent = Mapping[str, list[str]]

HELD_OUT, TRAINING_ROWS, OWN_MODELS = "held_out", "training", "own_models"
WHAT_LACKS_THEM = {
    HELD_OUT: "the test and validation figures",
    TRAINING_ROWS: "the figures of the training rows",
    OWN_MODELS: "the figures of the sites' own models",
}
# Earlier releases did not record who had answered.
UNRECORDED: Absent = {"unrecorded": []}


def describe_absent(absent: Absent) -> str:
    """Return a clause that names every absent site, or nothing."""
    kinds = (kind for kind in WHAT_LACKS_THEM if kind in absent)
    return "; ".join(f"{WHAT_LACKS_THEM[kind]} lack {', '.join(absent[kind])}" for kind in kinds)


class Attendance:
    """Which sites each of a run's evaluations lacks."""

    def __init__(self, changes: list[tuple[int, Absent]]) -> None:
        # Each round from which other sites were absent than before. It stays empty while none ever is.
        self.changes = changes

    def note(self, round: int, absent: Absent) -> None:
        if absent != self.absent_in(round):
            self.changes.append((round, absent))

    def absent_in(self, round: int) -> Absent:
        passed = bisect_right(self.changes, round, key=lambda change: change[0])
        return self.changes[passed - 1][1] if passed else {}

    def are_alike(self, round: int, other: int) -> bool:
        return self.absent_in(round) == self.absent_in(other)

    @property
    def has_changed(self) -> bool:
        return any(round > 0 for round, _ in self.changes)
