"""What a run has logged, read back from its folder. Importable without torch."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedminimax.config import migrations
from fedminimax.errors import InputError
from fedminimax.runs.storage.resume import status_of, stored_settings

# The format of report.json.
FORMAT = 1
COSTS = ("round", "seconds", "bytes_up", "bytes_down", "gradients")
COLLAPSE = "training has collapsed"
# The states of a run that has played its last round.
ENDED = ("finished", "collapsed")


@dataclass(frozen=True)
class Run:
    folder: Path
    status: dict[str, Any]
    settings: dict[str, Any]
    # The columns of metrics.csv, and `bytes` for both ways together. A run that has not begun has none.
    columns: dict[str, list[float]]

    @classmethod
    def read(cls, folder: Path, rounds: int = 0) -> Self:
        """A run that finished with fewer than these `rounds` is yet to be extended."""
        status = migrations.STATUS.read(status_of(folder), folder)
        if status.get("state") in ENDED and status.get("rounds", rounds) < rounds:
            status["state"] = "interrupted"
        return cls(folder, status, stored_settings(folder), _columns(folder / "metrics.csv"))

    @property
    def condition(self) -> str:
        """`finished`, `collapsed` (at its end or on the way there), `diverged` or `unfinished`."""
        state = self.status.get("state")
        if state in ENDED and self.columns:
            return "collapsed" if any(each.startswith(COLLAPSE) for each in self.warnings) else state
        return "diverged" if state == "diverged" else "unfinished"

    @property
    def has_finished(self) -> bool:
        return self.condition in ("finished", "collapsed")

    @property
    def warnings(self) -> list[str]:
        return self.status.get("warnings", [])

    @property
    def metrics(self) -> list[str]:
        """The names of the metrics, with the task's own first."""
        names = [name for name in self.columns if name not in (*COSTS, "bytes") and not name.startswith("val_")]
        return names[1:] + names[:1]  # train_loss

    @property
    def main_metric(self) -> str:
        return self.metrics[0]

    def judging_column(self, metric: str) -> str:
        """The column by which to choose. A task that holds no rows out, such as `saddle`, has only the metric."""
        is_held_out = "validation_share" in self.settings and metric != "train_loss"
        return f"val_{metric.removeprefix('test_')}" if is_held_out else metric

    def final(self, column: str) -> float:
        return self.columns[column][-1] if column in self.columns else math.nan


def _columns(path: Path) -> dict[str, list[float]]:
    damaged = InputError(f"{path} is not as the run wrote it. Restore it, or remove it and resume the run.")
    try:
        columns = _read_columns(path)
    except (OSError, ValueError, csv.Error):
        raise damaged from None
    if not columns:
        return {}
    if not {*COSTS, "train_loss"} < columns.keys():
        raise damaged
    return columns | {"bytes": [up + down for up, down in zip(columns["bytes_up"], columns["bytes_down"], strict=True)]}


def _read_columns(path: Path) -> dict[str, list[float]]:
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    lines = [line for line in csv.reader(text.splitlines()) if line]
    rows = lines[1:]
    if rows and not text.endswith("\n") and status_of(path.parent).get("state") != "finished":
        rows.pop()  # It is being written, or its run was killed.
    if not rows:
        return {}
    columns = zip(*rows, strict=True)
    return {name: list(map(float, cells)) for name, cells in zip(lines[0], columns, strict=True)}
