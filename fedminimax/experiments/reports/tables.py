"""How each line of a panel did on the test set, as text, Markdown, LaTeX and CSV. A label stays text in each."""

import csv
import io
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import NamedTuple

from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, with_role
from fedminimax.errors import InputError
from fedminimax.experiments.reports.gathering import WITH_A_FLAG, Candidate, Line, Panel, are_numbers
from fedminimax.experiments.reports.targets import target_of
from fedminimax.experiments.sweeps.trials import short, spelled
from fedminimax.runs.logging.summary import shown, table
from fedminimax.runs.storage.logged import COLLAPSE, Run
from fedminimax.utils.text import as_text

NOTHING = "–"
DIFFERENCES = f"The settings that differ between the lines, with {NOTHING} for one that a line does not use:"
LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "`": r"\textasciigrave{}", "-": "{-}"},
    **{"±": r"$\pm$", "≥": r"$\geq$", "≤": r"$\leq$", NOTHING: "--"},
}
SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"


@dataclass(frozen=True)
class Standing:
    """Figures are means over the seeds that finished, and NaN where there is none."""

    label: str
    chosen: str
    seeds: int
    final: float
    deviation: float
    best: float
    best_by_validation: bool
    # How many seeds reached the target, and what it took them.
    reached: int
    rounds_to_target: float
    bytes_to_target: float
    note: str


def standings(panel: Panel) -> list[Standing]:
    """The best first, unless the user has chosen an order or the metric has no direction."""
    target = target_of(panel)
    rows = [_standing(panel, line, target) for line in panel.lines]
    return rows if panel.is_ordered or not panel.direction else sorted(rows, key=lambda row: -panel.merit(row.final))


def warnings(panel: Panel) -> Iterator[str]:
    yield from _unlike_yardsticks(panel)
    if not panel.direction:
        yield f"{panel.title}: the lines are not ranked, since {panel.metric} declares no direction. {WITH_A_FLAG}"
    elif math.isnan(target_of(panel)):
        yield f"{panel.title}: no finished line ever improves on round 0, so there is no target."
    for line in panel.lines:
        chosen, who = panel.chosen(line), f"{line.label}, {panel.title}"
        if not (line.axes and chosen.finished):
            continue
        if math.isnan(chosen.validation(panel.metric)):
            yield f"{who}: its runs have no validation figure for {panel.metric}, so the first settings are shown."
        elif unfinished := line.count("unfinished"):
            yield f"{who}: {unfinished} of its runs have not finished, so the choice of settings may change."
        else:
            yield from (f"{who}: {edge}" for edge in _edges(line, chosen))
    chosen_runs = (run for line in panel.lines for run in panel.chosen(line).runs)
    yield from dict.fromkeys(each for run in chosen_runs for each in run.warnings if not each.startswith(COLLAPSE))


def _unlike_yardsticks(panel: Panel) -> Iterator[str]:
    settings = {line.label: run.settings for line in panel.lines for run in line.runs if run.settings}
    for key in with_role(Role.YARDSTICK):
        values = {label: short(own.get(key, "")) or "none" for label, own in settings.items()}
        one_each = {value: label for label, value in reversed(values.items())}
        if len(one_each) > 1:
            examples = "; ".join(f"{value} for {label}" for value, label in sorted(one_each.items()))
            yield f"{panel.title}: the lines differ in {key} ({examples}), so their figures measure different things."
    # The same settings may stand for another network in another release. Seeds may each have their own classifier.
    networks = list(filter(None, map(_networks, panel.lines)))
    if networks and not set.intersection(*networks):
        names = "; ".join(sorted(set.union(*networks)))
        yield f"{panel.title}: the lines were scored by different networks ({names}), so their figures do not compare."


def _networks(line: Line) -> set[str]:
    methods = (run.status.get("scored_with") for run in line.runs)
    return {method.partition(", ")[0] for method in methods if method}


def _edges(line: Line, chosen: Candidate) -> Iterator[str]:
    for key, choices in line.axes.items():
        value = chosen.tuned.get(key)
        if not value or not are_numbers(choices):  # A 0 switches its setting off, and nothing lies beyond that.
            continue
        for end, side, further in ((choices[0], "lowest", -1), (choices[-1], "highest", 1)):
            if value == end and _is_allowed(key, value + further * (1 if isinstance(value, int) else 1e-9)):
                yield f"the best {key}, {short(value)}, is the {side} that was tried. Widen the grid."


def _is_allowed(key: str, value: float) -> bool:
    try:
        return key not in SETTINGS or SETTINGS[key].reader(value) is not None
    except InputError:
        return False


def _standing(panel: Panel, line: Line, target: float) -> Standing:
    chosen, metric = panel.chosen(line), panel.metric
    runs = [run for run in chosen.finished if metric in run.columns]
    finals = [run.final(metric) for run in runs]
    reached = [(run, row) for run in runs if (row := _first_row_at(panel, run, target)) is not None]
    conditions = {name: chosen.count(name) for name in ("diverged", "collapsed", "unfinished")}
    notes = [f"{count} of {len(chosen.runs)} {name}" for name, count in conditions.items() if count]
    if line.count("unfinished") > conditions["unfinished"]:
        notes.append("tuning unfinished")
    return Standing(
        label=line.label,
        chosen=spelled(chosen.tuned) if runs else "",
        seeds=len(runs),
        final=_mean(finals),
        deviation=statistics.stdev(finals) if len(finals) > 1 and all(map(math.isfinite, finals)) else math.nan,
        best=_mean([_best(panel, run) for run in runs]) if panel.direction else math.nan,
        best_by_validation=all(_judge(run, metric) != metric for run in runs),
        reached=len(reached),
        rounds_to_target=_mean([run.columns["round"][row] for run, row in reached]),
        bytes_to_target=_mean([run.columns[panel.counted_bytes][row] for run, row in reached]),
        note=", ".join(notes),
    )


