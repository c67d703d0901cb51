"""Whether a site's data fits that of the others."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax.config.catalog import SOURCES, TABULAR
from fedminimax.data.pooling import targets_in
from fedminimax.data.schema import Summary
from fedminimax.data.specs import DataSpec
from fedminimax.data.tabular import limits
from fedminimax.data.tabular.joined import check_columns, check_no_others, matched, usual_columns
from fedminimax.data.tabular.missing import by_column
from fedminimax.data.tabular.purposes import Purposes, purposes_of
from fedminimax.data.tabular.table import Table
from fedminimax.data.tabular.targets import MOST_TARGETS
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_VALUES_IN_A_ROW, layout_of
from fedminimax.sites.summaries import KINDS
from fedminimax.sites.wire import MOST_DIMENSIONS, MalformedError
from fedminimax.utils.text import as_typed, quoted


def check_layout(kind: str, layout: pb.Layout) -> None:
    if kind == "table":
        fits = 2 <= len(set(layout.names)) == len(layout.names) <= limits.MOST_COLUMNS and not layout.is_pixels
    elif kind in TABULAR:
        fits = layout == pb.Layout()
    else:
        fits = (
            0 < len(layout.shape) < MOST_DIMENSIONS and 0 < np.prod(layout.shape, dtype=float) <= MOST_VALUES_IN_A_ROW
        )
    has_few_targets = 0 < np.prod(layout.target_shape, dtype=float) <= MOST_TARGETS
    if not (fits and has_few_targets and len(layout.target_shape) < MOST_DIMENSIONS):
        raise MalformedError("a layout that no data has")


def usual_survey(kind: str, layouts: Mapping[str, pb.Layout], spec: DataSpec) -> tuple[str, pb.Survey]:
    """A site whose layout is that of most, and the survey that goes by it."""
    if kind != "table":
        usual = commonest({name: layout.SerializeToString() for name, layout in layouts.items()})
        return usual, pb.Survey(layout=layouts[usual])
    # A header counts for more than none, but not that of one site with the wrong file.
    width = Counter(len(layout.names) for layout in layouts.values()).most_common(1)[0][0]
    table, names = usual_columns([_as_table(name, each) for name, each in layouts.items() if len(each.names) == width])
    elsewhere = sorted({name for layout in layouts.values() if layout.has_header for name in layout.names} - {*names})
    usual = table.path.name
    try:
        purposes = purposes_of(spec.columns, names, elsewhere)
        by_column(spec.reading, [*names, *elsewhere], tables=())
    except InputError as error:
        raise InputError(f"at {usual}, {error}") from None
    withheld = purposes.withheld
    return usual, pb.Survey(layout=layouts[usual], elsewhere=[name for name in elsewhere if name in withheld])


def purposes_in(survey: pb.Survey, spec: DataSpec) -> Purposes:
    return purposes_of(spec.columns, list(survey.layout.names), survey.elsewhere)


def columns_asked(kind: str, survey: pb.Survey, summary: pb.Summary, spec: DataSpec) -> Sequence[str]:
    """Return the columns and targets that a site's summary must have. A LIBSVM file has the indices that it has."""
    purposes = purposes_in(survey, spec) if kind == "table" else None
    targets = targets_in(layout_of(survey.layout), purposes, spec)
    if not purposes:
        told = dict.fromkeys(column.name for column in summary.columns)
        return [*filter(SOURCES.load(kind).is_column, told), *targets]
    if bool(summary.shape) != bool(purposes.image):
        raise MalformedError("images of an impossible shape")
    return targets if purposes.image else [*purposes.candidates, *targets]


def layout_mismatch(name: str, layout: pb.Layout, usual: str, survey: pb.Survey, spec: DataSpec) -> str:
    """Empty if there is none."""
    wanted = survey.layout
    if layout.target_shape != wanted.target_shape:
        own, theirs = (str(("rows", *each.target_shape)).replace("'", "") for each in (layout, wanted))
        return f"{name} has y of shape {own}, and {usual} of {theirs}. Prepare them alike."
    if not wanted.names:
        own, theirs = (f"{'uint8' if each.is_pixels else 'float'} {tuple(each.shape)}" for each in (layout, wanted))
        return f"{name} has samples of {own}, and {usual} of {theirs}. Prepare them alike." if own != theirs else ""
    names, purposes = list(wanted.names), purposes_in(survey, spec)
    try:
        table = matched(_as_table(name, layout), names, wanted.has_header, [names])
        needed = filter(None, (*purposes.needed, purposes.group, purposes.split, *purposes.subgroups))
        check_columns(table, dict.fromkeys(needed), f"{usual} has")
        if not purposes.image:
            check_no_others(table, {*names, *purposes.withheld}, _as_table(usual, wanted))
    except InputError as error:
        return str(error)
    return ""


def kind_mismatch(column: str, name: str, kind: str, usual: str, usual_kind: str) -> str:
    return (
        f"the column {quoted(column)} holds {KINDS[kind]} at {name}, and {KINDS[usual_kind]} at {usual}. Write it "
        f"alike, or have the coordinator name {as_typed(column)} in --categorical, --numeric or --drop-columns."
    )


def kind_mismatches(summaries: Mapping[str, Summary]) -> dict[str, str]:
    """For each site that has one, its first."""
    found: dict[str, str] = {}
    for column in dict.fromkeys(column for summary in summaries.values() for column in summary.columns):
        told = {name: own for name, summary in summaries.items() if (own := summary.columns.get(column)) and own.kind}
        # An identifier may be written in any way, since it is left out.
        if told and 2 * sum(x.present for x in told.values() if x.unfit) <= sum(x.present for x in told.values()):
            usual = commonest({name: own.kind for name, own in told.items()})
            for name, own in told.items():
                if own.kind != told[usual].kind:
                    found.setdefault(name, kind_mismatch(column, name, own.kind, usual, told[usual].kind))
    return found


def commonest(values: Mapping[str, str | bytes]) -> str:
    """The first site with the commonest value."""
    counts = Counter(values.values())
    return max(values, key=lambda name: counts[values[name]])


def _as_table(name: str, layout: pb.Layout) -> Table:
    return Table(Path(name), dict.fromkeys(layout.names, pl.Series(["?"])), np.ones(1, np.int64), layout.has_header)
