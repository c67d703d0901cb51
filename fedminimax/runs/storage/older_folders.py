"""The migration that completes the manifest of an earlier release's folder. Only here is a file's owner guessed.

A manifest of format 1 left out a run's lock, parts, checkpoints and events, and a site's accounts and tensors. A still
older folder has no manifest, and neither has a copy that left the hidden files behind. There a file counts as the
command's if it has one of its exact names and also holds what the command writes under that name.
"""

import html
import os
import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fedminimax.config.model_files import BEST, LAST, PERSONAL, read_status
from fedminimax.config.privacy import PRIVATE
from fedminimax.runs.storage.contents import (
    ACCOUNTS,
    CHECKPOINT,
    CHECKPOINT_MANIFESTS,
    CONFIG,
    EVENTS,
    NEAREST,
    NOTICE,
    OPENINGS,
    PATTERNS,
    RELEASES,
    ROW_RECORD,
    SAMPLES,
    SECRET,
    STATUS,
)
from fedminimax.runs.storage.lock import LOCK
from fedminimax.utils.manifest import Entry, Kind
from fedminimax.utils.outputs import head, may_begin_with, named

# A picture as Matplotlib saves it.
CHART = rb".*tEXtSoftware\0Matplotlib"
TENSORS = rb'.{,256}"fedminimax"'
# The files that show rows. They may lie in a private folder that has no status.
SHOWING_ROWS = {
    NOTICE: rb"Do not share this folder\. ",
    NEAREST: rb".*tEXtSource\0fedminimax train",
    ROW_RECORD: TENSORS,
}
WRITTEN_WHOLE = {
    **dict.fromkeys((LAST, BEST, PERSONAL), TENSORS),
    "report.json": rb'\{\n  "format": ',
    RELEASES: rb'\{"format": ',
    "folds.csv": b"fold,",
    "baselines.csv": b"client,federated,alone",
    "references.csv": b"model,auc,",
    "personal.csv": b"client,rows,",
    "partition.png": rb".{16}" + re.escape(struct.pack(">II", 900, 360)) + CHART,
    "classes.png": rb".{16}" + re.escape(struct.pack(">II", 600, 300)) + CHART,
}
# Every release has named these in the status, if the run wrote them.
NAMED_IN_STATUS = {BEST, PERSONAL, "report.json", "folds.csv", "baselines.csv", "references.csv", "personal.csv"}
NAMED_IN_STATUS |= {"study.csv", "agreement.json", "sites.csv", "sites.log"}


def entries_of_run(folder: Path, listed: Collection[str]) -> Iterator[Entry]:
    status = read_status(folder)
    has_checkpoint = named(folder / CHECKPOINT, CHECKPOINT_MANIFESTS) and named(folder, EVENTS)
    holds_a_run = bool(status or STATUS in listed or has_checkpoint)
    parts = _parts_in(folder, status)
    yield from (Entry(name, Kind.PART) for name in parts)
    if holds_a_run:
        yield from (Entry(pattern, Kind.PATTERN, opening) for pattern, opening in PATTERNS.items())

    # These may have been written before the first status.
    if _begins_with(folder / LOCK, rb"([0-9a-f\0]{32}){1,2}\Z"):
        yield Entry(LOCK, Kind.CHANGING)
    if _begins_with(folder / SECRET, rb"[0-9a-f]{64}\Z"):
        yield Entry(re.escape(SECRET), Kind.PATTERN)
    for name in ACCOUNTS:
        if "site" in status or _begins_with(folder / name, rb'\{"format": \d+, "(counts|keys|question)": '):
            yield Entry(name, Kind.CHANGING)

    if listed:
        return
    yield from _files_that_fit(folder, SHOWING_ROWS)
    if holds_a_run:
        yield from _files_of_run(folder, status)
        if PRIVATE not in parts and any(_files_that_fit(folder / PRIVATE, SHOWING_ROWS)):
            yield Entry(PRIVATE, Kind.FOLDER)


def entries_of_report(folder: Path, listed: Collection[str]) -> Iterator[Entry]:
    """The page's headings say what the report's pictures are called."""
    page = folder / "report.html"
    if listed or b"<title>fedminimax report</title>" not in head(page, 1000):
        return
    yield Entry.of_file(page)
    tables = {
        "tables.md": rb"## [^\n]*\n\n\|  \| Final ",
        "tables.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\.\n",
        "tables.csv": b"panel,metric,target,",
    }
    yield from _files_that_fit(folder, tables)

    titles = re.findall("<h2>(.*)</h2>", page.read_text("utf-8", errors="replace"))
    stems = [re.sub(r"\W+", "-", html.unescape(title), flags=re.ASCII).strip("-").lower()[:80] for title in titles]
    subjects = "rounds|bytes|uplink|downlink|gradients|seconds|heat-maps|samples"
    pictures = [rf"{stem or 'runs'}(-\d+)?-({subjects})\.png" for stem in stems]
    if len(titles) > 1:
        pictures.append(r"overview\.png")
    for picture in named(folder, *pictures):
        if _begins_with(picture, CHART):
            yield Entry.of_file(picture)
            if b"/Creator (Matplotlib" in head(picture.with_suffix(".pdf"), -1):
                yield Entry.of_file(picture.with_suffix(".pdf"))


def entries_of_sweep_run(folder: Path, listed: Collection[str]) -> Iterator[Entry]:
    """A sweep adds a log to each run that it has tried."""
    if read_status(folder) or _begins_with(folder / "log.txt", b"error: |warning: |Traceback "):
        yield Entry("log.txt", Kind.CHANGING)


def _parts_in(folder: Path, status: dict[str, Any]) -> list[str]:
    """A site never named the run that it trains alone."""
    names = {*status.get("files", ()), *(["alone"] if "site" in status else [])}
    return [path.name for path in named(folder, *map(re.escape, names)) if path.is_dir()]


def _files_of_run(folder: Path, status: dict[str, Any]) -> list[Entry]:
    entries = list(_files_that_fit(folder, WRITTEN_WHOLE))
    for name, opening in OPENINGS.items():
        if name not in (LOCK, *ACCOUNTS) and (folder / name).is_file() and may_begin_with(folder / name, opening):
            entries.append(Entry(name, Kind.CHANGING, opening))
    if b"\nlatent_size = " in head(folder / CONFIG, -1):
        entries += [Entry.of_file(path) for path in named(folder, SAMPLES) if _begins_with(path, b"\x89PNG")]
    if status.get("state", "running") == "running":  # A run that was killed had no time to name its latest files.
        return entries
    not_written = NAMED_IN_STATUS.difference(status.get("files", ()))
    return [entry for entry in entries if entry.name not in not_written]


def _files_that_fit(folder: Path, beginnings: dict[str, bytes]) -> Iterator[Entry]:
    for name, beginning in beginnings.items():
        if _begins_with(folder / name, beginning):
            yield Entry.of_file(folder / name)


def _begins_with(path: Path, pattern: bytes) -> bool:
    is_file = os.path.isfile(path)  # noqa: PTH113 - never raises
    return is_file and re.match(pattern, head(path, 4096), re.DOTALL) is not None
