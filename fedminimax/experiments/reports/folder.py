"""A report's folder. Importable without Matplotlib."""

import html
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedminimax.errors import InputError
from fedminimax.utils.outputs import Outputs, head, is_chart, named

PAGE = "report.html"
TEXTS = ("tables.md", "tables.tex", "tables.csv", PAGE)


def report_folder(out: Path) -> Outputs:
    """Refuses one in which a report would replace someone else's text. Its pictures' names are not yet known."""
    if out.is_file():
        raise InputError(f"cannot write to {out}: it is a file, and a report needs a folder. Choose another --out.")
    outputs = Outputs(out, "report", _unrecorded)
    outputs.check(*TEXTS)
    return outputs


def stems_of(titles: Iterable[str]) -> list[str]:
    """How the names of each panel's pictures begin."""
    stems: list[str] = []
    for title in titles:
        stem = re.sub(r"\W+", "-", title, flags=re.ASCII).strip("-").lower()[:80] or "runs"
        stems.append(f"{stem}-{len(stems) + 1}" if stem in stems else stem)
    return stems


def _unrecorded(folder: Path) -> Iterator[str]:
    """With no record, the page says what the report's files are."""
    if b"<title>fedminimax report</title>" not in head(folder / PAGE, 1000):
        return
    yield PAGE
    titles = re.findall("<h2>(.*)</h2>", (folder / PAGE).read_text("utf-8", errors="replace"))
    stems = "|".join(stems_of(map(html.unescape, titles)))
    pictures = f"({stems})-(rounds|bytes|uplink|downlink|gradients|seconds|heat-maps|samples)"
    if len(titles) > 1:
        pictures += "|overview"
    for path in filter(is_chart, named(folder, rf"({pictures})\.png")):
        yield path.name
        if (pdf := path.with_suffix(".pdf")).is_file() and b"/Creator (Matplotlib" in pdf.read_bytes():
            yield pdf.name
    openings = {
        "tables.md": rb"## .*\n\n\|  \| Final ",
        "tables.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}\.\n",
        "tables.csv": rb"panel,metric,target,",
    }
    yield from (name for name, opening in openings.items() if re.match(opening, head(folder / name, 4096)))
