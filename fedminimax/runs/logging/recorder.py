"""Where a run's events go, and how long its phases take. Only rank 0 writes or talks."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from fedminimax.data import Partition
from fedminimax.runs.logging.headline import headline_of
from fedminimax.statistics.statistic import HeldOut
from fedminimax.statistics.sums import Sums
from fedminimax.tasks import Evaluation, Task

Row = dict[str, float]


class Opening(NamedTuple):
    settings: Mapping[str, Any]
    task: Task
    partition: Partition
    description: str
    warnings: list[str]
    # Where a resumed run stands: its round, its rows of metrics.csv, and the recorder's own state.
    round: int
    rows: list[Row]
    saved: Mapping[str, Any]
    best_round: int | None = None


class Ending(NamedTuple):
    state: str  # as in status.json
    # Why the run ended before its last round, or how it collapsed.
    reason: str
    best_round: int | None = None
    report: Mapping[str, Any] = {}
    # The metrics of the model that the run delivers, its file and its round.
    metrics: Mapping[str, float] = {}
    model: str | None = None
    model_round: int | None = None
    # A sentence, if that model is no better than knowing nothing, or is behind a linear one. What to try follows it.
    shortfall: str = ""
    # As in `Inspection`.
    private_images: Tensor | None = None
    private_arrays: tuple[Tensor, Tensor] | None = None
    # Whether the clients have models of their own, which go with the last shared one.
    is_personalised: bool = False
    # The sites that `metrics` lack, and whether some evaluations lacked other sites than the rest.
    absent: Mapping[str, list[str]] = {}
    have_sites_changed: bool = False
    # What else the user should know of a run that has no shortfall.
    note: str = ""

    @property
    def headline(self) -> Row:
        return headline_of(self.metrics, self.report)


class Recorder:
    """An observer of the training loop. This one records nothing, and a subclass takes the events that it needs."""

    def begin(self, opening: Opening) -> None: ...

    def round_done(self, round: int, study: Row) -> None:
        """`study` is a row of study.csv, or empty."""

    def evaluated(self, row: Row, extras: Row, evaluation: Evaluation) -> None:
        """`row` is a row of metrics.csv, and `extras` are for TensorBoard alone."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def saved(self) -> None:
        """There is now a checkpoint of the last round."""

    def save_model(self, name: str, task: Task, facts: dict[str, Any]) -> None: ...

    def write(self, name: str, content: bytes) -> None:
        """Write a further file that comes from the exact rows. Under --dp it goes to the run's private part."""

    def share(self, task: Task, model: str, exact: HeldOut, sums: Sums | None, costs: Row) -> None:
        """A private run has finished with the task's model, whose digest is `model`.

        The `sums` are those of the `exact` held-out rows that may be released, once they have their noise.
        """

    def keeps_report(self) -> bool:
        """Whether the report of an earlier launch stands, since the run has not gone on."""
        return False

    def end(self, ending: Ending) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Recorders(Recorder):
    """Passes each event to several recorders. The first begins first and ends last, as nested blocks do.

    A checkpoint has each one's state under its name. Only rank 0 has any recorders.
    """

    def __init__(self, recorders: Mapping[str, Recorder]) -> None:
        self._named = dict(recorders)
        self._all = list(recorders.values())

    def begin(self, opening: Opening) -> None:
        for name, recorder in self._named.items():
            recorder.begin(opening._replace(saved=opening.saved.get(name, {})))

    def round_done(self, round: int, study: Row) -> None:
        for recorder in self._all:
            recorder.round_done(round, study)

    def evaluated(self, row: Row, extras: Row, evaluation: Evaluation) -> None:
        for recorder in self._all:
            recorder.evaluated(row, extras, evaluation)

    def state_dict(self) -> dict[str, Any]:
        return {name: recorder.state_dict() for name, recorder in self._named.items()}

    def saved(self) -> None:
        for recorder in self._all:
            recorder.saved()

    def save_model(self, name: str, task: Task, facts: dict[str, Any]) -> None:
        for recorder in self._all:
            recorder.save_model(name, task, facts)

    def write(self, name: str, content: bytes) -> None:
        for recorder in self._all:
            recorder.write(name, content)

    def share(self, task: Task, model: str, exact: HeldOut, sums: Sums | None, costs: Row) -> None:
        for recorder in self._all:
            recorder.share(task, model, exact, sums, costs)

    def keeps_report(self) -> bool:
        return any(recorder.keeps_report() for recorder in self._all)

    def end(self, ending: Ending) -> None:
        for recorder in reversed(self._all):
            recorder.end(ending)

    def fail(self, error: BaseException) -> None:
        for recorder in reversed(self._all):
            recorder.fail(error)


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("setup", "training", "evaluation", "logging", "checkpoints"), 0.0)

    def add(self, earlier: Mapping[str, float]) -> None:
        self.seconds = {phase: seconds + earlier.get(phase, 0) for phase, seconds in self.seconds.items()}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] += time.perf_counter() - start
