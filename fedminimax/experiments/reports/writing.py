"""A report's files, among them one page that needs no other file and runs no script."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure

from fedminimax.errors import DiskError
from fedminimax.experiments.reports import pictures, tables
from fedminimax.experiments.reports.folder import PAGE, stems_of
from fedminimax.experiments.reports.gathering import Panel
from fedminimax.experiments.reports.look import Look
from fedminimax.experiments.reports.tables import ResultsTable, figure
from fedminimax.experiments.sweeps.trials import spelled
from fedminimax.runs.logging.rendering import as_page
from fedminimax.runs.logging.sections import Block, Gallery, Paragraph, Picture, Section, Table
from fedminimax.utils.manifest import Manifest

CURVES = "Lines are means over seeds, in bands from the lowest to the highest. A cross ends an unfinished line."
NOTES = {
    "heat-maps": "Red frames the chosen settings. The worst fifth share the darkest colour. "
    "A star: some seed diverged, collapsed or is not done.",
    "samples": "The last samples of each line's first seed.",
}
# A label with dollar signs is not a formula, and publishers refuse a PDF with matplotlib's usual Type 3 fonts.
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,
}


class DrawnPanel(NamedTuple):
    panel: Panel
    table: ResultsTable
    # PNG files by what they show.
    curves: Mapping[str, bytes]
    others: Mapping[str, bytes]


def _blocks(drawn: DrawnPanel) -> Iterator[Block]:
    """Yield a panel's part of the page."""
    panel, table = drawn.panel, drawn.table
    yield Table(table.header, table.rows)
    yield Paragraph(table.caption, "note")
    for warning in table.warnings:
        yield Paragraph(warning, "warning")
    if table.differences:
        yield Paragraph(tables.DIFFERENCES, "note")
        yield Table(table.differences[0], table.differences[1:])
    yield Gallery([Picture(f"{panel.metric} against {cost}", png) for cost, png in drawn.curves.items()])
    yield Paragraph(CURVES, "note")
    for name, png in drawn.others.items():
        yield Gallery([Picture(name, png)])
        yield Paragraph(NOTES[name], "note")
    runs = [
        [line.label, spelled(each.tuned), run.folder.name, run.condition, figure(run.final(panel.metric))]
        for line in panel.lines
        for each in line.candidates
        for run in each.runs
    ]
    header = ["Line", "Tuned", "Folder", "State", f"Last {panel.metric}"]
    yield Table(header, runs, folded_under=f"All {len(runs):,} runs")


def write(panels: Sequence[Panel], outputs: Manifest, look: Look) -> list[DrawnPanel]:
    """Write a report in the place of the folder's last one. If any file is refused, none is written."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawn, files = _made(panels, look)
    outputs.check(*files)
    try:
        for name, content in files.items():
            outputs.write(name, content)
        outputs.remove([name for name in outputs.files() if name not in files])
    except OSError as error:
        raise DiskError(f"cannot write to {outputs.folder}: {error.strerror}. Choose another --out.") from None
    return drawn


def _made(panels: Sequence[Panel], look: Look) -> tuple[list[DrawnPanel], dict[str, bytes]]:
    styles = pictures.styles_of(panels)
    drawn: list[DrawnPanel] = []
    files: dict[str, bytes] = {}
    for panel, stem in zip(panels, stems_of(panel.title for panel in panels), strict=True):
        curves = {
            cost: _add(pictures.curves_picture([panel], cost, styles, look), files, f"{stem}-{cost}") for cost in look.x
        }
        maps = pictures.heat_maps(panel)
        others = {
            "heat-maps": pictures.heat_maps_picture(panel, maps) if maps else None,
            "samples": pictures.samples_picture(panel),
        }
        saved = {name: _add(figure, files, f"{stem}-{name}") for name, figure in others.items() if figure}
        drawn.append(DrawnPanel(panel, ResultsTable.of(panel), curves, saved))
    if len(panels) > 1:
        _add(
            pictures.curves_picture(panels, "bytes" if "bytes" in look.x else look.x[0], styles, look),
            files,
            "overview",
        )
    sections = [Section(each.table.title, _blocks(each)) for each in drawn]
    texts = {
        "tables.md": "\n".join(each.table.markdown() for each in drawn),
        "tables.tex": "\n".join(["% Needs \\usepackage{booktabs,graphicx}.", *(each.table.latex() for each in drawn)]),
        "tables.csv": tables.as_csv(panels),
        PAGE: as_page("fedminimax report", sections, "report"),
    }
    return drawn, files | {name: text.encode(errors="replace") for name, text in texts.items()}


def _add(figure: Figure, files: dict[str, bytes], stem: str) -> bytes:
    """Add a PNG and a PDF file, and return the first."""
    for kind in ("png", "pdf"):
        content = io.BytesIO()
        figure.savefig(content, format=kind, dpi=140)
        figure.set_layout_engine("none")  # Laying out takes half of the time, and once is enough.
        files[f"{stem}.{kind}"] = content.getvalue()
    return files[f"{stem}.png"]
