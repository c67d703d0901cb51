"""A sweep's runs, and the file in its folder that lists them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedminimax.config import migrations
from fedminimax.errors import InputError
from fedminimax.utils.files import write_atomically, writing_to

MANIFEST = "sweep.json"


@dataclass(frozen=True)
class Trial:
    # Within the sweep's folder. Trials with the same settings share one.
    folder: str
    # Which of the file's groups it comes from, and that group's name.
    group: int
    name: str
    task: str
    dataset: str
    algorithm: str
    compared: dict[str, Any]
    tuned: dict[str, Any]
    seed: int
    rounds: int
    # What the file says that it is judged by.
    metric: str
    target: float | None
    direction: str = ""

    def label(self, parts: Iterable[str]) -> str:
        """`parts` are those of task and dataset that it must name."""
        named = {part: getattr(self, part) for part in ("algorithm", *parts) if getattr(self, part)}
        varied = spelled(named | self.compared | self.tuned)
        return ", ".join(filter(None, [self.name, varied, f"seed {self.seed}"]))


def spelled(settings: Mapping[str, Any]) -> str:
    """Settings as a label shows them. The names of parts speak for themselves."""
    return ", ".join(
        short(value) if key in ("task", "dataset", "algorithm") else f"{key.rpartition('_args.')[2]}={short(value)}"
        for key, value in settings.items()
    )


def short(value: Any) -> str:
    if isinstance(value, list) or value == "":
        return ",".join(map(short, value)) or "none"
    if isinstance(value, dict):
        return " ".join(f"{key}={short(item)}" for key, item in value.items()) or "none"
    if isinstance(value, str):
        return Path(value).name.rpartition(".py:")[2] if Path(value).is_absolute() else value
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    return str(value).lower()


def write_manifest(folder: Path, trials: Iterable[Trial]) -> None:
    content = json.dumps({"format": format_of(folder), "trials": list(map(asdict, trials))}, indent=1)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / MANIFEST, content.encode() + b"\n")


def read_manifest(folder: Path) -> list[Trial]:
    return _read(folder / MANIFEST)[1]


def format_of(folder: Path) -> int:
    """Return the format with which the sweep in this folder began, or the latest if none has."""
    return _read(folder / MANIFEST)[0] if (folder / MANIFEST).exists() else migrations.SWEEP_MANIFEST.number


def _read(path: Path) -> tuple[int, list[Trial]]:
    try:
        manifest = json.loads(path.read_bytes())
        migrations.SWEEP_MANIFEST.check(manifest["format"], path)
        return manifest["format"], [Trial(**trial) for trial in manifest["trials"]]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or is not a sweep's. Remove it, and run the sweep again.") from None
