"""A report's files."""

import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fedminimax.errors import DiskError
from fedminimax.files import write_atomically
from fedminimax.reports import curves, heat_maps, sample_grids, tables
from fedminimax.reports.lines import Panel
from fedminimax.reports.page import Section, page

PAGE = "report.html"
# A label with dollar signs is not a formula, and publishers refuse a PDF with matplotlib's usual Type 3 fonts.
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,
}


def write(panels: Sequence[Panel], out: Path) -> list[Section]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            return _write(panels, out)
    except OSError as error:
        raise DiskError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from None


def _write(panels: Sequence[Panel], out: Path) -> list[Section]:
    styles, sections, stems = curves.styles_of(panels), [], set[str]()
    for panel in panels:
        stem = re.sub(r"\W+", "-", panel.title, flags=re.ASCII).strip("-").lower()[:80] or "runs"
        stems.add(stem := f"{stem}-{len(stems) + 1}" if stem in stems else stem)
        drawn = {cost: _save(curves.picture([panel], cost, styles), out, f"{stem}-{cost}") for cost in curves.COSTS}
        maps = heat_maps.heat_maps(panel)
        others = {"heat-maps": heat_maps.picture(panel, maps) if maps else None, "samples": sample_grids.picture(panel)}
        saved = {name: _save(figure, out, f"{stem}-{name}") for name, figure in others.items() if figure}
        sections.append(Section(panel, tables.Table.of(panel), drawn, saved))
    if len(panels) > 1:
        _save(curves.picture(panels, "bytes", styles), out, "overview")
    texts = {
        "tables.md": "\n".join(section.table.markdown() for section in sections),
        "tables.tex": "\n".join(
            ["% Needs \\usepackage{booktabs,graphicx}.", *(section.table.latex() for section in sections)]
        ),
        "tables.csv": tables.as_csv(panels),
        PAGE: page(sections),
    }
    for name, text in texts.items():
        write_atomically(out / name, text.encode(errors="replace"))
    return sections


def _save(figure: Figure, out: Path, stem: str) -> bytes:
    """Writes a PNG and a PDF file, and returns the first."""
    contents = {"png": io.BytesIO(), "pdf": io.BytesIO()}
    for kind, content in contents.items():
        figure.savefig(content, format=kind, dpi=140)
        figure.set_layout_engine("none")  # Laying out takes half of the time, and once is enough.
        write_atomically(out / f"{stem}.{kind}", content.getvalue())
    return contents["png"].getvalue()
