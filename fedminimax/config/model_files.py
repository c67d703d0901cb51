"""A run's model files, and its status, which says which of them it delivers."""

import json
from pathlib import Path
from typing import Any

LAST, BEST = "model.safetensors", "best.safetensors"
# Each client's own weights, and how they do beside the shared model.
PERSONAL, PERSONAL_FIGURES = "personal.safetensors", "personal.csv"
# A site's own calibration and threshold for the shared model.
OWN_THRESHOLD = "own-threshold.json"
# What the sites of a finished study make their own models from.
FOR_SITES = "for-sites.safetensors"


def read_status(run: Path) -> dict[str, Any]:
    """Return what the folder's status.json holds, or nothing if that is missing, damaged or another program's."""
    try:
        status = json.loads((run / "status.json").read_bytes())
        return status if "fedminimax" in status["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def model_of(run: Path) -> Path:
    """Return the model file that the run's status names, and otherwise its last."""
    return run / (BEST if read_status(run).get("model") == BEST else LAST)
