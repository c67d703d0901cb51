"""A report's files, among them one page that needs no other file and runs no script."""

import base64
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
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
from fedminimax.runs.logging.summary import shown
from fedminimax.utils.outputs import Outputs

HEAD = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fedminimax report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: white; max-width: 1400px; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 2em }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .25em .8em; text-align: left; border-bottom: 1px solid #ddd }
.curves { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 520px), 1fr)); gap: 1em }
img { max-width: 100%; zoom: .7 }
.note { color: #666 }
.warning { background: #fff4d6; padding: .3em .8em; margin: .3em 0 }
</style>
<h1>fedminimax report</h1>
"""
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


class Section(NamedTuple):
    panel: Panel
    table: ResultsTable
    # PNG files by what they show.
    curves: Mapping[str, bytes]
    others: Mapping[str, bytes]


def page(sections: Iterable[Section]) -> str:
    return HEAD + "".join(map(_section, sections)) + "</html>\n"


def _section(section: Section) -> str:
    panel, table = section.panel, section.table
    curves = "".join(_image(png, f"{panel.metric} against {cost}") for cost, png in section.curves.items())
    runs = [
        [line.label, spelled(each.tuned), run.folder.name, run.condition, figure(run.final(panel.metric))]
        for line in panel.lines
        for each in line.candidates
        for run in each.runs
    ]
    differences = table.differences
    parts = [
        f"<h2>{escape(table.title)}</h2>",
        _table(table.header, table.rows),
        _paragraph(table.caption, "note"),
        *(_paragraph(warning, "warning") for warning in table.warnings),
        *([_paragraph(tables.DIFFERENCES, "note"), _table(differences[0], differences[1:])] if differences else []),
        f'<div class="curves">{curves}</div>',
        _paragraph(CURVES, "note"),
        *(_image(png, name) + _paragraph(NOTES[name], "note") for name, png in section.others.items()),
        f"<details><summary>All {len(runs):,} runs</summary>",
        _table(["Line", "Tuned", "Folder", "State", f"Last {panel.metric}"], runs),
        "</details>",
    ]
    return "\n".join(parts) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(shown(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    return f'<div class="table"><table>\n{row(header, "th")}{"".join(row(cells, "td") for cells in rows)}</table></div>'


def _paragraph(text: str, kind: str) -> str:
    return f'<p class="{kind}">{escape(text)}</p>'


def _image(png: bytes, description: str) -> str:
    return f'<div><img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png).decode()}"></div>'


def write(panels: Sequence[Panel], outputs: Outputs, look: Look) -> list[Section]:
    """The new report takes the place of the folder's last one. If any file is refused, none is written."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        sections, files = _made(panels, look)
    outputs.check(*files)
    try:
        for name, content in files.items():
            outputs.write(name, content)
        outputs.remove(name for name in outputs.names() if name not in files)
    except OSError as error:
        raise DiskError(f"cannot write to {outputs.folder}: {error.strerror}. Choose another --out.") from None
    return sections


def _made(panels: Sequence[Panel], look: Look) -> tuple[list[Section], dict[str, bytes]]:
    styles, sections, files = pictures.styles_of(panels), [], dict[str, bytes]()
    for panel, stem in zip(panels, stems_of(panel.title for panel in panels), strict=True):
        drawn = {
            cost: _add(pictures.curves_picture([panel], cost, styles, look), files, f"{stem}-{cost}") for cost in look.x
        }
        maps = pictures.heat_maps(panel)
        others = {
            "heat-maps": pictures.heat_maps_picture(panel, maps) if maps else None,
            "samples": pictures.samples_picture(panel),
        }
        saved = {name: _add(figure, files, f"{stem}-{name}") for name, figure in others.items() if figure}
        sections.append(Section(panel, tables.ResultsTable.of(panel), drawn, saved))
    if len(panels) > 1:
        _add(
            pictures.curves_picture(panels, "bytes" if "bytes" in look.x else look.x[0], styles, look),
            files,
            "overview",
        )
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
