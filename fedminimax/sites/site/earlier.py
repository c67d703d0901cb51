"""The model that a study starts from or validates, and the site's own folders from the studies that made it."""

import hashlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from fedminimax.config.catalog import is_hub_name
from fedminimax.config.model_files import LAST
from fedminimax.config.starting import facts_of
from fedminimax.data.seen_rows import SeenRows
from fedminimax.errors import InputError
from fedminimax.runs.storage.resume import status_of
from fedminimax.runs.storage.row_record import history_of
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites import start as starts
from fedminimax.sites.agreement import read_agreement
from fedminimax.sites.site.consent import RefusalError
from fedminimax.sites.site.folder import SiteFolder
from fedminimax.sites.site.keys import keep_state, read_state
from fedminimax.sites.wire import MalformedError, Message, bytes_of
from fedminimax.utils.text import shown

REGISTER = "folders"


class Earlier(NamedTuple):
    # The site's own file of the very model, if it has one.
    model: Path | None
    # The site's rows in each of the studies that have gone into the model.
    rows: list[SeenRows]
    # Whether the site was in one of those, and has no record of its rows.
    has_gap: bool


def register(folder: SiteFolder, state_dir: Path) -> None:
    """Note where a finished folder lies, for a later study that builds on it."""
    keep_state(state_dir / REGISTER / f"{folder.status['entry']}.json", {"path": str(folder.path)})


def keep_received(opening: Message[pb.Instruction], folder: SiteFolder, allowed: Collection[object]) -> None:
    """Keep the model file that has come with a study. A site that recalls its study has it already.

    It may need a base from the hub only if that is among the `allowed` ones.
    """
    path = folder.start
    content = bytes_of(opening.tensors[starts.TENSOR]).tobytes() if starts.TENSOR in opening.tensors else None
    stored = path.read_bytes() if path.exists() else None
    if hashlib.sha256(content or stored or b"").hexdigest() != opening.message.study.start.sha256:
        raise MalformedError("another model than its study names")
    if content and content != stored:
        folder.keep_start(content)
    base = facts_of(path).get("base", {})
    if base.get("is_named") and base["name"] not in allowed:
        name = shown(str(base["name"]), 80)
        raise RefusalError(f"the model needs {name}, and a site fetches only what it names. Give join --model {name}.")


def earlier_at(site: str, start: pb.Start, folder: SiteFolder, state_dir: Path, init: str, dataset: str) -> Earlier:
    """Look beside the site's folder, in its register, and where its own --init points."""
    registered = (Path(read_state(path)["path"]) for path in sorted((state_dir / REGISTER).glob("*.json")))
    named = [Path(init).parent.resolve()] if init and not is_hub_name(init) else []
    places = dict.fromkeys(path.resolve() for path in (*named, *sorted(folder.path.parent.iterdir()), *registered))
    studies = {path: found for path in places if path != folder.path.resolve() and (found := _study_in(path, site))}
    model, rows, has_gap = None, [], False
    for place, ancestor in enumerate(start.lineage):
        path = next((path for path, own in studies.items() if _is_of(ancestor, *own)), None)
        runs = history_of(str(path / LAST), dataset).runs if path else []
        rows += runs
        has_gap |= site in ancestor.sites and not runs
        if path and not place and studies[path][1] == ancestor.weights:
            model = path / LAST
    if named and not _has_gone_into(start, folder.start, Path(init), studies.get(named[0])):
        raise RefusalError(
            "the site's --init is neither the model that the coordinator sends, nor a folder from a study behind it. "
            "Give join the right one, or leave --init out to take the coordinator's."
        )
    return Earlier(model, rows, has_gap)


def _has_gone_into(start: pb.Start, received: Path, init: Path, study: tuple[str, str] | None) -> bool:
    """`study` is that of the folder in which `init` lies, if it is the site's own."""
    if study and any(_is_of(ancestor, *study) for ancestor in start.lineage):
        return True
    with suppress(OSError, SafetensorError):
        return starts.weights_digest(init) == starts.weights_digest(received)
    return False


def _is_of(ancestor: pb.Ancestor, study: str, weights: str) -> bool:
    """A study of the first release has no id."""
    return weights == ancestor.weights or (bool(study) and study == ancestor.study)


def _study_in(path: Path, site: str) -> tuple[str, str] | None:
    """Return the study's id and its model's digest, if this is a folder in which the site has trained one."""
    with suppress(InputError, OSError, SafetensorError):  # Any other folder may lie beside the site's own.
        agreement = read_agreement(path) if status_of(path).get("site") == site else None
        if agreement and not agreement.study.HasField("validation"):
            return agreement.study.id, starts.weights_digest(path / LAST)
    return None
