"""What a run's folder holds, and which of it is the run's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.model_files import BEST, LAST, PERSONAL
from fedminimax.config.privacy import PRIVATE, has_private_part
from fedminimax.config.specs import Spec
from fedminimax.errors import InputError
from fedminimax.runs.storage import checkpoint_files
from fedminimax.runs.storage.lock import LOCK, is_lock
from fedminimax.runs.storage.logged import SAMPLES
from fedminimax.runs.storage.resume import status_of, stored_settings
from fedminimax.utils.outputs import Outputs, check_replaceable, head, is_chart, is_signed_png, may_begin_with, named

STATUS = "status.json"
EVENTS = "events.out.tfevents.[0-9]*.fedminimax"
EXACT_EVENTS = r"events\.out\.tfevents\.\d+\.fedminimax"
SECRET = "checkpoint/privacy.secret"
NOTICE, RELEASES, NEAREST = "DO-NOT-SHARE.txt", "releases.json", "nearest.png"
ROW_RECORD = "rows.safetensors"
DO_NOT_SHARE = b"Do not share this folder. "
SHOWS_ROWS = DO_NOT_SHARE + b"Its files can give training rows away. The model works without them.\n"
# The files that grow, or that may be edited or mended, and how each begins. Every other is known by its digest.
OPENINGS = {
    STATUS: "",
    "config.toml": "format = ",
    "metrics.csv": "round,",
    "study.csv": "round,train_loss,honest_norm",
    "agreement.json": "{",
    "sites.csv": "round,site,",
    "sites.log": "",
    "sent.jsonl": '{"format": ',
}
TABLES = {"report.json": '{\n  "format": ', "folds.csv": "fold,", "baselines.csv": "client,federated,alone"}
TABLES |= {"personal.csv": "client,rows,", "references.csv": "model,auc,"}
CHARTS = {"partition.png": (900, 360), "classes.png": (600, 300)}
# Only some runs write these, so the status lists them, for a copy of the folder that has left the record behind.
LISTED = (BEST, PERSONAL, *TABLES, "study.csv", "agreement.json", "sites.csv", "sites.log")
# What describes the model that a run has delivered, and is no longer true once it trains on or delivers another.
RESULTS = (*TABLES, PERSONAL, "classes.png", NEAREST, f"{PRIVATE}/{NEAREST}")
# The settings by which a resumed run can deliver another model without playing a round.
DECIDING = ("patience", "fine_tune_steps")
# Where the two ends of a study keep tensors from round to round.
SHELVES = ("sums", "states")
AT_A_SITE = (STATUS, "config.toml", "metrics.csv", LAST, "report.json", "baselines.csv", "agreement.json", "sent.jsonl")
# A site's tensors are named by an order's number or by a digest.
SHELVED = r"([0-9a-f]{16}){1,2}\.safetensors"
ACCOUNT = rb'\{"format": \d+, "counts": '


@dataclass(frozen=True, kw_only=True)
class FolderSpec(Spec):
    """Where a run's folder is, what it must stay apart from, and which files the run is going to write there."""

    out: str
    overwrite: bool
    dataset: str
    test_data: str
    task: str
    task_kind: str
    personal: Sequence[str]
    fine_tune_steps: int
    algorithm: str
    model: str
    aggregator: str
    attack: str
    compress: str
    partition: str
    inception_weights: str
    folds: int | str
    fold: int
    validation_share: float
    split_column: str
    charts: bool
    study: bool
    baselines: bool
    dp: str
    statistics_epsilon: float

    @property
    def has_private_part(self) -> bool:
        return has_private_part(self, self.dataset)


def outputs_in(folder: Path) -> Outputs:
    return Outputs(folder, "train", _unrecorded, OPENINGS)


def is_a_runs_name(name: str) -> bool:
    return name in (*OPENINGS, *TABLES, *CHARTS, LAST, BEST, PERSONAL) or re.fullmatch(SAMPLES, name) is not None


def check_contents(folder: Path, spec: FolderSpec) -> None:
    """Refuse if someone else's file has a name that this run, or one of its parts, is going to write."""
    if spec.has_private_part:
        _check_names(folder, [STATUS, "config.toml", "metrics.csv", LAST, "report.json"])
        for part in _parts(folder, PRIVATE, may_gather=status_of(folder) == {"files": []}):
            check_private_contents(part, spec)
        return
    if spec.fold or not spec.folds:
        _check_run(folder, spec, spec.charts, spec.baselines)
        return
    _check_names(folder, [STATUS, "config.toml", "folds.csv"])
    # Folds that were trained one by one, as by a SLURM array, may be gathered. They are not this run's to clear.
    for part in _parts(folder, r"fold-\d+", may_gather=not spec.overwrite):
        _check_run(part, spec, charts=False, baselines=spec.baselines)


def check_private_contents(folder: Path, spec: FolderSpec) -> None:
    _check_run(folder, spec, spec.charts, baselines=False)
    outputs_in(folder).check(NOTICE, RELEASES)


def check_site_contents(folder: Path, spec: FolderSpec, trains_alone: bool) -> None:
    _check_names(folder, list(AT_A_SITE))
    if "site" not in status_of(folder):
        check_replaceable(folder / "privacy.json", "join", lambda path: re.match(ACCOUNT, head(path)))
        for path in (*named(folder / "states", SHELVED), *named(folder / "replies", SHELVED)):
            check_replaceable(path, "join")
    if PRIVATE not in status_of(folder).get("files", ()):
        outputs_in(folder).check(f"{PRIVATE}/{ROW_RECORD}", f"{PRIVATE}/{NOTICE}")
    if trains_alone:
        for part in _parts(folder, "alone", may_gather="site" in status_of(folder)):
            _check_run(part, spec, charts=False, baselines=False)


