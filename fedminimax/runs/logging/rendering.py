"""Printing sections, to the terminal or as a page. In both, a name from a user's file stays text."""

import base64
import math
from collections.abc import Iterable, Sequence

from fedminimax.runs.logging.sections import Cell, Paragraph, Section, Table


def for_terminal(sections: Iterable[Section]) -> str:
    """Return the paragraphs and tables, without titles or pictures."""
    lines = []
    for section in sections:
        for block in section.blocks:
            if isinstance(block, Paragraph):
                lines.append(shown(block.text))
            elif isinstance(block, Table):
                lines.append(table(block.header, block.rows))
    return "\n".join(lines)


def as_page(title: str, sections: Iterable[Section], command: str) -> str:
    """Return an HTML page that needs no other file and runs no script. It names the `command` that wrote it."""
    import jinja2  # A training run need not wait for it.

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedminimax.runs.logging", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["shown"] = shown
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    templates.tests["paragraph"] = lambda block: isinstance(block, Paragraph)
    templates.tests["table"] = lambda block: isinstance(block, Table)
    return templates.get_template("page.html.jinja").render(title=title, sections=sections, command=command)


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> str:
    """Return the cells as text, in aligned columns."""
    cells = [[shown(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def shown(cell: Cell) -> str:
    """Return a cell as text. A figure keeps its leading digits, whatever its unit."""
    if isinstance(cell, str):
        return cell if cell.isprintable() else repr(cell)  # A name from a file must not steer the terminal.
    if cell is None or math.isnan(cell):
        return "undefined"
    if isinstance(cell, int):
        return f"{cell:,}"
    if cell == 0 or 0.01 <= abs(cell) < 1000:
        return f"{cell:.3f}"
    return f"{cell:,.0f}" if 1000 <= abs(cell) < 1e12 else f"{cell:.2g}"
