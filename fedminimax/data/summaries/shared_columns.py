"""What a site holds of a column, and the part of the column's summary that other sites share."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from fedminimax.data.noisy_labels import apportioned
from fedminimax.data.summaries.columns import ColumnSummary
from fedminimax.data.summaries.entries import key_of_bin, key_of_range
from fedminimax.data.summaries.histogram import Bin, Histogram
from fedminimax.data.tabular.robust import set_apart
from fedminimax.utils.entries import Key
from fedminimax.utils.text import counted, quoted

# It returns the number of sites that hold a value, or 0 if there are too few.
Holders = Callable[[Key], int]


def held_in(name: str, column: ColumnSummary) -> Iterator[Key]:
    yield from (("word", name, word) for word in column.categories)
    yield from (key_of_bin(name, each) for each in column.bins)
    if column.moments:
        yield _key_of_moments(name, column)
    counts = {"present": column.present, "missing": column.missing, "timed": column.timed, "rest": _rest(column)}
    yield from (_key_of_count(count, name, column) for count, rows in counts.items() if rows)


def shared_part(name: str, column: ColumnSummary, holders: Holders) -> tuple[ColumnSummary, list[str]]:
    """Return what may be added up, and a description of each thing that is left out."""
    rows = column.present + column.missing
    if column.present and not holders(_key_of_count("present", name, column)):
        return ColumnSummary(0, rows), ["all its values"]

    categories = {word: count for word, count in column.categories.items() if holders(("word", name, word))}
    bins, lone_bins = _shared_bins(name, column.bins, holders)
    left_out = [*map(quoted, sorted(column.categories.keys() - categories)), *map(_described, lone_bins)]
    shared = replace(column, categories=categories, bins=bins)
    if column.moments and not holders(_key_of_moments(name, column)):
        shared = replace(shared, moments=())
        left_out.append("its mean and deviation")
    if column.missing and not holders(_key_of_count("missing", name, column)):
        shared = replace(shared, present=rows, missing=0)
        left_out.append("which cells are missing")

    is_timed = bool(column.timed and holders(_key_of_count("timed", name, column)))
    if column.timed and not is_timed:
        left_out.append("its times of day")
    shared = replace(shared, timed=shared.present * is_timed)
    return shared if holders(_key_of_count("rest", name, column)) else _without_rest(shared), left_out


def _key_of_count(count: str, name: str, column: ColumnSummary) -> Key:
    """Sites that read a column differently count its rows in different entries, and so do not hide each other."""
    return (
        (count, name) if count == "present" else (count, name, column.kind, column.unfit, *filter(None, [column.unit]))
    )


def _key_of_moments(name: str, column: ColumnSummary) -> Key:
    mean, deviation = column.moments
    return ("varies", name) if deviation else ("constant", name, mean.hex())


def _rest(column: ColumnSummary) -> int:
    """Return the rows that are present and in no category or bin, which the coordinator has by subtraction."""
    named = sum(column.categories.values()) + sum(each.rows for each in column.bins)
    return column.present - named if named else 0


def _without_rest(column: ColumnSummary) -> ColumnSummary:
    """Spread the rest over the categories or bins in proportion, so that no subtraction shows it."""
    if not (rest := _rest(column)):
        return column
    counts = np.array([*column.categories.values(), *(each.rows for each in column.bins)])
    grown = (counts + apportioned(rest, counts.astype(float))).tolist()
    if column.categories:
        return replace(column, categories=dict(zip(column.categories, grown, strict=True)))
    return replace(column, bins=[each._replace(rows=rows) for each, rows in zip(column.bins, grown, strict=True)])


def _shared_bins(name: str, bins: Sequence[Bin], holders: Holders) -> tuple[list[Bin], list[Bin]]:
    """Return the bins to send, and those that are left out.

    A lone bin joins a shared one where it can, which keeps the column's mean and deviation. Outliers and spikes have
    no part in those, so they join none. A range that no shared bin can take is sent, since a scale without it would
    leave all its rows at the limit.
    """
    bins = _binned_as_by_others(name, bins, holders)
    is_shared = np.array([holders(key_of_bin(name, each)) > 0 for each in bins], bool)
    if is_shared.all():
        return list(bins), []
    shared, ranges, left_out = list(compress(bins, is_shared)), list[Bin](), list[Bin]()
    is_apart = set_apart(Histogram(*np.array(bins, float).T))
    for lone, is_outlier in zip(compress(bins, ~is_shared), is_apart[~is_shared], strict=True):
        if is_outlier:
            left_out.append(lone)
        elif not _join_nearest(name, lone, shared):
            (ranges if lone.deviation else left_out).append(lone)
    return shared + ranges, left_out


def _binned_as_by_others(name: str, bins: Sequence[Bin], holders: Holders) -> list[Bin]:
    """Put lone repeated values into the bin of their range, where other sites have that bin."""
    kept, by_range = [], defaultdict[Key, list[Bin]](list)
    for each in bins:
        if each.deviation or not holders(key_of_bin(name, each)):
            by_range[key_of_range(name, each)].append(each)
        else:
            kept.append(each)
    for key, parts in by_range.items():
        if len(parts) > 1 and holders(key):
            kept.append(Bin(sum(each.rows for each in parts), *Histogram.added(parts).moments()))
        else:
            kept += parts
    return sorted(kept, key=lambda each: each.mean)


def _join_nearest(name: str, lone: Bin, shared: list[Bin]) -> bool:
    """Add it to the nearest bin that keeps its key with it, and return whether there is one."""
    for place in np.argsort([abs(each.mean - lone.mean) for each in shared]).tolist():
        host = shared[place]
        joined = Bin(host.rows + lone.rows, *Histogram.added([host, lone]).moments())
        if key_of_bin(name, joined) == key_of_bin(name, host):
            shared[place] = joined
            return True
    return False


def _described(lone: Bin) -> str:
    if lone.deviation:
        return f"{counted(lone.rows, 'value')} near {lone.mean:.3g}"
    return f"the value {lone.mean:.10g}"