def _check_run(folder: Path, spec: FolderSpec, charts: bool, baselines: bool) -> None:
    is_gan = spec.task_kind == "gan"
    has_rows = spec.task_kind != "saddle" and spec.dataset not in AT_SITES
    # The part of a private run that is being overwritten goes with it.
    is_private = spec.has_private_part or PRIVATE in status_of(folder).get("files", ())
    writes = {
        "partition.png": charts,
        "classes.png": charts and is_gan,
        BEST: spec.validation_share or spec.split_column,
        "report.json": spec.task_kind != "saddle",
        NEAREST: is_gan and spec.has_private_part,
        f"{PRIVATE}/{NEAREST}": is_gan and not is_private,
        ROW_RECORD: has_rows and spec.has_private_part,
        **dict.fromkeys((f"{PRIVATE}/{ROW_RECORD}", f"{PRIVATE}/{NOTICE}"), has_rows and not is_private),
        **dict.fromkeys((PERSONAL, "personal.csv"), spec.personal or spec.fine_tune_steps),
        "study.csv": spec.study,
        **dict.fromkeys(("baselines.csv", "references.csv"), baselines),
        **dict.fromkeys(("agreement.json", "sites.csv", "sites.log"), spec.dataset in AT_SITES),
        **{path.name: is_gan for path in named(folder, SAMPLES)},
    }
    _check_names(folder, [STATUS, "config.toml", "metrics.csv", LAST, *(name for name in writes if writes[name])])
    # With its status damaged, a run no longer knows its parts.
    if baselines:
        for part in _parts(folder, r"pooled|alone-\d+", may_gather=status_of(folder) == {"files": []}):
            _check_run(part, spec, charts=False, baselines=False)


def _check_names(folder: Path, names: list[str]) -> None:
    outputs = outputs_in(folder)
    outputs.check(*names)
    check_replaceable(folder / LOCK, "train", is_lock)
    # These come and go too often for the record, and ranks write them side by side. Their names and contents tell.
    holds_a_run, checkpoint = STATUS in outputs, folder / "checkpoint"
    if checkpoint.is_file():
        check_replaceable(checkpoint, "train")
    for path in folder.glob(EVENTS):
        check_replaceable(path, "train", lambda path: holds_a_run and re.fullmatch(EXACT_EVENTS, path.name))
    for path in named(checkpoint, *checkpoint_files.PATTERNS):
        check_replaceable(path, "train", lambda path: holds_a_run and _is_of_a_checkpoint(path))
    check_replaceable(folder / SECRET, "train", lambda path: holds_a_run or is_key(path))  # It precedes the status.


def _parts(folder: Path, pattern: str, may_gather: bool) -> Iterator[Path]:
    for part in named(folder, pattern):
        if not part.is_dir():
            raise InputError(f"{part} is a file, where the run needs a folder. Move it away, or choose another --out.")
        if status_of(part) and not may_gather and part.name not in status_of(folder).get("files", ()):
            raise InputError(f"{part} is a run of its own, and would be replaced. Move it, or choose another --out.")
        yield part


def _is_of_a_checkpoint(path: Path) -> bool:
    """One that is damaged is known by its other half, or by the status."""
    if not (found := re.fullmatch(r"(?:round|server)-(\d+)\.\w+", path.name)):
        return True
    manifest, server = path.with_name(f"round-{found[1]}.json"), path.with_name(f"server-{found[1]}.safetensors")
    return (
        (manifest.exists() and may_begin_with(manifest, '{"format": '))
        or (server.exists() and (head(server)[8:10] == b'{"' or not any(head(server))))
        or int(found[1]) == status_of(path.parents[1]).get("checkpoint_round")
    )


def is_key(path: Path) -> bool:
    return re.fullmatch(rb"[0-9a-f]{64}", head(path)) is not None


def _unrecorded(folder: Path) -> Iterator[str]:
    """A run's files where there is no record: those with its exact names that also hold what it writes there."""
    if not (status := status_of(folder)):
        return
    found = [name for name, opening in (OPENINGS | TABLES).items() if may_begin_with(folder / name, opening)]
    found += [name for name in (LAST, BEST, PERSONAL) if b'"fedminimax"' in head(folder / name)]
    found += [name for name, size in CHARTS.items() if is_chart(folder / name, size)]
    with suppress(InputError):
        if "latent_size" in stored_settings(folder):
            found += [path.name for path in named(folder, SAMPLES) if head(path).startswith(b"\x89PNG")]
    found += _showing_rows(folder)
    # A private run's part is a folder of its own.
    if PRIVATE not in status.get("files", ()):
        found += [f"{PRIVATE}/{name}" for name in _showing_rows(folder / PRIVATE)]
        if head(folder / PRIVATE / NOTICE).startswith(DO_NOT_SHARE):
            found.append(f"{PRIVATE}/{NOTICE}")
    # A run that was killed had no time to list its latest files.
    unlisted = set(LISTED) - set(status.get("files", ())) if status.get("state", "running") != "running" else set()
    yield from (name for name in found if name not in unlisted)


def _showing_rows(folder: Path) -> Iterator[str]:
    if is_signed_png(folder / NEAREST, "train"):
        yield NEAREST
    if b'"fedminimax"' in head(folder / ROW_RECORD):
        yield ROW_RECORD
