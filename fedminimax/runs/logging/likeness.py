"""Real rows beside generated ones, as pictures. Names and cells are users' text, and are never read as mathematics."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from fedminimax.runs.logging.charts import as_png

MOST_COLUMNS, ACROSS = 24, 4
MOST_SIGNALS, MOST_CHANNELS = 6, 4
LONGEST_TITLE, LONGEST_TICK = 32, 18
SIDES = ("real", "generated")

Json = Mapping[str, Any]


def pictures_of(likeness: Json) -> dict[str, bytes]:
    """Return those that this part of a report has figures for, by name."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 8}):
        pictures = {"columns": _columns(likeness["columns"])}
        return pictures | ({"pairs": _pairs(likeness["pairs"])} if likeness.get("pairs") else {})


def arrays_picture(sides: Mapping[str, Tensor]) -> bytes:
    """Return points by their first two values, or a few signals channel by channel. Each side has a column."""
    first = next(iter(sides.values()))
    is_flat = first.dim() == 2
    lines = 1 if is_flat else min(first.shape[1], MOST_CHANNELS)
    figure = Figure(figsize=(4.2 * len(sides), 4 if is_flat else 0.6 + 1.8 * lines), layout="constrained")
    grid = figure.subplots(lines, len(sides), sharex=True, sharey="row", squeeze=False)
    for column, (side, arrays) in zip(grid.T, sides.items(), strict=True):
        column[0].set_title(side)
        if not is_flat:
            for channel, axes in enumerate(column):
                axes.plot(arrays[:MOST_SIGNALS, channel].T.numpy(), linewidth=1)
                axes.set_ylabel(f"x[{channel}]")
            column[-1].set_xlabel("step")
        elif arrays.shape[1] == 1:
            column[0].hist(arrays[:, 0].nan_to_num(0, 0, 0).numpy(), bins=50)
        else:
            column[0].scatter(*arrays[:, :2].T.numpy(), s=4, alpha=0.4, linewidths=0)
            column[0].set(xlabel="x[0]", ylabel="x[1]")
    return as_png(figure)


def _columns(columns: Sequence[Json]) -> bytes:
    """Of many columns, those that differ most are drawn."""
    furthest = sorted(range(len(columns)), key=lambda place: -columns[place]["distance"])[:MOST_COLUMNS]
    across = min(ACROSS, len(furthest))
    down = math.ceil(len(furthest) / across)
    figure = Figure(figsize=(3 * across, 0.4 + 2.3 * down), layout="constrained")
    for number, place in enumerate(sorted(furthest), 1):
        column, axes = columns[place], figure.add_subplot(down, across, number)
        places = np.arange(len(column["bins"]))
        for side, shift in zip(SIDES, (-0.2, 0.2), strict=True):
            axes.bar(places + shift, column[side], 0.4, label=f"share of the {side} rows" if number == 1 else None)
        axes.set_xticks(places, _ticks(column["bins"]), rotation=60, ha="right", rotation_mode="anchor", fontsize=6)
        axes.set_title(f"{column['name'][:LONGEST_TITLE]} ({column['distance']:.3f})")
    figure.legend(loc="outside upper center", ncols=2)
    return as_png(figure)


def _pairs(pairs: Sequence[Json]) -> bytes:
    figure = Figure(figsize=(3 * len(pairs), 5.6), layout="constrained")
    grid = figure.subplots(len(SIDES), len(pairs), squeeze=False)
    for column, pair in zip(grid.T, pairs, strict=True):
        highest = max(np.max(pair[side]) for side in SIDES)
        for axes, side in zip(column, SIDES, strict=True):
            # The square root lets a thin cell show beside a full one.
            axes.imshow(np.sqrt(pair[side]), cmap="Blues", vmin=0, vmax=math.sqrt(highest), aspect="auto")
            down, across = map(_ticks, pair["bins"])
            axes.set_yticks(range(len(down)), down, fontsize=6)
            axes.set_xticks(range(len(across)), across, rotation=60, ha="right", rotation_mode="anchor", fontsize=6)
            axes.set(title=side, ylabel=pair["names"][0][:LONGEST_TITLE], xlabel=pair["names"][1][:LONGEST_TITLE])
    return as_png(figure)


def _ticks(names: Sequence[str]) -> list[str]:
    return [name if len(name) <= LONGEST_TICK else f"{name[: LONGEST_TICK - 1]}…" for name in names]
