"""TensorBoard events."""

import io
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from fedminimax.config import stored

# A scalar that is not named here is one of the task's metrics, and goes under test/.
TAGS = {
    "train_loss": "train/loss",
    "test_loss": "test/loss",
    **{name: f"train/{name}" for name in ("dual_loss", "field_norm", "update_norm", "client_drift")},
    **{name: f"rates/{name}" for name in ("primal_lr", "dual_lr")},
    **{name: f"cost/{name}" for name in ("seconds", "bytes_up", "bytes_down", "gradients")},
}


class Board:
    def __init__(self, folder: Path) -> None:
        self._writer = SummaryWriter(str(folder), purge_step=0)

    def add_settings(self, settings: Mapping[str, Any], metrics: Iterable[str]) -> None:
        self.add_text("settings", stored.as_toml(settings))
        # The HParams table compares runs. `add_hparams` would start a second event file for it.
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        for summary in hparams(plain, dict.fromkeys(map(_tag, metrics), 0)):
            self._writer._get_file_writer().add_summary(summary, 0)

    def add_text(self, name: str, text: str) -> None:
        # Indented, the text is a code block to TensorBoard's Markdown, whatever it holds.
        self._writer.add_text(name, textwrap.indent(text, "    "), 0)

    def add_scalars(self, round: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if name != "round":
                self._writer.add_scalar(_tag(name), value, round)
        self._writer.flush()

    def add_picture(self, name: str, round: int, png: bytes) -> None:
        self._writer.add_image(name, np.asarray(Image.open(io.BytesIO(png)).convert("RGB")), round, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


def _tag(name: str) -> str:
    return TAGS.get(name, f"test/{name}")
