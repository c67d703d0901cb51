"""The sum of the sites' summaries, kept from when it is opened until a study begins with it.

Sites open that sum for one set of sites only, since two sums that differ by a site show its statistics. If a study is
refused after the sum, and a site then leaves, the corrected study therefore takes the sum that is already known.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from google.protobuf import json_format

from fedminimax.config import migrations
from fedminimax.config.roles import Role
from fedminimax.config.settings import with_role
from fedminimax.data.schema import Summary
from fedminimax.errors import InputError, flag
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.summaries import as_message, summary_in
from fedminimax.sites.terms import Terms
from fedminimax.utils.entries import Entries
from fedminimax.utils.files import write_atomically, writing_to
from fedminimax.utils.text import some

# It lies in the federation's folder, since the corrected study may have another --out.
FILE = ".fedminimax-summary.json"


class KeptSummary(NamedTuple):
    # As JSON texts, by their names.
    settings: Mapping[str, str]
    has_shares: bool
    # What each member of the sum told in the clear.
    outlines: Mapping[str, Summary]
    entries: Entries

    @classmethod
    def of(cls, terms: Terms, outlines: Mapping[str, Summary], entries: Entries) -> Self:
        return cls(_settings_of(terms, outlines), terms.needs_mean_shares, outlines, entries)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (path := folder / FILE).exists():
            return None
        try:
            kept = migrations.KEPT_SUMMARY.read(json.loads(path.read_bytes()), path)
            told = {name: json_format.ParseDict(each, pb.Summary()) for name, each in kept["outlines"].items()}
            outlines = {name: summary_in(each) for name, each in told.items()}
            entries = {tuple(key): values for key, values in kept["entries"]}
            return cls(kept["settings"], kept["has_shares"], outlines, entries)
        except (ValueError, KeyError, TypeError, json_format.ParseError):
            raise InputError(f"{path} is damaged. Restore it, or remove it.") from None

    def write(self, folder: Path) -> None:
        outlines = {name: json_format.MessageToDict(as_message(each)) for name, each in self.outlines.items()}
        kept = self._asdict() | {"outlines": outlines, "entries": list(self.entries.items())}
        with writing_to(folder):
            content = json.dumps({"format": migrations.KEPT_SUMMARY.number, **kept})
            write_atomically(folder / FILE, content.encode(), private=True)

    def what_to_restore(self, terms: Terms, outlines: Mapping[str, Summary]) -> list[str]:
        """Return what must be as it was, for this sum to stand for these sites' summaries under these terms."""
        now = terms.study.settings
        changes = [flag(name) for name, value in self.settings.items() if _meaning(now[name]) != _meaning(value)]
        if terms.needs_mean_shares and not self.has_shares:
            changes.append("--weighting and --recipe")
        return changes or [
            f"the rows of {name}"
            for name, outline in outlines.items()
            if name in self.outlines and as_message(outline) != as_message(self.outlines[name])
        ]


def forget_summary(folder: Path) -> None:
    with writing_to(folder):
        (folder / FILE).unlink(missing_ok=True)


def dead_end(absent: Sequence[str], to_restore: Sequence[str]) -> str:
    """Say why the summaries cannot be added up without these sites, and what can be done."""
    cause = (
        f"the sites have added up their statistics with those of {some(absent)}, which a sum without would give away."
    )
    anew = "have each site give join a new --out"
    if not to_restore:
        return f"{cause} If those who have left allow that, {anew}."
    return (
        f"{cause} Restore {some(to_restore)} as in the study that was refused, and its sum serves again. "
        f"Or if those who have left allow that, {anew}."
    )


def _meaning(setting: str) -> object:
    """An empty text and an empty list mean the same."""
    return json.loads(setting) or None


def _settings_of(terms: Terms, outlines: Mapping[str, Summary]) -> dict[str, str]:
    names = set(with_role(Role.SUMMARISED)).intersection(terms.study.settings)
    has_several_labels = any(outline.is_multilabel for outline in outlines.values())
    if not (terms.data.imratio or has_several_labels):  # Otherwise --positive decides what is counted.
        names.remove("positive")
    return {name: terms.study.settings[name] for name in sorted(names)}
