"""Where a run's events go. Only rank 0 writes or talks."""

from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fedminimax.communication import Communicator
from fedminimax.config import Config
from fedminimax.data import Partition
from fedminimax.federation.engine import Engine
from fedminimax.runs.stopwatch import Stopwatch
from fedminimax.tasks import Evaluation, Task


class Recorder:
    """Records nothing, as every rank but the first does. `FolderRecorder` is the first rank's."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None: ...

    def begin(self, settings: Mapping[str, Any], engine: Engine, partition: Partition, warnings: list[str]) -> None: ...

    def round_done(self, round: int) -> None: ...

    def evaluated(self, row: Mapping[str, float], extras: Mapping[str, float], evaluation: Evaluation) -> None:
        """`row` is a row of metrics.csv, and `extras` are for TensorBoard alone."""

    def save_model(self, task: Task) -> None: ...


def open_recorder(config: Config, communicator: Communicator, stopwatch: Stopwatch) -> Recorder:
    recorder = None
    with communicator.failing_together():
        if communicator.is_leader:
            # The other ranks need not import matplotlib and TensorBoard.
            from fedminimax.runs.folder_recorder import FolderRecorder

            recorder = FolderRecorder(config, communicator.world_size, stopwatch)
    path = communicator.gather_json(recorder and str(recorder.path))[0]
    return recorder or Recorder(Path(path))
