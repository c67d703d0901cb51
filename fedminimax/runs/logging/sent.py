"""What has left a site, on one page. It is made from the site's own log of its messages."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedminimax.runs.logging.rendering import as_page
from fedminimax.runs.logging.sections import Block, Cell, Paragraph, Section, Table
from fedminimax.runs.storage.contents import SENT
from fedminimax.utils.text import counted, in_bytes, some

TITLE = "What left the site"
# What each kind of message holds, in the order in which they first come.
KINDS = {
    "hello": "a greeting, with the site's release and public keys",
    "layout": "how the data is laid out",
    "summary": "statistics of the rows, or the steps that lead to them",
    "ready": "a digest of the model that the site has built",
    "reply": "model updates or gradients",
    "training_sums": "counts of the training rows, for limits on rates",
    "figures": "the model's scores, as counts and totals",
    "seeds": "keys that open a sum of several sites",
    "refusal": "a refusal",
    "goodbye": "a receipt for the end",
}
MOST_LISTED = 60

Entry = Mapping[str, Any]


def sent_page(folder: Path, site: str, screen: str) -> str:
    """`screen` is what the site was told beforehand."""
    lines = screen.replace("\n" + " " * 9, " ").splitlines()
    promised = Table(["", "what the site was told would leave"], [[line[:9].strip(), line[9:]] for line in lines])
    return as_page(f"The site {site}", [*sent_sections(folder), Section("Consent", [promised])], "join")


def sent_sections(folder: Path) -> list[Section]:
    entries = _entries(folder / SENT)
    if not entries:
        return []
    return [Section(TITLE, _overview(entries)), Section("What the coordinator could read", _in_the_clear(entries))]


def _entries(path: Path) -> list[Entry]:
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):  # A crash has cut the line short, and so its message was never sent.
            entries.append(json.loads(line))
    return entries


def _overview(entries: Sequence[Entry]) -> Iterator[Block]:
    first, last = (each["time"][:16].replace("T", " at ") for each in (entries[0], entries[-1]))
    size = in_bytes(sum(each["bytes"] for each in entries))
    yield Paragraph(
        f"When this page was made, the site had sent {counted(len(entries), 'message')} of {size} in all, from "
        f"{first} to {last}. {SENT} lists each."
    )
    rows: list[list[Cell]] = []
    for kind, content in KINDS.items():
        own = [each for each in entries if kind in each]
        if own:
            masked = sum("sealed" in each for each in own)
            rows.append([content, len(own), masked, in_bytes(sum(each["bytes"] for each in own))])
    yield Table(["content", "messages", "of which masked", "size"], rows)
    if any("sealed" in each for each in entries):
        yield Paragraph("A masked message can be read only as part of a sum over three or more sites.", "note")


def _in_the_clear(entries: Sequence[Entry]) -> Iterator[Block]:
    """Yield what no mask has hidden. Of each thing that was sent several times, the last counts."""
    found: dict[str, str] = {}
    for entry in entries:
        found |= {title: text for title, text in _readable(entry) if text}
    replies = [each for each in entries if "reply" in each and "sealed" not in each]
    if replies:
        found["single updates"] = f"{len(replies):,}, of {some(replies[-1].get('tensors', ()))}"
    yield Table(["what", "as it was sent"], list(found.items()))


def _readable(entry: Entry) -> Iterator[tuple[str, str]]:
    summary, figures = entry.get("summary", {}), entry.get("figures", {})
    yield "release", entry.get("hello", {}).get("release", "")
    yield "columns", some(entry.get("layout", {}).get("names", ()), MOST_LISTED)
    yield "shape of a sample", " × ".join(map(str, entry.get("layout", {}).get("shape", ())))
    yield "rows", f"{entry['rows']:,}" if "rows" in entry else ""
    for label in summary.get("labels", ()):
        sizes = ", ".join(f"{label.get(part, 0):,} {part}" for part in ("train", "validation", "test"))
        yield f"rows with the label {label['name']}" if "name" in label else "rows", sizes
    for column in summary.get("columns", ()):
        yield f"column {column['name']}", _of_column(column)
    yield (
        "slices or groups",
        some((f"{name} ({rows:,})" for name, rows in summary.get("subgroups", {}).items()), MOST_LISTED),
    )
    metrics = [f"{each['name']} {each['value']:.4g}" for each in figures.get("metrics", ()) if "value" in each]
    yield "the site's own metrics", some(metrics, MOST_LISTED)
    yield "the site's own sums", some(figures.get("sums", ()))
    yield "a refusal", entry.get("refusal", {}).get("reason", "")


def _of_column(column: Entry) -> str:
    parts = [column.get("kind", ""), f"in {column['unit']}" if "unit" in column else "", column.get("unfit", "")]
    if "missing" in column:
        parts.append(f"{column['missing']:,} missing")
    parts.append(some((f"{name} ({rows:,})" for name, rows in column.get("categories", {}).items()), MOST_LISTED))
    parts.append(f"a histogram of {counted(len(column['bins']), 'bin')}" if "bins" in column else "")
    parts.append("its mean and deviation" if "moments" in column else "")
    if "tally" in column:
        parts.append(f"noisy counts, which name {some(column['tally'].get('words', ()), MOST_LISTED) or 'no category'}")
    return "; ".join(filter(None, parts))
