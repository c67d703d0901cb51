"""The folder in which a private run keeps all that its ε does not cover. The rest of the run may be shared."""

import json
import re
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
from fedminimax.runs.storage.contents import NOTICE, RELEASES, SECRET
from fedminimax.runs.storage.folder import RunFolder
from fedminimax.statistics.sums import VARIANCE, NoisySums, Sums
from fedminimax.utils.digest import digest
from fedminimax.utils.files import writing_to
from fedminimax.utils.outputs import head

WARNING = """\
Do not share this folder. It holds exact figures of the rows and the key to the privacy noise, and ε covers none of it.
Everything else in the folder above may be shared.
"""
SHOWS_ROWS = b"Do not share this folder. Its files can give training rows away. The model works without them.\n"


def open_private_part(run: RunFolder) -> RunFolder:
    path = run.path / PRIVATE
    run.add_part(PRIVATE)
    with writing_to(run.path):
        path.mkdir(exist_ok=True)
        path.chmod(0o700)
    return RunFolder(replace(run.spec, out=str(path)), Launch())


def mark(private: RunFolder) -> None:
    private.write(NOTICE, WARNING.encode())


def keep_apart(run: RunFolder, name: str, content: bytes) -> None:
    """Write a file that shows rows. A run without --dp gets a private folder for such files alone."""
    if run.owns(NOTICE):
        run.write(name, content, private=True)
        return
    with writing_to(run.path):
        private = run.add_subfolder(PRIVATE)
        private.folder.mkdir(mode=0o700, exist_ok=True)
        private.write(NOTICE, SHOWS_ROWS, locked=True)
        private.write(name, content, locked=True, private=True)


def key_in(folder: Path | None) -> str:
    """Return the key of the privacy noise that a working folder holds, or a fresh one if its run has not begun."""
    if not folder:
        return secrets.token_hex(32)
    path = folder / SECRET
    if not path.exists() and not checkpoint_files.manifests(path.parent):
        return secrets.token_hex(32)
    key = head(path)
    if not re.fullmatch(rb"[0-9a-f]{64}", key):
        raise InputError(
            f"{path} is damaged or gone, and with other noise the same rows would be paid for twice. Restore it, or "
            "start another run, which spends an ε of its own."
        )
    return key.decode()


def released(
    private: RunFolder, model: str, form: NoisySums, exact: Sums, whole: Mechanism, file: str = RELEASES
) -> Sums:
    """Return some rows' sums under the model with this digest, with noise. It is added once for each model.

    The `file` lists all that has been released of those rows. The first model takes half of the whole precision, and
    each later one half of the rest.
    """
    path = private.path / file
    models = migrations.RELEASES.read(json.loads(path.read_bytes()), path)["models"] if private.owns(file) else {}
    # A task's statistics may change, and stored sums must not be read as those of others. They stay paid for.
    name = f"{model} {digest(form.layout)}"
    if model in models and np.size(models[model][0]) == exact[form.parts[0]].size:  # The first release kept no layout.
        name = model
    if name not in models:
        mechanism = whole.part(0.5 ** (len(models) + 1))
        noisy = (mechanism.noisy(f"{model} {part}", exact[part]) for part in form.parts)
        models[name] = [*(each.tolist() for each in noisy), mechanism.deviation]
        private.write(file, json.dumps({"format": migrations.RELEASES.number, "models": models}).encode())
    *noisy_parts, deviation = models[name]
    return dict(zip(form.parts, map(np.ravel, noisy_parts), strict=True)) | {VARIANCE: np.array([deviation**2])}
