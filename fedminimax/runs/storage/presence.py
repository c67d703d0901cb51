"""The file in which a coordinator says who is connected. It holds nothing that a study needs."""

import json
import time
from pathlib import Path
from typing import Any

FILE, FORMAT = ".fedminimax-sites.json", 1
SECONDS_BETWEEN_BEATS, SECONDS_OF_SILENCE = 1, 30


def presence_in(folder: Path) -> dict[str, Any]:
    """Empty unless a coordinator has served there. One that was killed shows by its silence."""
    try:
        found = json.loads((folder / FILE).read_bytes())
        found["serving"] &= time.time() < found["time"] + SECONDS_OF_SILENCE
        return found if found["format"] == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
