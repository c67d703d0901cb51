"""Settings as a TOML file."""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedminimax.config import migrations, values
from fedminimax.config.catalog import normalised
from fedminimax.config.user_code import Reference
from fedminimax.errors import InputError, suggestion


class WrittenFloat(float):
    """Keeps its digits, for a setting that must tell 2.0 from 2.000."""

    def __init__(self, digits: str) -> None:
        self._digits = digits

    def __str__(self) -> str:
        return self._digits


def read(path: Path, known: Collection[str]) -> dict[str, Any]:
    if not (table := parse(Path(values.path(path)))):
        raise InputError(f'{path} is empty. Write lines such as algorithm = "CODASCA", or leave the file out.')
    migrations.CONFIG.check(version := table.pop("format", migrations.CONFIG.number), path)
    settings: dict[str, Any] = {}
    for key, value in table.items():
        name = normalised(key)
        if name not in known:
            hint = " Put settings at the top level, not in a table." if isinstance(value, dict) else ""
            hint = hint or suggestion(name, known) or " `fedminimax --help` lists them."
            raise InputError(f"{path}: unknown setting {key!r}.{hint}")
        if name in settings:
            raise InputError(f"{path} sets {name} twice. Remove one.")
        settings[name] = value
    return migrations.CONFIG.upgrade(settings, version)


def of_run(folder: Path, known: Collection[str]) -> dict[str, Any]:
    """Return the settings of the run in this folder, or none if it holds no run."""
    is_run = all((folder / name).is_file() for name in ("config.toml", "status.json"))
    return read(folder / "config.toml", known) if is_run else {}


def parse(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    try:
        text = content.decode(json.detect_encoding(content))  # Windows editors and shells write UTF-16, or a mark.
        return tomllib.loads(text, parse_float=WrittenFloat)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        example = "data-dir = 'C:\\data', in single quotes" if b"\\" in content else 'algorithm = "CODASCA"'
        # Escaped, the line shows its curly quotes and no-break spaces.
        place = re.search(r"at line (\d+)", str(error))
        line = " The line is " + ascii(text.split("\n")[int(place[1]) - 1][:80]) + "." if place else ""
        raise InputError(f"{path} is not TOML: {error}.{line} Write lines such as {example}.") from None


def as_toml(settings: Mapping[str, Any]) -> str:
    return tomli_w.dumps(
        {"format": migrations.CONFIG.number} | {name: plain(value) for name, value in settings.items()}
    )


def without_folders(value: Any) -> Any:
    """Return a setting's value with each absolute path cut down to its last name."""
    if isinstance(value, list | tuple):
        return [without_folders(item) for item in value]
    return Path(value).name if Path(value).is_absolute() else value


def plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return str(Reference.to(value)) if callable(value) or isinstance(value, Reference) else value