def _first_row_at(panel: Panel, run: Run, target: float) -> int | None:
    merits = map(panel.merit, run.columns[panel.metric])
    return next((row for row, merit in enumerate(merits) if merit >= panel.merit(target) > -math.inf), None)


def _best(panel: Panel, run: Run) -> float:
    merits = list(map(panel.merit, run.columns[_judge(run, panel.metric)]))
    return run.columns[panel.metric][merits.index(max(merits))]


def _judge(run: Run, metric: str) -> str:
    return column if (column := run.judging_column(metric)) in run.columns else metric


def _mean(values: list[float]) -> float:
    return statistics.fmean(values or [math.nan])


class ResultsTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str
    warnings: list[str]
    # The settings in which the lines differ: a header, and a row for each line. Empty if there are none.
    differences: list[list[str]]

    @classmethod
    def of(cls, panel: Panel) -> "ResultsTable":
        rows, metric = standings(panel), panel.metric
        target = target_of(panel)
        goal = "target" if math.isnan(target) else f"{'≥' if panel.higher_is_better else '≤'} {target:.12g}"
        counted = "Bytes" if panel.counted_bytes == "bytes" else "Uplink bytes"
        columns = {
            "": [row.label for row in rows],
            f"Final {metric}": [
                figure(row.final) + (f" ± {figure(row.deviation, row.final)}" if row.seeds > 1 else "") for row in rows
            ],
            "Best": [figure(row.best) for row in rows],
            f"Rounds to {goal}": [_to_target(row, f"{row.rounds_to_target:,.0f}") for row in rows],
            f"{counted} to {goal}": [_to_target(row, size(row.bytes_to_target)) for row in rows],
            "Seeds": [str(row.seeds) for row in rows],
        }
        optional = {"Chosen": [row.chosen for row in rows], "Note": [row.note for row in rows]}
        columns |= {name: cells for name, cells in optional.items() if any(cells)}
        cells = [[shown(cell) for cell in row] for row in zip(*columns.values(), strict=True)]
        notes = _caption(metric, rows), list(map(shown, warnings(panel)))
        return cls(shown(panel.title), list(columns), cells, *notes, _differences(panel))

    def text(self) -> str:
        settings = [DIFFERENCES, table(self.differences[0], self.differences[1:])] if self.differences else []
        return "\n".join([self.title, table(self.header, self.rows), *settings])

    def markdown(self) -> str:
        notes = [self.caption, *(f"Warning: {_markdown(warning)}" for warning in self.warnings)]
        notes += [DIFFERENCES, _in_markdown(self.differences)] if self.differences else []
        return "\n\n".join([f"## {_markdown(self.title)}", _in_markdown([self.header, *self.rows]), *notes]) + "\n"

    def latex(self) -> str:
        header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (self.header, *self.rows))
        columns = "l" + "r" * 5 + "l" * (len(self.header) - 6)
        opening = [r"\begin{table}", r"\centering\small", rf"\caption{{{_latex(f'{self.title}. {self.caption}')}}}"]
        body = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        comments = [f"% Warning: {_latex(warning)}" for warning in self.warnings]
        comments += [f"% {_latex(' | '.join(row))}" for row in self.differences]
        return "\n".join([*comments, *opening, SHRINK_TO_FIT + "{%", *body, r"\end{tabular}}", r"\end{table}", ""])


def _differences(panel: Panel) -> list[list[str]]:
    """A row for each setting, since there are usually more of those than lines."""
    rows = [
        [name, *(NOTHING if value is None else short(value) or "none" for value in values)]
        for name, values in panel.differences().items()
    ]
    return [list(map(shown, row)) for row in (["", *(line.label for line in panel.lines)], *rows)] if rows else []


def _in_markdown(cells: Sequence[Sequence[str]]) -> str:
    header, *rows = ("| " + " | ".join(map(_markdown, row)) + " |" for row in cells)
    return "\n".join([header, "|---" * len(cells[0]) + "|", *rows])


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
        "Rounds and bytes are means over the seeds that reach the target, and bytes count both ways "
        "unless they are named uplink."
    )


def _to_target(row: Standing, cost: str) -> str:
    if not row.reached:
        return NOTHING
    return f"{cost} ({row.reached} of {row.seeds})" if row.reached < row.seeds else cost


def _markdown(cell: str) -> str:
    # Within a word an underscore is plain already.
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _latex(cell: str) -> str:
    # Only doubled hyphens would turn into a dash.
    return re.sub(r"-(?=-)|[^-]", lambda mark: LATEX.get(mark[0], mark[0]), cell)


def _csv(cell: object) -> object:
    return as_text(cell) if isinstance(cell, str) else "" if isinstance(cell, float) and math.isnan(cell) else cell
