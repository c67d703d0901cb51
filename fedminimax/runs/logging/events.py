"""TensorBoard events."""

import io
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from fedminimax.config import stored
from fedminimax.runs.storage.contents import EVENTS
from fedminimax.tasks.task import LOGGED
from fedminimax.utils.outputs import named

# TensorBoard orders its charts and the metrics of HParams by tag, so the task's metric is repeated under this one.
HEADLINE = "0_metric"
# A scalar that is not named here is one of the task's metrics, and goes under test/ or validation/.
TAGS = {
    "train_loss": "train/loss",
    "test_loss": "test/loss",
    **{name: f"train/{name}" for name in ("dual_loss", "field_norm", "update_norm", "client_drift")},
    **{name: f"rates/{name}" for name in ("primal_lr", "dual_lr", "undone_rounds")},
    **{name: f"cost/{name}" for name in ("seconds", "bytes_up", "bytes_down", "gradients")},
    **{name: f"threats/{name}" for name in ("dropped_replies", "accepted_share", "false_positives", "false_negatives")},
    "epsilon": "threats/epsilon",
}


class Board:
    """Writes each event at once. `SummaryWriter`'s thread would hide a full disk, and what a checkpoint covers."""

    def __init__(self, folder: Path, first_round: int, kept: Mapping[str, int]) -> None:
        """Of the earlier event files only the `kept` stay, cut back to the sizes that they had at the checkpoint."""
        earlier = named(folder, EVENTS)
        for path in earlier:
            if path.name not in kept:
                path.unlink()
            elif path.stat().st_size > kept[path.name]:
                with path.open("r+b") as file:
                    file.truncate(kept[path.name])
        # TensorBoard reads the files in the order of their names, and clocks differ between nodes.
        stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in earlier)])
        self._earlier_sizes = {path.name: path.stat().st_size for path in earlier if path.name in kept}
        self._file = (folder / f"events.out.tfevents.{stamp}.fedminimax").open("wb")
        self._records = RecordWriter(self._file)
        self._add(0, file_version="brain.Event:2")
        # A TensorBoard that is already open has read the rounds that were cut.
        self._add(first_round, session_log=SessionLog(status=SessionLog.START))

    def sizes(self) -> dict[str, int]:
        return self._earlier_sizes | {Path(self._file.name).name: self._file.tell()}

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        """Without an experiment summary, HParams takes its columns from all runs, and shows first those that vary."""
        self.add_text("settings", stored.as_toml(settings))
        columns: dict[str, float | str] = {}
        for name, value in settings.items():
            if isinstance(value, Mapping):
                columns |= {f"{name}.{argument}": _cell(each) for argument, each in value.items()}
            else:
                columns[name] = _cell(value)
        # With an empty trial_id, each run is a row of its own under its folder's name.
        self._add(0, summary=hparams_pb(columns, trial_id=""))

    def add_text(self, name: str, text: str) -> None:
        # Indented, the text is a code block to TensorBoard's Markdown, whatever it holds.
        self._add(0, summary=summary.text(name, textwrap.indent(text, "    ")))

    def add_scalars(self, round: int, scalars: Mapping[str, float], metric: str) -> None:
        """`metric` names the scalar by which the task is judged."""
        for name, value in scalars.items():
            if name in (metric, f"val_{metric}"):
                self._add(round, summary=summary.scalar(f"{HEADLINE}/{name}", value))
            if name != "round":
                self._add(round, summary=summary.scalar(_tag(name), value))

    def add_study(self, round: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=f"study/{name}", simple_value=value) for name, value in scalars.items()]
        self._add(round, summary=Summary(value=values))

    def add_picture(self, name: str, round: int, png: bytes) -> None:
        width, height = Image.open(io.BytesIO(png)).size
        image = Summary.Image(height=height, width=width, encoded_image_string=png)
        self._add(round, summary=Summary(value=[Summary.Value(tag=name, image=image)]))

    def close(self) -> None:
        self._records.close()

    def _add(self, round: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=round, **content).SerializeToString())
        self._records.flush()


def _cell(value: Any) -> float | str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, int | float) else str(value)


def _tag(name: str) -> str:
    if name.startswith(LOGGED):
        return name
    return TAGS.get(name) or (f"validation/{name.removeprefix('val_')}" if name.startswith("val_") else f"test/{name}")
