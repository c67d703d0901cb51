"""The ways to slice the sites' rows: which are offered, and which the coordinator chooses."""

import math
from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from fedminimax.inference.evaluating import PERIOD
from fedminimax.inference.evaluation_report import NOT_LEARNT, TRAINING
from fedminimax.inference.slicing import AS_NUMBERS, BLANK, MOST_PERIODS, UNITS, quartiles_in_training
from fedminimax.inference.subgroups import MOST_NUMBERS, MOST_SUBGROUPS, range_names
from fedminimax.runs.storage.saved import SavedModel
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.utils.text import as_typed, quoted

# Named slices must hold this share of the rows, or else coarser ones are taken.
MOST_ROWS = 0.8

# The rows of each named slice, for each of the offered slicings by its place.
Named = Mapping[int, Mapping[str, float]]


def ways_to_slice(column: str, cuts: Sequence[float], model: SavedModel) -> list[pb.Slicing]:
    """Return a column's slicings, the finest first. A numeric input may have too many values to go by each."""
    if cuts:
        return [pb.Slicing(column=column, cuts=cuts)]
    quartiles = quartiles_in_training(model, column)
    return [pb.Slicing(column=column), *([pb.Slicing(column=column, cuts=quartiles)] if quartiles else [])]


def offered(validation: pb.Validation) -> list[pb.Slicing]:
    """Return all the slicings whose slices the sites are asked to name."""
    slicings = list(validation.by)
    if validation.time_column:
        slicings += [pb.Slicing(column=PERIOD, unit=unit) for unit in UNITS]
    return slicings + ([pb.Slicing(column=TRAINING)] if validation.counts_learnt_rows else [])


def columns_of(validation: pb.Validation) -> list[str]:
    """Return the columns of the slicings, of which each may be asked for once."""
    return list(dict.fromkeys(each.column for each in offered(validation)))


def chosen(validation: pb.Validation, named: Named, rows: int) -> tuple[list[pb.Slicing], list[str]]:
    """Return the slicings to ask for, and a warning for each that cannot be had. The sites have so many `rows`."""
    found = [(each, named.get(place, {})) for place, each in enumerate(offered(validation))]
    names = {(each.column, each.unit): own for each, own in found}
    slicings, warnings = [], []
    for column in dict.fromkeys(each.column for each in validation.by):
        ways = [(each, own) for each, own in found if each.column == column]
        slicing, own = ways[0]
        if len(own) > MOST_NUMBERS or sum(own.values()) < MOST_ROWS * rows:
            slicing, own = ways[-1]
        if 0 < len(own) <= MOST_SUBGROUPS and own.keys() != {BLANK}:
            order = [*range_names(slicing.cuts), BLANK] if slicing.cuts else sorted(own, key=_order)
            slicings.append(pb.Slicing(column=column, cuts=slicing.cuts, names=[name for name in order if name in own]))
        else:
            warnings.append(
                f"there are no figures by {quoted(column)}, since too few sites or rows share its values. If it holds "
                f"numbers, name cuts, as in --by {as_typed(f'{column}:40:60')}."
            )
    if validation.time_column:
        periods = list(_periods({unit: own for (column, unit), own in names.items() if column == PERIOD}, rows))
        slicings += periods[:1]
        if not periods:
            warnings.append(f"there are no figures by period, since no {MOST_PERIODS} periods hold most of the rows.")
    learnt = names.get((TRAINING, ""), {})
    if learnt.keys() - {NOT_LEARNT}:
        slicings.append(pb.Slicing(column=TRAINING, names=sorted(learnt)))
    return slicings, warnings


def _periods(by_unit: Mapping[str, Mapping[str, float]], rows: int) -> Iterator[pb.Slicing]:
    """Yield the slicings that are few enough and hold most rows, the finest first."""
    for unit, own in by_unit.items():
        is_coarsest = unit in ("Y", AS_NUMBERS)
        if own and len(own) <= MOST_PERIODS and (is_coarsest or sum(own.values()) >= MOST_ROWS * rows):
            yield pb.Slicing(column=PERIOD, unit=unit, names=sorted(own, key=lambda name: _order(name.split()[-1])))


def _order(name: str) -> tuple[bool, float, str]:
    number = pl.Series([name]).cast(pl.Float64, strict=False).fill_nan(None)[0]
    return name == BLANK, math.inf if number is None else number, name


def is_allowed(validation: pb.Validation, slicings: Sequence[pb.Slicing]) -> bool:
    """Whether a row is in at most one slice for each column that the site has agreed to. Its ε counts on that."""
    columns = [each.column for each in slicings]
    are_distinct = all(len(set(each.names)) == len(each.names) <= MOST_SUBGROUPS + 1 for each in slicings)
    are_known = all(each.unit in UNITS for each in slicings if each.column == PERIOD)
    return (
        are_distinct and are_known and len(set(columns)) == len(columns) and set(columns) <= set(columns_of(validation))
    )
