"""The standings as text, Markdown, LaTeX and CSV. A label stays text in each."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import NamedTuple

from fedminimax.experiments.reports.lines import Panel
from fedminimax.experiments.reports.standings import Standing, standings, target_of, warnings
from fedminimax.runs.logging.summary import shown, table
from fedminimax.utils.text import as_text

NOTHING = "–"
LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "`": r"\textasciigrave{}", "-": "{-}"},
    **{"±": r"$\pm$", "≥": r"$\geq$", "≤": r"$\leq$", NOTHING: "--"},
}
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


class ResultsTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str
    warnings: list[str]

    @classmethod
    def of(cls, panel: Panel) -> "ResultsTable":
        rows, metric = standings(panel), panel.metric
        goal = f"{'≥' if panel.higher_is_better else '≤'} {target_of(panel):g}"
        columns = {
            "": [row.label for row in rows],
            f"Final {metric}": [
                figure(row.final) + f" ± {figure(row.deviation, row.final)}" * (row.seeds > 1) for row in rows
            ],
            "Best": [figure(row.best) for row in rows],
            f"Rounds to {goal}": [_to_target(row, f"{row.rounds_to_target:,.0f}") for row in rows],
            f"Bytes to {goal}": [_to_target(row, size(row.bytes_to_target)) for row in rows],
            "Seeds": [str(row.seeds) for row in rows],
        }
        optional = {"Chosen": [row.chosen for row in rows], "Note": [row.note for row in rows]}
        columns |= {name: cells for name, cells in optional.items() if any(cells)}
        cells = [[shown(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
        return cls(shown(panel.title), list(columns), cells, _caption(metric, rows), list(map(shown, warnings(panel))))

    def text(self) -> str:
        return f"{self.title}\n{table(self.header, self.rows)}"

    def markdown(self) -> str:
        header, *rows = ("| " + " | ".join(map(_markdown, row)) + " |" for row in (self.header, *self.rows))
        rule = "|---" * len(self.header) + "|"
        notes = [self.caption, *(f"Warning: {_markdown(warning)}" for warning in self.warnings)]
        return "\n\n".join([f"## {_markdown(self.title)}", "\n".join([header, rule, *rows]), *notes]) + "\n"

    def latex(self) -> str:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (self.header, *self.rows))
        columns = "l" + "r" * 5 + "l" * (len(self.header) - 6)
        opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{_latex(f'{self.title}. {self.caption}')}}}"]
        body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        comments = [f"% Warning: {_latex(warning)}" for warning in self.warnings]
        return "\n".join([*comments, *opening, SHRINK_TO_FIT + "{%", *body, r"\end{tabular}}", r"\end{table}", ""])


def as_csv(panels: Sequence[Panel]) -> str:
    """With every digit, for further work."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["panel", "metric", "target", *(field.name for field in fields(Standing))])
    for panel in panels:
        for row in standings(panel):
            writer.writerow(map(_csv, [panel.title, panel.metric, target_of(panel), *asdict(row).values()]))
    return text.getvalue()


def figure(value: float, like: float | None = None) -> str:
    """With as many digits as suit `like`."""
    scale = abs(value if like is None else like)
    if math.isnan(value):
        return NOTHING
    if 0 < scale < 0.01 or scale >= 1e6:
        return f"{value:.1e}"
    return f"{value:,.{4 if 0.99 <= scale <= 1 else 3 if scale < 10 else 1}f}"


def size(count: float) -> str:
    power = min(4, int(math.log10(max(1, count * 1.0005)) // 3)) if math.isfinite(count) else 0
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _caption(metric: str, rows: Sequence[Standing]) -> str:
    source, best = "Test", "the peak of the test curve for runs with no validation rows, which flatters them"
    if metric == "train_loss":
        source, best = "Training", "the lowest point of the curve"
    elif all(row.best_by_validation for row in rows):
        best = "at the round that validation picks"
    return (
        f"{source} figures: mean ± standard deviation over seeds. Best is {best}. "
        "Rounds and bytes are means over the seeds that reach the target, and bytes count both ways."
    )


def _to_target(row: Standing, cost: str) -> str:
    return cost + f" ({row.reached} of {row.seeds})" * (row.reached < row.seeds) if row.reached else NOTHING


def _markdown(cell: str) -> str:
    # Within a word an underscore is plain already.
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(cell: str) -> str:
    # Only doubled hyphens would turn into a dash.
    return re.sub(r"-(?=-)|[^-]", lambda mark: LATEX.get(mark[0], mark[0]), cell)


def _csv(cell: object) -> object:
    return as_text(cell) if isinstance(cell, str) else "" if isinstance(cell, float) and math.isnan(cell) else cell
