"""Two-way sweeps as heat maps."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from fedminimax.experiments.reports import tables
from fedminimax.experiments.reports.curves import clipped
from fedminimax.experiments.reports.lines import Candidate, Line, Panel, varying
from fedminimax.experiments.sweeps.trials import short

MOST_MAPS = 36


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


def picture(panel: Panel, maps: list[HeatMap]) -> Figure:
    columns = min(3, len(maps))
    rows = -(-len(maps) // columns)
    height, width = (max(len(list(each.axes.values())[side]) for each in maps) for side in (0, 1))
    names = max(len(clipped(short(value))) for each in maps for value in next(iter(each.axes.values())))
    size = (columns * max(3.6, 0.9 + 0.07 * names + 0.65 * width), rows * (1.3 + 0.32 * height))
    figure = Figure(figsize=size, layout="constrained")
    scale = _scale(panel, [cell.value for each in maps for cell in each.cells if math.isfinite(cell.value)])
    for place, each in enumerate(maps, start=1):
        _draw(figure.add_subplot(rows, columns, place), panel, each, scale)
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
            best_over = ", best of the rest" * (len(line.axes) > 2)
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
        for algorithm in algorithms if len(axes) == 2 else ():
            chosen = [(line, panel.chosen(line)) for line in lines if algorithm in (None, line.compared["algorithm"])]
            cells = [Cell(line.compared, candidate.mean(panel.metric), candidate) for line, candidate in chosen]
            yield HeatMap(short(algorithm or panel.title), f"test {panel.metric}", axes, cells)


def _draw(axes: Axes, panel: Panel, heat_map: HeatMap, scale: Normalize) -> None:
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
    return tables.figure(cell.value) + "*" * (candidate.count("finished") < len(candidate.runs))
