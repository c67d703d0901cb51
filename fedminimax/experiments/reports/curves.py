"""A panel's metric against each cost, with a band from the lowest seed to the highest."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter
from numpy.typing import NDArray

from fedminimax.experiments.reports.lines import Line, Panel

COSTS = {
    "rounds": ("round", "rounds"),
    "bytes": ("bytes", "bytes sent, both ways"),
    "gradients": ("gradients", "per-sample gradient evaluations"),
    "seconds": ("seconds", "seconds of training"),
}
LONGEST_LABEL = 44
LABELS_IN_A_COLUMN = 26
# An axis is logarithmic when what it must show differs by this factor.
WIDE = 20
# Just above a perfect AUC or accuracy, so that one has a place on a logarithmic axis.
CEILING = 1.002

Styles = Mapping[str, dict[str, Any]]


class Curve(NamedTuple):
    label: str
    cost: NDArray[np.float64]
    values: NDArray[np.float64]  # [seeds, evaluations]
    is_whole: bool


def styles_of(panels: Sequence[Panel]) -> Styles:
    """A label looks the same in every picture."""
    labels = dict.fromkeys(line.label for panel in panels for line in panel.lines)
    looks = itertools.cycle(itertools.product(("-", "--", "-.", ":"), range(10)))
    return {
        label: {"color": colormaps["tab10"](colour), "linestyle": dashes}
        for label, (dashes, colour) in zip(labels, looks, strict=False)
    }


def picture(panels: Sequence[Panel], cost: str, styles: Styles) -> Figure:
    """The panels two abreast, with one legend."""
    labels = list(dict.fromkeys(line.label for panel in panels for line in panel.lines))
    columns, legend_columns = min(2, len(panels)), -(-len(labels) // LABELS_IN_A_COLUMN)
    rows, legend_width = -(-len(panels) // columns), 0.6 + 0.07 * min(LONGEST_LABEL, max(map(len, labels)))
    height = max(3.5 * rows, 0.4 + 0.2 * len(labels) / legend_columns)
    figure = Figure(figsize=(4.6 * columns + legend_width * legend_columns, height), layout="constrained")
    for place, panel in enumerate(panels, start=1):
        _draw(figure.add_subplot(rows, columns, place), panel, cost, styles)
    handles = [Line2D([], [], **styles[label]) for label in labels]
    legend = figure.legend(
        handles, ["."] * len(labels), loc="outside right center", ncols=legend_columns, frameon=False, fontsize="small"
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(clipped(label))  # Given at once, one that starts with an underscore would be left out.
    return figure


def clipped(label: str) -> str:
    label = " ".join(label.split())
    return label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL // 2 - 1]}…{label[-LONGEST_LABEL // 2 :]}"


def _draw(axes: Axes, panel: Panel, cost: str, styles: Styles) -> None:
    column, cost_title = COSTS[cost]
    curves = [curve for line in panel.lines if (curve := _curve(panel, line, column))]
    for curve in curves:
        style, mean = styles[curve.label], curve.values.mean(0)
        axes.plot(curve.cost, mean, linewidth=1.4, **style)
        band = (curve.values.min(0), curve.values.max(0))
        axes.fill_between(curve.cost, *band, color=style["color"], alpha=0.12, linewidth=0)
        if not curve.is_whole:
            axes.plot(curve.cost[-1], mean[-1], "x", color=style["color"], clip_on=True)
    axes.set(title=clipped(panel.title), xlabel=cost_title, ylabel=panel.metric)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    ends = [curve.cost[-1] for curve in curves if curve.cost[-1] > 0]
    if ends and max(ends) > WIDE * min(ends):
        axes.set_xscale("log", nonpositive="mask")
        _plain_ticks(axes.xaxis)
    else:
        axes.margins(x=0.01)
        axes.locator_params(axis="x", nbins=6)  # Labels such as "120 MB" would touch.
    if cost in ("bytes", "gradients"):
        axes.xaxis.set_major_formatter(EngFormatter(unit="B" * (cost == "bytes")))
    _frame(axes, panel, [curve.values for curve in curves if curve.is_whole])


def _frame(axes: Axes, panel: Panel, lines: list[NDArray[np.float64]]) -> None:
    """Show the means and the best seeds of the lines that finished. A run that diverged would squeeze them flat."""
    best_of = np.max if panel.higher_is_better else np.min
    edges = [edge for seeds in lines for edge in (seeds.mean(0), best_of(seeds, axis=0))]
    if not (values := [value for edge in edges for value in edge if np.isfinite(value)]):
        return
    low, high = min(values), max(values)
    if not panel.higher_is_better and low > 0 and high > WIDE / 2 * low:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        _plain_ticks(axes.yaxis)
    elif panel.higher_is_better and low >= 0 and high <= 1 and 1 - low > WIDE / 2 * (CEILING - high):
        _magnify_near_one(axes, low, high)
    elif high > low:
        axes.set_ylim(low - 0.04 * (high - low), high + 0.04 * (high - low))


def _magnify_near_one(axes: Axes, low: float, high: float) -> None:
    """Logarithmic in what is left to 1, where a linear axis could not tell 0.98 from 0.995."""
    axes.set_yscale("function", functions=(lambda y: -np.log((CEILING - y).clip(1e-9)), lambda t: CEILING - np.exp(-t)))
    axes.set_yticks([0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 1])
    axes.set_ylim(low, CEILING - (CEILING - high) / 1.1)
    _plain_ticks(axes.yaxis)


def _plain_ticks(axis: Axis) -> None:
    """A logarithmic axis would write formulas, which are switched off."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _curve(panel: Panel, line: Line, cost: str) -> Curve | None:
    """A seed that stopped early keeps its last value. Where no seed has finished, those that have begun stand in."""
    chosen = panel.chosen(line)
    if not (runs := [run for run in chosen.finished or chosen.runs if panel.metric in run.columns]):
        return None
    rounds = np.unique([round for run in runs for round in run.columns["round"]])
    logged = np.array([np.isin(rounds, run.columns["round"]) for run in runs])
    stopped = np.array([run.has_finished & (rounds > run.final("round")) for run in runs])
    if not (shared := (logged | stopped).all(0)).any():
        return None
    costs, values = (
        np.array([np.interp(rounds[shared], run.columns["round"], run.columns[name]) for run in runs])
        for name in (cost, panel.metric)
    )
    return Curve(line.label, costs.mean(0, where=logged[:, shared]), values, bool(chosen.finished))
