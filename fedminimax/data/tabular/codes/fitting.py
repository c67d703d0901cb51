"""From what the summaries show of a column to its codes. No row is looked at."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fedminimax.data.summaries.histogram import Histogram
from fedminimax.data.tabular.codes.notation import blank_in, notation_in
from fedminimax.data.tabular.encoding import Encoding
from fedminimax.data.tabular.limits import MOST_CATEGORIES
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.words import folded

# Of one column: the values that have a code to themselves, and the ranges among which all others fall.
MOST_VALUES, FEWEST_RANGES, MOST_RANGES = 100, 8, 128
ROWS_FOR_A_RANGE = 50
FEWEST_KNOTS, MOST_KNOTS, KNOTS_IN_A_TABLE = 4, 24, 400
# Where a column's ends are not told, they are taken to lie so many deviations beyond its outermost bins.
REACH = 2.5
PLACES = 4096
# In rows. Training can raise the share of a range only if it has one.
FEWEST_IN_A_RANGE = 0.1

Ends = tuple[float, float]


@dataclass(frozen=True)
class Counts:
    """What the sites' summaries show of a column's training rows."""

    kind: str
    unit: str
    # All the rows, and those in which the cell is missing.
    rows: float
    missing: float
    histogram: Histogram
    # The rows of each category as it is spelt, and of each form (`notation.py`).
    spellings: Mapping[str, float]
    forms: Mapping[str, float]
    # Whether the histogram's outermost bins are the bounds to which the sites have capped their values.
    has_ends: bool = False
    # No value lies beyond these.
    bounds: Ends = (-math.inf, math.inf)


def fit_codes(name: str, counts: Counts, is_forced: bool, columns: int) -> Encoding:
    """Return the encoding of one of so many `columns`."""
    fitted = _of_words(counts.spellings) if counts.kind == "category" else _of_numbers(counts)
    shares = np.array(fitted["shares"]) * max(counts.rows - counts.missing, 1)
    shares = np.append(shares, [counts.missing] if counts.missing else [])
    knots = min(MOST_KNOTS, KNOTS_IN_A_TABLE // columns, round(math.sqrt(counts.rows) / 4))
    column = {"name": name, "kind": counts.kind, "flag_missing": bool(counts.missing), **fitted}
    column |= {"shares": (shares / shares.sum()).tolist(), "blank": blank_in(counts.forms, counts.kind)}
    if counts.kind == "category":
        return column
    unit = {"unit": counts.unit} if counts.unit else {}
    return column | {"knots": max(FEWEST_KNOTS, knots), "words_are_missing": is_forced} | unit


def _of_words(spellings: Mapping[str, float]) -> Encoding:
    rows, spelt = Counter[str](), dict[str, str]()
    commonest_last = sorted(spellings, key=lambda spelling: (spellings[spelling], spelling))
    for word, spelling in zip(folded(pl.Series(commonest_last, dtype=pl.String)), commonest_last, strict=True):
        rows[word] += math.ceil(spellings[spelling])
        spelt[word] = spelling
    values = sorted(sorted(rows, key=lambda word: (-rows[word], word))[:MOST_CATEGORIES])
    total = sum(rows[word] for word in values)
    return {
        "values": values,
        "spellings": [spelt[word] for word in values],
        "shares": [rows[word] / total for word in values],
    }


def _of_numbers(counts: Counts) -> Encoding:
    histogram, (notation, step) = counts.histogram, notation_in(counts.forms, counts.kind, counts.unit)
    commonest = np.argsort(-histogram.rows * histogram.repeated, kind="stable")[:MOST_VALUES]
    is_single = np.isin(np.arange(len(histogram)), commonest) & histogram.repeated
    singles = zip(_on_grid(histogram.means[is_single], step).tolist(), histogram.rows[is_single], strict=True)
    rows: dict[Ends, float] = {}
    cells = [((value, value), count) for value, count in singles]
    if not is_single.all():
        cells += _ranges(counts, is_single, step)
    for ends, count in cells:
        rows[ends] = rows.get(ends, 0) + float(count)
    ordered = sorted(rows, key=lambda ends: (sum(ends), ends))
    mean, deviation = histogram.moments() if len(histogram) else (0.0, 0.0)
    return {
        "lows": [low for low, _ in ordered],
        "highs": [high for _, high in ordered],
        "shares": [rows[ends] / sum(rows.values()) for ends in ordered],
        "step": float(step),
        "notation": notation,
        "mean": mean,
        "scale": deviation or 1.0,
    }


def _ends(counts: Counts) -> tuple[float, float]:
    """Return the lowest and the highest value. An estimate keeps the sign of the outermost bin."""
    means, reach = counts.histogram.means, (0 if counts.has_ends else REACH) * counts.histogram.deviations
    low, high = np.clip([(means - reach).min(), (means + reach).max()], *counts.bounds)
    return max(low, 0) if means[0] >= 0 else low, min(high, 0) if means[-1] <= 0 else high


def _edges(histogram: Histogram, low: float, high: float, step: float) -> Floats:
    """Return the edges of ranges that hold about as many rows each, but fewer in the tails.

    Repeated values count too, or a range would run across all of them. None counts for more than a range's rows.
    """
    weighed = replace(
        histogram, rows=np.where(histogram.repeated, histogram.rows.clip(max=ROWS_FOR_A_RANGE), histogram.rows)
    )
    spreads = _spreads(histogram, low, high, step)
    around = np.linspace(-3, 3, max(7, PLACES // len(histogram)))
    places = np.unique((histogram.means[:, None] + spreads[:, None] * around).clip(low, high))
    below = _rows_below(places, weighed, spreads)
    count = int(np.clip(weighed.rows.sum() // ROWS_FOR_A_RANGE, FEWEST_RANGES, MOST_RANGES))
    levels = (1 - np.cos(np.linspace(0, np.pi, count + 1))) / 2
    edges = np.interp(below[0] + levels * (below[-1] - below[0]), below, places)
    if step:
        inner = np.ceil(edges[0] / step - 1e-6) * step, np.floor(edges[-1] / step + 1e-6) * step
        edges = _on_grid(np.append(edges[:-1].clip(*inner), inner[1] + step), step)
    return np.unique(edges)


def _ranges(counts: Counts, is_single: NDArray[np.bool_], step: float) -> list[tuple[Ends, float]]:
    """Return the ends and the rows of the ranges, for the values that have no code to themselves."""
    rest, singles, (low, high) = counts.histogram[~is_single], counts.histogram.means[is_single], _ends(counts)
    edges = _edges(counts.histogram, low, high, step)
    if len(edges) == 1:
        return [((float(edges[0]), float(edges[0])), rest.rows.sum())]
    rows = np.diff(_rows_below(edges - step / 2, rest, _spreads(rest, low, high, step))).clip(min=FEWEST_IN_A_RANGE)
    lows, highs = edges[:-1], _on_grid(edges[1:] - step, step)
    taken = np.diff(singles.searchsorted(edges - step / 2))
    has_room = taken < np.rint(np.diff(edges) / step) if step else np.ones(len(rows), bool)
    ends = zip(lows[has_room].tolist(), highs[has_room].tolist(), strict=True)
    return list(zip(ends, (rows[has_room] * rest.rows.sum() / rows[has_room].sum()).tolist(), strict=True))


def _spreads(histogram: Histogram, low: float, high: float, step: float) -> Floats:
    return np.maximum(histogram.deviations, max(step / 4, 1e-9 * (high - low), 1e-300))


def _rows_below(values: Floats, histogram: Histogram, spreads: Floats) -> Floats:
    """Each bin stands for a normal distribution around its mean."""
    from scipy.special import ndtr  # Only a generator's run should wait for it.

    return ndtr((values[:, None] - histogram.means) / spreads) @ histogram.rows


def _on_grid(values: Floats, step: float) -> Floats:
    """Dividing by the inverse of a step such as 0.1 gives the float that reading its decimals does."""
    if not step:
        return values
    steps = np.rint(values / step)
    return steps / round(1 / step) if step < 1 else steps * step
