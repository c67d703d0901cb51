"""A summary as entries that add up, and the one summary that their sum stands for."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from fedminimax.data.schema import Summary
from fedminimax.data.summaries import tallies
from fedminimax.data.summaries.columns import ColumnSummary
from fedminimax.data.summaries.histogram import Bin
from fedminimax.utils.entries import FRACTION_BITS, VALUES, Entries, Key, fixed, floating

# Sums of values and of squares keep so many bits of their spread, which is a few less than a float has.
SPREAD_BITS = 44


def outline_of(summary: Summary, has_fixed_columns: bool) -> Summary:
    """What is told in the clear: the sizes of the splits, the names of several labels, and how columns were read."""
    sizes, columns = np.array(summary.sizes), {}
    for name, column in summary.columns.items() if has_fixed_columns else ():
        present = summary.sizes[0] * bool(column.kind)
        columns[name] = ColumnSummary(
            present, summary.sizes[0] - present, column.unfit, kind=column.kind, unit=column.unit
        )
    if not summary.is_multilabel:
        return Summary([""], sizes[:, None], columns, shape=summary.shape)
    counts = np.zeros_like(summary.counts)
    counts[..., -1] = sizes[:, None]
    return Summary(summary.labels, counts, columns, shape=summary.shape)


def entries_of(summary: Summary) -> dict[Key, list[int]]:
    entries: dict[Key, list[int]] = defaultdict(lambda: [0] * VALUES)
    for key, values in _entries(summary):
        for place, value in enumerate(values):
            entries[key][place] += int(value)
    return dict(entries)


def shares_of(summary: Summary, whole: int, secret: np.random.Generator) -> dict[Key, list[int]]:
    """Return the labels' shares of the training rows, counted out of `whole`, as a bootstrap sample has them.

    With the sites' sizes and the pooled counts, a sum of their true shares could be solved for a site's own counts.
    """
    counts, rows = summary.counts[0] if summary.is_multilabel else summary.counts[:1], summary.sizes[0]
    kept = counts.clip(max=1)  # No label's share may fall to zero by chance.
    rest = counts - kept
    drawn = kept + secret.multinomial(rest.sum(1), rest / rest.sum(1, keepdims=True).clip(min=1))
    shares = np.diff(np.rint(drawn.cumsum(1) * whole / rows), prepend=0).reshape(len(summary.labels), -1)
    return {
        ("share", label, side): [int(share)]
        for label, own in zip(summary.labels, shares, strict=True)
        for side, share in enumerate(own)
    }


def _entries(summary: Summary) -> Iterator[tuple[Key, Sequence[Any]]]:
    counts = summary.counts if summary.is_multilabel else summary.counts[..., None]
    for place, label in enumerate(summary.labels):
        yield ("place", label), (1, place)
        for side in range(counts.shape[-1]):
            yield ("label", label, side), counts[:, place, side].tolist()
    # A group that is named by itself has no rows, so the second value keeps its entry.
    yield from ((("group", name), (rows, int(not rows))) for name, rows in summary.subgroups.items())
    sketch = list(map(fixed, summary.group_sketch))
    yield from ((("sketch", start), sketch[start : start + VALUES]) for start in range(0, len(sketch), VALUES))
    for name, column in summary.columns.items():
        yield ("rows", name), (column.present, column.missing, column.timed)
        yield ("kind", name, column.kind, column.unfit, *filter(None, [column.unit])), (column.present,)
        yield from ((("word", name, word), (rows,)) for word, rows in column.categories.items())
        if column.moments:
            whole = Bin(column.present, *column.moments)
            yield ("moments", name, _power(whole)), _sums(whole)
        for each in column.bins:
            yield key_of_bin(name, each), _sums(each) if each.deviation else (each.rows,)
    for name, tally in summary.tallies.items():
        yield ("variance", name), (fixed(tally.deviation**2),)
        slots = enumerate(tally.sums.T.tolist())
        yield from ((("slot", name, slot), list(map(fixed, sums))) for slot, sums in slots if any(sums))
        yield from ((("word", name, word), (fixed(rows),)) for word, rows in tally.words.items())


def key_of_bin(column: str, told: Bin) -> Key:
    return key_of_range(column, told) if told.deviation else ("value", column, told.mean.hex())


def key_of_range(column: str, told: Bin) -> Key:
    return "bin", column, int(np.sign(told.mean)), math.frexp(told.mean)[1], _power(told)


def _power(told: Bin) -> int:
    """Return the power of two that is the unit of a bin's sums."""
    return 64 * round(math.frexp(max(abs(told.mean), told.deviation))[1] / 64)


def _sums(told: Bin) -> tuple[int, int, int]:
    """Return the rows, and the sums of the values and of their squares in a unit that suits their size.

    The rounding errors of the mean and the deviation are taken off, since a site's own sum can be told from them.
    """
    mean, deviation = (fixed(math.ldexp(value, -_power(told))) for value in told[1:])
    total = _rounded(Fraction(told.rows * mean), told.rows * deviation)
    spread = told.rows * deviation**2
    return told.rows, total, _rounded(Fraction(total**2, told.rows) + spread, spread)


def _rounded(value: Fraction, spread: int) -> int:
    step = 1 << max(0, spread.bit_length() - SPREAD_BITS)
    return round(value / step) * step


