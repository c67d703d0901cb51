"""All the checks of a table that is about to be trained on."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from torch import Tensor

from fedminimax.data.dataset import Indices
from fedminimax.data.summaries.histogram import Bin
from fedminimax.data.tabular.checks.distance import lies_far, wild_warnings
from fedminimax.data.tabular.checks.giveaway import Giveaway
from fedminimax.data.tabular.checks.sites import Sites, differences, reversed_sites
from fedminimax.data.tabular.checks.spellings import (
    blank_sites,
    counts_by_site,
    counts_of,
    describe_blank,
    unlike_sites,
    unlike_the_model,
    unlike_within,
)
from fedminimax.data.tabular.encoding import Encoding, Scaling
from fedminimax.data.tabular.joined import Rows
from fedminimax.data.tabular.labels import named_classes
from fedminimax.data.tabular.parsing import Floats
from fedminimax.utils.text import as_typed, quoted

MOST_SHOWN = 10
MOST_MADE_UP = 10_000

Columns = Sequence[tuple[Encoding, Floats | pl.Series]]


def targets_of(labels: Indices, classes: Sequence[str], positive: Sequence[str | int]) -> Indices:
    """What the model must tell apart: the two sides if `positive` names one, and else the classes."""
    chosen = named_classes(classes, positive)
    return np.isin(labels, chosen).astype(np.int64) if chosen else labels


def findings_in(
    columns: Columns,
    targets: Mapping[str, Indices],
    inputs: Tensor,
    owners: NDArray[Any] | None,
    may_be_blank: Collection[str] = (),
) -> list[str]:
    """`targets` has each row's target under the name of its label, negative where it is unknown."""
    found = _giveaways(columns, targets)
    words = {column["name"]: values for column, values in columns if isinstance(values, pl.Series)}
    if owners is None or len(sites := Sites.of(owners)) < 2:
        return found + first_few([each for name in words for each in unlike_within(name, counts_of(words[name]))])
    for label, marks in targets.items():
        if marks.max() == 1:
            found += reversed_sites(label, marks, inputs, sites)
    unlike: list[str] = []
    for column, values in columns:
        name = column["name"]
        if column["kind"] == "number":
            unlike += differences(name, np.asarray(values), sites, Scaling.of(column))
        if name in words:
            between = list(unlike_sites(name, counts_by_site(words[name], sites)))
            unlike += between or unlike_within(name, counts_of(words[name]))
        if name not in may_be_blank:
            unlike += blank_sites(name, _is_present(values), sites)
    return found + first_few(unlike)


def findings_at_site(columns: Columns, targets: Mapping[str, Indices], may_be_blank: Collection[str]) -> list[str]:
    """A real site has only its own rows, and the encoding that all sites' rows gave."""
    far = [
        f"{quoted(column['name'])} lies far from its values over all sites. Check its units, and see --missing."
        for column, values in columns
        if column["kind"] == "number" and lies_far(np.asarray(values), Scaling.of(column))
    ]
    odd = [each for column, values in columns for each in oddities(column, values, may_be_blank)]
    return _giveaways(columns, targets) + first_few(far) + first_few(odd)


def oddities(column: Encoding, values: Floats | pl.Series, may_be_blank: Collection[str]) -> list[str]:
    """Return what a site can see of one column by itself. `column` is its encoding, or has only its name."""
    name = column["name"]
    if not _is_present(values).any():
        return [] if name in may_be_blank else [describe_blank(name, "here")]
    if not isinstance(values, pl.Series):
        return []
    counts = counts_of(values)
    return list(unlike_the_model(name, counts, column.get("values", ()))) or list(unlike_within(name, counts))


def _is_present(values: Floats | pl.Series) -> NDArray[np.bool_]:
    return values.is_not_null().to_numpy() if isinstance(values, pl.Series) else ~np.isnan(values)


def findings_in_summaries(column: Encoding, bins: Mapping[str, Sequence[Bin]]) -> Iterator[str]:
    """A coordinator has only each site's histogram, so it compares made-up rows that have those histograms."""
    made_up = {site: _rows_like(own) for site, own in bins.items() if own}
    if column["kind"] == "number" and len(made_up) > 1:
        owners = np.repeat(np.arange(len(made_up)), [len(values) for values in made_up.values()])
        sites = Sites(np.array(list(made_up)), owners)
        yield from differences(column["name"], np.concatenate(list(made_up.values())), sites, Scaling.of(column))


def name_wild_cells(
    rows: Rows, used: NDArray[np.bool_], encodings: Sequence[Encoding], values: Sequence[Floats | pl.Series]
) -> list[str]:
    """For an encoding of format 2. `values` are those of the used rows."""

    def cell(name: str, row: int) -> str:
        return rows.cell(int(np.flatnonzero(used)[row]), name)

    found = []
    for column, cells in zip(encodings, values, strict=True):
        if not isinstance(cells, pl.Series):
            found += wild_warnings(cells, column["spikes"], partial(cell, column["name"]))
    return first_few(found)


def _giveaways(columns: Columns, targets: Mapping[str, Indices]) -> list[str]:
    found = []
    for label, marks in targets.items():
        tells = Giveaway(marks)
        names = [column["name"] for column, values in columns if tells(_as_seen(column, values))]
        found += [
            f"{quoted(name)} alone gives the label {quoted(label)} away. If it is only known after the outcome, "
            f"the model will fail on new rows: give --drop-columns {as_typed(name)}."
            for name in names
        ]
    return first_few(found)


def first_few(warnings: list[str]) -> list[str]:
    more = len(warnings) - MOST_SHOWN
    return [*warnings[:MOST_SHOWN], f"{more:,} more warnings of that kind are not shown."] if more > 0 else warnings


def _rows_like(bins: Sequence[Bin]) -> Floats:
    """Spread evenly over each bin."""
    kept = min(1, MOST_MADE_UP / sum(each.rows for each in bins))
    offsets = (np.linspace(-math.sqrt(3), math.sqrt(3), math.ceil(kept * each.rows)) for each in bins)
    return np.concatenate([each.mean + each.deviation * own for each, own in zip(bins, offsets, strict=True)])


def _as_seen(column: Encoding, values: Floats | pl.Series) -> Floats | pl.Series:
    """Of an event's date, the model sees whether there is one, and not how late it is."""
    if isinstance(values, pl.Series) or (scaling := Scaling.of(column)).level:
        return values
    return np.where(scaling.ordinary(values), 0, values)
