"""Finding the run that a command carries on, and the settings with which it began. Importable without torch."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from fedminimax.config import Config, migrations, stored
from fedminimax.config.catalog import TABULAR
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.model_files import read_status
from fedminimax.config.privacy import PRIVATE
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, asks_for, unmet_needs
from fedminimax.config.spellings import respelt
from fedminimax.distributed.rank import Launch
from fedminimax.errors import InputError, flag
from fedminimax.runs.storage.ownership import listed_names, manifest_in
from fedminimax.utils.meter import warn
from fedminimax.utils.outputs import head

# A table's encoding notes these even where they do nothing, so the digest of a run's data depends on them.
NOTED_IN_ENCODING = ("sheet", "text_encoding")


class Amendments(NamedTuple):
    """What to lay over a command's settings. It is plain data, which the first rank finds and sends to the others."""

    given: dict[str, Any]
    # The run keeps these although its data has no use for them. They must not count as given, or it would be refused.
    idle: dict[str, Any]


def launch_of(config: Config) -> Launch:
    command = stored.as_toml({name: getattr(config, name) for name in sorted(config.given)})
    return Launch.of(f"{zlib.crc32(command.encode()):08x}")


def status_of(folder: Path) -> dict[str, Any]:
    """Return the status of the run in this folder, or nothing if it holds none."""
    status = read_status(folder)
    if status or not head(folder / "config.toml"):
        return status
    # A damaged status must not strand the checkpoints.
    manifest = manifest_in(folder)
    return {"files": listed_names(manifest)} if "status.json" in manifest else {}


def is_private_part(folder: Path) -> bool:
    return folder.name == PRIVATE and PRIVATE in status_of(folder.parent).get("files", ())


def has_begun(config: Config) -> bool:
    """Whether these settings carry a stored run on, or a part of one such as a fold."""
    if not config.out or config.overwrite:
        return False
    out = Path(config.out)
    return bool(status_of(out)) or out.name in status_of(out.parent).get("files", ())


def stored_settings(folder: Path) -> dict[str, Any]:
    found = stored.read(folder / "config.toml", SETTINGS) if (folder / "config.toml").exists() else {}
    return migrations.completed(found)


def last_status(config: Config) -> dict[str, Any]:
    """Return the status with which this job's run last stopped on a signal, or nothing."""
    folder = _marked_folder(config, launch_of(config).names)
    status = status_of(folder) if folder else {}
    return status if status.get("state") == "interrupted" else {}


def amendments_for(config: Config, launch: Launch) -> Amendments:
    """Return what makes these settings carry their run on, or else begin a new one."""
    if config.out and is_private_part(out := Path(config.out)):
        raise InputError(f"{out} is the private part of a run. Give that run's folder: --out {out.parent}.")
    own_folder = _marked_folder(config, launch.restarted)
    folder = own_folder or (Path(config.out) if config.out and not config.overwrite else None)
    if not (folder and status_of(folder)):
        return Amendments(_without_exact_statistics(config), {})
    found = stored_settings(folder)
    if config.fold and found.get("folds") and not found.get("fold"):
        raise InputError(
            f"{folder} holds a run of all the folds. To go on with them, leave --fold out. For this fold alone, give "
            f"--out {folder / f'fold-{config.fold}'}, or another --out with --folds."
        )
    # Another spelling counts as left out, since checkpoints and privacy noise go by the first.
    given = {name: getattr(config, name) for name in config.given if name in found}
    given = {name: value for name, value in given.items() if not respelt(name, found[name], value)}
    refuse_changes(folder, found, given, partly=True)
    left_out = {name: value for name, value in found.items() if name not in given or isinstance(value, dict)}
    defaults, idle = _unusable(found, config)
    left_out |= defaults
    if not migrations.depends_on_conventions(found | left_out):
        left_out.pop("conventions", None)
    return Amendments(left_out | {"out": str(folder), "overwrite": False}, idle)


def _without_exact_statistics(config: Config) -> dict[str, Any]:
    """Only a run that began with exact statistics keeps them, since its weights fit no other encoding."""
    if config.scaling != "exact":
        return {}
    warn("a new run takes --scaling standard in place of exact, whose statistics can give a single row away.")
    return {"scaling": "standard"}


def _unusable(found: Mapping[str, Any], config: Config) -> Amendments:
    """Return what takes back the settings that a run has stored, or is given, though its data cannot honour them.

    Its command may have had them when it began, so they do not keep it from going on.
    """
    defaults: dict[str, Any] = {}
    idle: dict[str, Any] = {}
    if "dataset" not in found:
        return Amendments(defaults, idle)
    dataset = config.dataset if "dataset" in config.given else found["dataset"]
    resumed = SimpleNamespace(**{**vars(config), **found, "dataset": dataset})
    for name, need in unmet_needs(resumed).items():
        is_asked = asks_for(config, name)
        if is_asked and name not in found:
            warn(f"{flag(name)} is ignored: it needs {need.what}.")
        if is_asked or (name in found and kind_of(dataset) in TABULAR):
            defaults[name] = SETTINGS[name].default
        if name in NOTED_IN_ENCODING and found.get(name) and kind_of(dataset) == "table":
            defaults[name], idle[name] = None, found[name]
    return Amendments(defaults, idle)


def refuse_changes(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any], partly: bool = False) -> None:
    """With `partly`, a table such as --model-args may leave keys out."""
    changes = []
    for name, setting in SETTINGS.items():
        if not setting.fixed or name not in new:
            continue
        was, now = (_comparable(name, table.get(name, setting.default)) for table in (old, new))
        if partly and isinstance(now, dict):
            now = was | now
        if was != now:
            changes.append(f"{flag(name)} {_shown(was)}, not {_shown(now)}")
    if changes:
        raise InputError(
            f"{folder} holds a run with {'; '.join(changes)}. To resume it, leave that out. "
            "To start afresh, choose another --out or add --overwrite."
        )


def past_the_end(folder: Path, round: int, rounds: int) -> InputError:
    return InputError(
        f"{folder} has reached round {round}, past --rounds {rounds}. "
        "Raise --rounds, choose another --out, or add --overwrite."
    )


def _marked_folder(config: Config, names: tuple[str, ...]) -> Path | None:
    if not names:
        return None
    folders = [Path(config.out)] if config.out else sorted(Path("runs").absolute().glob("*"), reverse=True)
    return next((folder for folder in folders if set(names) & set(status_of(folder).get("launch", ()))), None)


def _comparable(name: str, value: Any) -> Any:
    """Return a setting's value as it is compared. A project may move, or be mounted elsewhere on another node."""
    plain, roles = json.loads(json.dumps(stored.plain(value))), SETTINGS[name].roles
    # A checkpoint compares the contents of the rows and of the first weights, so their files may have any name.
    if (Role.ROWS in roles or name == "init") and Path(plain).is_absolute():
        return "(a file)"
    return stored.without_folders(plain) if roles & (Role.CODE | Role.WEIGHTS) else plain


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={_shown(item)}" for key, item in value.items()) or "(none)"
    if isinstance(value, list):
        return ",".join(map(_shown, value)) or "(none)"
    return str(value).lower() if isinstance(value, bool) else str(value) or "(none)"