def _bin(power: int, rows: int, total: int, squares: int) -> Bin:
    mean, variance = Fraction(total, rows), Fraction(squares * rows - total**2, rows**2)
    return Bin(
        rows, *(math.ldexp(each, power - FRACTION_BITS) for each in (mean, math.sqrt(max(0.0, float(variance)))))
    )


def without(entries: Entries, own: Entries) -> dict[Key, list[int]]:
    zeros = [0] * VALUES
    return {key: [a - b for a, b in zip(values, own.get(key, zeros), strict=True)] for key, values in entries.items()}


def summary_of(entries: Entries, outline: Summary, sites: int, has_fixed_columns: bool) -> Summary:
    """As one site would tell it that had the rows of all. `outline` is that of any of them."""
    by_kind = _by_kind(entries)
    labels = list(outline.labels) if outline.is_multilabel else _ordered(by_kind["place"], sites)
    counts = _counts(by_kind["label"], labels, outline)
    groups = {name: own[()][0] for name, own in by_kind["group"].items() if any(own[()])}
    sketch = [floating(value) for _, own in sorted(by_kind["sketch"].items()) for value in own[()]]
    summary = Summary(labels, counts, shape=outline.shape, subgroups=groups, group_sketch=sketch)
    columns = {name: _column({kind: by_kind[kind][name] for kind in COLUMN_PARTS}) for name in list(by_kind["rows"])}
    if not has_fixed_columns:  # At a site that does not name a feature, it is 0 in every row.
        columns = {name: with_zeros(own, summary.sizes[0]) for name, own in columns.items() if own.present}
    noisy = {
        name: _tally(by_kind["slot"][name], by_kind["word"][name], x[()][0]) for name, x in by_kind["variance"].items()
    }
    return replace(summary, columns=columns, tallies=noisy)


def shares_in(entries: Entries, pooled: Summary) -> Summary:
    """Its training rows have the labels in the mean of the sites' proportions."""
    return Summary(pooled.labels, _counts(_by_kind(entries)["share"], pooled.labels, pooled))


Told = Mapping[Any, Sequence[int]]
COLUMN_PARTS = ("rows", "kind", "word", "moments", "bin", "value")


def _by_kind(entries: Entries) -> Mapping[Any, Mapping[Any, Told]]:
    by_kind: dict[Any, dict[Any, dict[Any, Sequence[int]]]] = defaultdict(lambda: defaultdict(dict))
    for (kind, name, *rest), values in entries.items():
        by_kind[kind][name][tuple(rest)] = values
    return by_kind


def _ordered(places: Mapping[str, Told], sites: int) -> list[str]:
    """As the sites have them, if all have all. Otherwise whole numbers go by their values."""
    if all(own[()][0] == sites for own in places.values()):
        return sorted(places, key=lambda name: places[name][()][1])
    are_whole = all(name.removeprefix("-").isdecimal() and len(name) < 20 for name in places)
    return sorted(places, key=int) if are_whole else sorted(places)


def _counts(told: Mapping[str, Told], labels: Sequence[str], like: Summary) -> Any:
    counts = np.array([[told[label][side] for side in sorted(told[label])] for label in labels]).transpose(2, 0, 1)
    return counts if like.is_multilabel else counts[..., 0]


def _column(told: Mapping[str, Told]) -> ColumnSummary:
    present, missing, timed = told["rows"][()]
    kinds, verdicts, units = Counter[str](), Counter[str](), list[str]()
    for (kind, unfit, *unit), (rows, *_) in told["kind"].items():
        units += unit if rows else []
        kinds[kind] += rows * bool(kind)
        verdicts[unfit] += rows * bool(unfit)
    unfit = verdicts.most_common(1)[0][0] if 2 * verdicts.total() > present else ""
    parts = [_bin(power, *sums) for (power,), sums in told["moments"].items() if sums[0] > 0]
    moments = ColumnSummary.added([ColumnSummary(each.rows, 0, moments=each[1:]) for each in parts]).moments
    bins = [_bin(key[-1], *sums) for key, sums in told["bin"].items() if sums[0] > 0]
    bins += [Bin(rows, float.fromhex(value), 0.0) for (value,), (rows, *_) in told["value"].items() if rows > 0]
    words = {word: rows for (word,), (rows, *_) in told["word"].items() if rows > 0}
    kind = kinds.most_common(1)[0][0] if present else ""
    unit = min(units) if units and kind == "number" else ""
    return ColumnSummary(present, missing, unfit, moments, words, bins, timed, kind, unit)


def with_zeros(column: ColumnSummary, rows: int) -> ColumnSummary:
    if not (rest := rows - column.present - column.missing):
        return column
    moments = ColumnSummary.added([column, ColumnSummary(rest, 0, moments=(0.0, 0.0))]).moments
    return replace(column, present=column.present + rest, moments=moments, bins=[*column.bins, Bin(rest, 0.0, 0.0)])


def _tally(slots: Told, words: Told, variance: int) -> tallies.Tally:
    told = (slots.get((slot,), [0] * tallies.SHAPE[0]) for slot in range(tallies.SHAPE[1]))
    sums = np.array([list(map(floating, each)) for each in told]).T
    common = {word: floating(rows) for (word,), (rows, *_) in sorted(words.items()) if floating(rows) > 0.5}
    return tallies.Tally(sums, common, math.sqrt(max(0.0, floating(variance))))
