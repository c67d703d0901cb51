"""The report as one page that needs no other file, and runs no script."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import NamedTuple

from fedminimax.experiments.reports.lines import Panel
from fedminimax.experiments.reports.tables import ResultsTable, figure
from fedminimax.experiments.sweeps.trials import spelled
from fedminimax.runs.logging.summary import shown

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
    parts = [
        f"<h2>{escape(table.title)}</h2>",
        _table(table.header, table.rows),
        _paragraph(table.caption, "note"),
        *(_paragraph(warning, "warning") for warning in table.warnings),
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
