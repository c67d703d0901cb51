"""The folder in which a private run keeps all that its ε does not cover. The rest of the run may be shared."""

import json
import secrets
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedminimax.config import migrations
from fedminimax.config.privacy import PRIVATE
from fedminimax.distributed.rank import Launch
from fedminimax.errors import InputError
from fedminimax.privacy.mechanism import Mechanism
from fedminimax.runs.storage import checkpoint_files
from fedminimax.runs.storage.contents import NOTICE, RELEASES, SECRET, SHOWS_ROWS, check_private_contents, is_key
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.tasks.release import HeldOutCounts
from fedminimax.utils.files import writing_to
from fedminimax.utils.outputs import head

WARNING = """\
Do not share this folder. It holds exact figures of the rows and the key to the privacy noise, and ε covers none of it.
Everything else in the folder above may be shared.
"""


def open_private_part(run: RunFolder) -> RunFolder:
    if PRIVATE not in run.found.get("files", ()):
        run.list_subfolder(PRIVATE)
    with writing_to(run.path):
        (path := run.path / PRIVATE).mkdir(exist_ok=True)
        path.chmod(0o700)
    return RunFolder(replace(run.spec, out=str(path)), Launch(), check_private_contents)


def mark(private: RunFolder) -> None:
    private.write(NOTICE, WARNING.encode())


def keep_apart(run: RunFolder, name: str, content: bytes) -> None:
    """Write a file that shows rows. A run without --dp gets a private folder for such files alone."""
    if run.owns(NOTICE):
        run.write(name, content, private=True)
        return
    with writing_to(run.path):
        (run.path / PRIVATE).mkdir(mode=0o700, exist_ok=True)
    run.write(f"{PRIVATE}/{NOTICE}", SHOWS_ROWS)
    run.write(f"{PRIVATE}/{name}", content, private=True)


def key_in(folder: Path | None) -> str:
    """The key of the privacy noise that a working folder holds, or a fresh one if its run has not begun."""
    if not folder or not ((path := folder / SECRET).exists() or checkpoint_files.manifests(path.parent)):
        return secrets.token_hex(32)
    if not is_key(path):
        raise InputError(
            f"{path} is damaged or gone, and with other noise the same rows would be paid for twice. Restore it, or "
            "start another run, which spends an ε of its own."
        )
    return head(path).decode()


def released(private: RunFolder, model: str, exact: HeldOutCounts, whole: Mechanism) -> HeldOutCounts:
    """The held-out rows' counts under the model with this digest, with noise. It is added once for each model.

    The first model takes half of the whole precision, and each later one half of the rest.
    """
    path = private.path / RELEASES
    models = migrations.RELEASES.read(json.loads(path.read_bytes()), path)["models"] if private.owns(RELEASES) else {}
    if model not in models:
        mechanism = whole.part(0.5 ** (len(models) + 1))
        noisy = (mechanism.noisy(f"{model} {part}", getattr(exact, part)) for part in ("test", "validation"))
        models[model] = [*(each.tolist() for each in noisy), mechanism.deviation]
        private.write(RELEASES, json.dumps({"format": migrations.RELEASES.number, "models": models}).encode())
    test, validation, deviation = models[model]
    return HeldOutCounts(np.array(test), np.array(validation), deviation)
