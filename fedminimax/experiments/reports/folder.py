"""A report's folder. Importable without Matplotlib."""

import re
from collections.abc import Iterable
from pathlib import Path

from fedminimax.errors import InputError
from fedminimax.runs.storage.older_folders import entries_of_report
from fedminimax.utils.manifest import Manifest

PAGE = "report.html"
TEXTS = ("tables.md", "tables.tex", "tables.csv", PAGE)


def report_folder(out: Path) -> Manifest:
    """Refuse a folder in which a report would replace someone else's text. Its pictures are checked once drawn."""
    if out.is_file():
        raise InputError(f"cannot write to {out}: it is a file, and a report needs a folder. Choose another --out.")
    manifest = Manifest(out, "report", entries_of_report)
    manifest.check(*TEXTS)
    return manifest


def stems_of(titles: Iterable[str]) -> list[str]:
    """Return how the names of each panel's pictures begin."""
    stems: list[str] = []
    for title in titles:
        stem = re.sub(r"\W+", "-", title, flags=re.ASCII).strip("-").lower()[:80] or "runs"
        stems.append(f"{stem}-{len(stems) + 1}" if stem in stems else stem)
    return stems
