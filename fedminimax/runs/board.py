"""TensorBoard events."""

import io
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.image import imread
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from fedminimax.config import stored

# A scalar that is not named here is one of the task's metrics, and goes under test/.
TAGS = {
    "train_loss": "train/loss",
    "test_loss": "test/loss",
    **{name: f"train/{name}" for name in ("field_norm", "update_norm", "client_drift")},
    **{name: f"rates/{name}" for name in ("primal_lr", "dual_lr")},
    **{name: f"cost/{name}" for name in ("seconds", "bytes_up", "bytes_down", "gradients")},
}


class Board:
    def __init__(self, folder: Path) -> None:
        self._writer = SummaryWriter(str(folder), purge_step=0)

    def add_settings(self, settings: Mapping[str, Any], metrics: Iterable[str]) -> None:
        # Indented, the settings are a code block to TensorBoard's Markdown, whatever they hold.
        self._writer.add_text("settings", textwrap.indent(stored.as_toml(settings), "    "), 0)
        # The HParams table compares runs. `add_hparams` would start a second event file for it.
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        for summary in hparams(plain, dict.fromkeys(map(_tag, metrics), 0)):
            self._writer._get_file_writer().add_summary(summary, 0)

    def add_scalars(self, round: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if name != "round":
                self._writer.add_scalar(_tag(name), value, round)
        self._writer.flush()

    def add_picture(self, name: str, round: int, png: bytes) -> None:
        self._writer.add_image(name, imread(io.BytesIO(png))[..., :3], round, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


def _tag(name: str) -> str:
    return TAGS.get(name, f"test/{name}")
