"""TensorBoard events."""

import io
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.image import imread
from torch.utils.tensorboard import SummaryWriter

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

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        # Indented, the settings are a code block to TensorBoard's Markdown, whatever they hold.
        self._writer.add_text("settings", textwrap.indent(stored.as_toml(settings), "    "), 0)

    def add_scalars(self, round: int, scalars: Mapping[str, float]) -> None:
        for name, value in scalars.items():
            if name != "round":
                self._writer.add_scalar(_tag(name), value, round)
        self._writer.flush()

    def add_picture(self, name: str, round: int, png: bytes) -> None:
        self._writer.add_image(name, imread(io.BytesIO(png))[..., :3], round, dataformats="HWC")

    def add_outcome(self, settings: Mapping[str, Any], metrics: Mapping[str, float], round: int) -> None:
        """A line for the HParams table, which compares runs."""
        plain = {name: value if isinstance(value, int | float) else str(value) for name, value in settings.items()}
        final = {f"final/{name}": value for name, value in metrics.items()}
        self._writer.add_hparams(plain, final, run_name=".", global_step=round)

    def close(self) -> None:
        self._writer.close()


def _tag(name: str) -> str:
    return TAGS.get(name, f"test/{name}")
