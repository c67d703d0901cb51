"""A run's model files, and which of them the run stands for."""

import json
from contextlib import suppress
from pathlib import Path

LAST, BEST = "model.safetensors", "best.safetensors"
# Each client's own weights, and how they do beside the shared model.
PERSONAL, PERSONAL_FIGURES = "personal.safetensors", "personal.csv"
# What the sites of a finished study make their own models from.
FOR_SITES = "for-sites.safetensors"


def model_of(run: Path) -> Path:
    """The one that its status names, and otherwise the last."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((run / "status.json").read_bytes())["model"] == BEST:
            return run / BEST
    return run / LAST
