"""A report's files."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from fedminimax.errors import DiskError
from fedminimax.experiments.reports import curves, heat_maps, sample_grids, tables
from fedminimax.experiments.reports.folder import PAGE, stems_of
from fedminimax.experiments.reports.lines import Panel
from fedminimax.experiments.reports.page import Section, page
from fedminimax.utils.outputs import Outputs

# A label with dollar signs is not a formula, and publishers refuse a PDF with matplotlib's usual Type 3 fonts.
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,
}


def write(panels: Sequence[Panel], outputs: Outputs) -> list[Section]:
    """The new report takes the place of the folder's last one. If any file is refused, none is written."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sections, files = _made(panels)
    outputs.check(*files)
    try:
        for name, content in files.items():
            outputs.write(name, content)
        outputs.remove(name for name in outputs.names() if name not in files)
    except OSError as error:
        raise DiskError(f"cannot write to {outputs.folder}: {error.strerror}. Choose another --out.") from None
    return sections


def _made(panels: Sequence[Panel]) -> tuple[list[Section], dict[str, bytes]]:
    styles, sections, files = curves.styles_of(panels), [], dict[str, bytes]()
    for panel, stem in zip(panels, stems_of(panel.title for panel in panels), strict=True):
        drawn = {cost: _add(curves.picture([panel], cost, styles), files, f"{stem}-{cost}") for cost in curves.COSTS}
        maps = heat_maps.heat_maps(panel)
        others = {"heat-maps": heat_maps.picture(panel, maps) if maps else None, "samples": sample_grids.picture(panel)}
        saved = {name: _add(figure, files, f"{stem}-{name}") for name, figure in others.items() if figure}
        sections.append(Section(panel, tables.ResultsTable.of(panel), drawn, saved))
    if len(panels) > 1:
        _add(curves.picture(panels, "bytes", styles), files, "overview")
    texts = {
        "tables.md": "\n".join(section.table.markdown() for section in sections),
        "tables.tex": "\n".join(
            ["% Needs \\usepackage{booktabs,graphicx}.", *(section.table.latex() for section in sections)]
        ),
        "tables.csv": tables.as_csv(panels),
        PAGE: page(sections),
    }
    return sections, files | {name: text.encode(errors="replace") for name, text in texts.items()}


def _add(figure: Figure, files: dict[str, bytes], stem: str) -> bytes:
    """Adds a PNG and a PDF file, and returns the first."""
    for kind in ("png", "pdf"):
        figure.savefig(content := io.BytesIO(), format=kind, dpi=140)
        figure.set_layout_engine("none")  # Laying out takes half of the time, and once is enough.
        files[f"{stem}.{kind}"] = content.getvalue()
    return files[f"{stem}.png"]
