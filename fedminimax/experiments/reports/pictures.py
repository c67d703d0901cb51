"""A report's pictures: the metric against each cost, two-way sweeps as heat maps, and each generator's samples."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter
from numpy.typing import NDArray
from PIL import Image

from fedminimax.errors import InputError
from fedminimax.experiments.reports import tables
from fedminimax.experiments.reports.gathering import Candidate, Line, Panel, varying
from fedminimax.experiments.reports.look import COSTS, Look
from fedminimax.experiments.sweeps.trials import short
from fedminimax.runs.storage.contents import SAMPLES
from fedminimax.runs.storage.logged import Run
from fedminimax.utils.outputs import named

DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)), (0, (1, 2.5)))
MARKERS = "osD^vP<>*hX"
MARKERS_ON_A_LINE = 6
# What the title of an axis says of its scale.
SCALES = {"linear": "", "log": " (log scale)", "function": " (log scale of the gap to 1)"}
LONGEST_LABEL = 44
LABELS_IN_A_COLUMN = 26
# An axis is logarithmic when what it must show differs by this factor.
WIDE = 10
# Just above a perfect AUC or accuracy, so that one has a place on a logarithmic axis.
CEILING = 1.002

Styles = Mapping[str, dict[str, Any]]
MOST_MAPS = 36


class Curve(NamedTuple):
    label: str
    cost: NDArray[np.float64]
    values: NDArray[np.float64]  # [seeds, evaluations]
    is_whole: bool


def styles_of(panels: Sequence[Panel]) -> Styles:
    """A label looks the same in every picture."""
    labels = dict.fromkeys(line.label for panel in panels for line in panel.lines)
    # The counts of colours, dashes and markers share no factor, and each tells neighbours apart in grey too.
    looks = zip(*map(itertools.cycle, (range(10), DASHES, MARKERS)), strict=False)
    return {
        label: {"color": colormaps["tab10"](colour), "linestyle": dashes, "marker": marker, "markersize": 4}
        for label, (colour, dashes, marker) in zip(labels, looks, strict=False)
    }


def curves_picture(panels: Sequence[Panel], cost: str, styles: Styles, look: Look) -> Figure:
    """The panels two abreast, with one legend. In a picture of a given size, it goes where it hides the least."""
    labels = list(dict.fromkeys(line.label for panel in panels for line in panel.lines))
    columns, legend_columns = min(2, len(panels)), -(-len(labels) // LABELS_IN_A_COLUMN)
    rows, legend_width = -(-len(panels) // columns), 0.8 + 0.07 * min(LONGEST_LABEL, max(map(len, labels)))
    width, height = (
        4.6 * columns + legend_width * legend_columns,
        max(3.5 * rows, 0.4 + 0.2 * len(labels) / legend_columns),
    )
    if look.size:
        width, height = look.size[0] * columns, look.size[1] * rows
    figure = Figure(figsize=(width, height), layout="constrained")
    for place, panel in enumerate(panels, start=1):
        _draw_curves(figure.add_subplot(rows, columns, place), panel, cost, styles, look)
    entries = [Line2D([], [], **styles[label]) for label in labels], ["."] * len(labels)
    style: dict[str, Any] = {"ncols": legend_columns, "fontsize": "small", "handlelength": 3}
    if look.size:
        legend = figure.axes[0].legend(*entries, loc="best", **style)
        legend.set_in_layout(False)
    else:
        legend = figure.legend(*entries, loc="outside right center", frameon=False, **style)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(clipped(label))  # Given at once, one that starts with an underscore would be left out.
    return figure


def clipped(label: str) -> str:
    label = " ".join(label.split())
    return label if len(label) <= LONGEST_LABEL else f"{label[: LONGEST_LABEL // 2 - 1]}…{label[-LONGEST_LABEL // 2 :]}"


def _draw_curves(axes: Axes, panel: Panel, cost: str, styles: Styles, look: Look) -> None:
    column, cost_title = COSTS[cost]
    curves = [curve for line in panel.lines if (curve := _curve(panel, line, column))]
    for place, curve in enumerate(curves):
        style, mean = styles[curve.label], curve.values.mean(0)
        # A few markers, staggered so that lines which coincide do not hide them.
        every = max(1, len(mean) // MARKERS_ON_A_LINE)
        axes.plot(curve.cost, mean, linewidth=1.4, markevery=(place % every, every), **style)
        band = (curve.values.min(0), curve.values.max(0))
        axes.fill_between(curve.cost, *band, color=style["color"], alpha=0.12, linewidth=0)
        if not curve.is_whole:
            axes.plot(curve.cost[-1], mean[-1], "x", color=style["color"], clip_on=True)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    ends = [curve.cost[-1] for curve in curves if curve.cost[-1] > 0]
    if ends and (look.x_scale == "log" or (look.x_scale == "auto" and max(ends) > WIDE * min(ends))):
        axes.set_xscale("log", nonpositive="mask")
        _plain_ticks(axes.xaxis)
    else:
        axes.margins(x=0.01)
        # Labels such as "120 MB" would touch.
        axes.locator_params(axis="x", nbins=min(6, int(1.2 * look.size[0])) if look.size else 6)
    if column not in ("round", "seconds"):
        axes.xaxis.set_major_formatter(EngFormatter(unit="B" if column.startswith("bytes") else ""))
    _frame(axes, panel, [curve.values for curve in curves if curve.is_whole], look.y_scale)
    axes.set(xlabel=cost_title + SCALES[axes.get_xscale()], ylabel=panel.metric + SCALES[axes.get_yscale()])
    axes.set_title(clipped(panel.title))


def _frame(axes: Axes, panel: Panel, lines: list[NDArray[np.float64]], scale: str) -> None:
    """Show the means and the best seeds of the lines that finished. A run that diverged would squeeze them flat."""
    best_of = np.max if panel.higher_is_better else np.min
    edges = [edge for seeds in lines for edge in (seeds.mean(0), best_of(seeds, axis=0))]
    if not (values := [value for edge in edges for value in edge if np.isfinite(value)]):
        return
    low, high = min(values), max(values)
    if scale == "log" and low <= 0:
        raise InputError(f"{panel.metric} goes down to {low:.3g}, which no logarithmic axis shows. Change --y-scale.")
    if scale == "log" or (scale == "auto" and not panel.higher_is_better and low > 0 and high > WIDE / 2 * low):
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
        _plain_ticks(axes.yaxis)
    elif (
        scale == "auto" and panel.higher_is_better and low >= 0 and high <= 1 and 1 - low > WIDE / 2 * (CEILING - high)
    ):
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


class Cell(NamedTuple):
    place: dict[str, Any]
    value: float
    candidate: Candidate
    is_chosen: bool = False


class HeatMap(NamedTuple):
    title: str
    shows: str
    # The rows' key, then the columns', each with its values.
    axes: dict[str, list[Any]]
    cells: list[Cell]


def heat_maps(panel: Panel) -> list[HeatMap]:
    maps = [*_of_tuning(panel), *_of_comparisons(panel)]
    return [each for each in maps if any(run.columns for cell in each.cells for run in cell.candidate.runs)][:MOST_MAPS]


def heat_maps_picture(panel: Panel, maps: list[HeatMap]) -> Figure:
    columns = min(3, len(maps))
    rows = -(-len(maps) // columns)
    height, width = (max(len(list(each.axes.values())[side]) for each in maps) for side in (0, 1))
    names = max(len(clipped(short(value))) for each in maps for value in next(iter(each.axes.values())))
    size = (columns * max(3.6, 0.9 + 0.07 * names + 0.65 * width), rows * (1.3 + 0.32 * height))
    figure = Figure(figsize=size, layout="constrained")
    scale = _scale(panel, [cell.value for each in maps for cell in each.cells if math.isfinite(cell.value)])
    for place, each in enumerate(maps, start=1):
        _draw_heat_map(figure.add_subplot(rows, columns, place), panel, each, scale)
    return figure


def _of_tuning(panel: Panel) -> Iterator[HeatMap]:
    """A map for each line with several tuned settings. Lines with the same single one are the rows of a map."""

    def cells(line: Line) -> list[Cell]:
        chosen = panel.chosen(line)
        return [
            Cell({"": line.label} | each.tuned, each.validation(panel.metric), each, each is chosen)
            for each in line.candidates
        ]

    shows, by_setting = f"validation {panel.metric}", defaultdict(list)
    for line in panel.lines:
        if len(line.axes) == 1:
            by_setting[next(iter(line.axes))].append(line)
        elif line.axes:
            best_over = ", best of the rest" if len(line.axes) > 2 else ""
            yield HeatMap(line.label, shows + best_over, dict(list(line.axes.items())[:2]), cells(line))
    for key, lines in by_setting.items():
        own = [cell for line in lines for cell in cells(line)]
        axes = {"": [line.label for line in lines], key: varying([cell.place for cell in own])[key]}
        yield HeatMap(panel.title, shows, axes, own)


def _of_comparisons(panel: Panel) -> Iterator[HeatMap]:
    """A map for each group that compares two settings, or for each of its algorithms if that is a third."""
    groups = defaultdict(list)
    for line in panel.lines:
        groups[line.origin].append(line)
    for lines in groups.values():
        axes = varying([line.compared for line in lines])
        algorithms = axes.pop("algorithm") if len(axes) == 3 and "algorithm" in axes else [None]
        if len(axes) != 2:
            continue
        for algorithm in algorithms:
            chosen = [(line, panel.chosen(line)) for line in lines if algorithm in (None, line.compared["algorithm"])]
            cells = [Cell(line.compared, candidate.mean(panel.metric), candidate) for line, candidate in chosen]
            yield HeatMap(short(algorithm or panel.title), f"test {panel.metric}", axes, cells)


def _draw_heat_map(axes: Axes, panel: Panel, heat_map: HeatMap, scale: Normalize) -> None:
    (down, rows), (across, columns) = heat_map.axes.items()
    # Where several fall on one square, the last stays.
    ranked = sorted(heat_map.cells, key=lambda cell: (cell.is_chosen, panel.merit(cell.value)))
    squares = {
        (rows.index(cell.place[down]), columns.index(cell.place[across])): cell
        for cell in ranked
        if down in cell.place and across in cell.place
    }
    colours = colormaps["viridis" if panel.higher_is_better else "viridis_r"]
    for (row, column), cell in squares.items():
        colour = colours(scale(cell.value)) if math.isfinite(cell.value) else (0.9, 0.9, 0.9)
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=colour, edgecolor="white"))
        ink = "black" if np.dot(colour[:3], (0.3, 0.59, 0.11)) > 0.5 else "white"
        axes.text(column, row, _text(cell), ha="center", va="center", color=ink, fontsize="small")
        if cell.is_chosen and cell.candidate.finished:
            frame = Rectangle((column - 0.46, row - 0.44), 0.92, 0.88, fill=False, edgecolor="red", linewidth=1.5)
            axes.add_patch(frame).set_zorder(2)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5), xlabel=across, ylabel=down)
    axes.set_xticks(range(len(columns)), [clipped(short(value)) for value in columns], fontsize="small")
    axes.set_yticks(range(len(rows)), [clipped(short(value)) for value in rows], fontsize="small")
    axes.set_title(f"{clipped(heat_map.title)}\n{heat_map.shows}", fontsize="medium")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _scale(panel: Panel, values: list[float]) -> Normalize:
    """One scale for all the maps. The worst fifth share a colour, or a collapsed run would make the rest look alike."""
    values = sorted(values, key=panel.merit)[len(values) // 5 :]
    low, high = min(values, default=0), max(values, default=1)
    is_wide = not panel.higher_is_better and 0 < 100 * low < high
    return (LogNorm if is_wide else Normalize)(low, high)


def _text(cell: Cell) -> str:
    candidate = cell.candidate
    if not candidate.finished:
        return "diverged" if candidate.count("diverged") else tables.NOTHING
    return tables.figure(cell.value) + ("*" if candidate.count("finished") < len(candidate.runs) else "")


def samples_picture(panel: Panel) -> Figure | None:
    """Each line's last grid on its first seed, so that no seed is picked for its looks."""
    grids: dict[str, tuple[Run, Path]] = {}
    for line in panel.lines:
        chosen = panel.chosen(line)
        run = (chosen.finished or chosen.runs)[0]
        if files := named(run.folder, SAMPLES):
            grids[line.label] = run, files[-1]
    if not grids:
        return None
    columns = min(4, len(grids))
    rows = -(-len(grids) // columns)
    figure = Figure(figsize=(2.8 * columns, 3.2 * rows), layout="constrained")
    for place, (label, (run, file)) in enumerate(grids.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        try:
            with Image.open(file) as image:
                axes.imshow(image.convert("RGB"), interpolation="nearest")
        except OSError:
            raise InputError(f"{file} is not a whole picture. Remove it.") from None
        state = f", {run.condition}" if run.condition != "finished" else ""
        axes.set_title(
            f"{clipped(label)}\n{panel.metric} {tables.figure(run.final(panel.metric))}{state}", fontsize="small"
        )
        axes.set_axis_off()
    return figure
