"""Whether what a site tells is well formed, and whether it fits what the others tell."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from fedminimax.config import Config
from fedminimax.data.specs import ColumnSpec, Reading
from fedminimax.data.tabular import limits, tallies
from fedminimax.data.tabular.joined import check_columns, check_no_others, matched, usual_columns
from fedminimax.data.tabular.missing import by_column
from fedminimax.data.tabular.parsing import LARGEST
from fedminimax.data.tabular.purposes import Purposes, purposes_of
from fedminimax.data.tabular.summaries import MOST_NAMED
from fedminimax.data.tabular.table import Table
from fedminimax.errors import InputError
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS, MOST_VALUES_IN_A_ROW, PARTS, counts_of
from fedminimax.sites.wire import MOST_DIMENSIONS, MalformedError
from fedminimax.utils.text import as_typed, quoted

KINDS = {"number": "numbers", "date": "dates", "category": "text"}
LARGEST_MOMENT = 1e150
# In seconds since 1970: well past the year 9999.
LATEST_DATE = 1e12


def check_layout(kind: str, layout: pb.Layout) -> None:
    if kind == "table":
        fits = 2 <= len(set(layout.names)) == len(layout.names) <= limits.MOST_COLUMNS and not layout.is_pixels
    elif kind == "libsvm":
        fits = layout == pb.Layout()
    else:
        fits = (
            0 < len(layout.shape) < MOST_DIMENSIONS and 0 < np.prod(layout.shape, dtype=float) <= MOST_VALUES_IN_A_ROW
        )
    if not fits:
        raise MalformedError("a layout that no data has")


def check_summary(summary: pb.Summary, names: Sequence[str], is_noisy: bool) -> None:
    labels, train = summary.labels, sum(label.train for label in summary.labels)
    total = sum(getattr(label, part) for label in labels for part in PARTS)
    if not (train and total <= MOST_ROWS and len({label.name for label in labels}) == len(labels) <= MOST_NAMED):
        raise MalformedError("impossible counts of labels")
    if summary.positives or summary.negatives:
        sides = (summary.negatives, summary.positives)
        is_paired = len(labels) == 1 and [each.name for each in sides[0]] == [each.name for each in sides[1]]
        is_few = len({each.name for each in sides[0]}) == len(sides[0]) <= MOST_NAMED
        if not (is_paired and is_few and (counts_of(sides[0]) + counts_of(sides[1]) <= counts_of(labels)).all()):
            raise MalformedError("impossible counts of labels")
    if summary.subgroups and not (sum(summary.subgroups.values()) == train and len(summary.subgroups) <= MOST_NAMED):
        raise MalformedError("impossible counts of groups")
    if len(summary.shape) not in (0, 3) or not 0 < np.prod(summary.shape, dtype=float) <= MOST_VALUES_IN_A_ROW:
        raise MalformedError("images of an impossible shape")
    if [column.name for column in summary.columns] != list(names):
        raise MalformedError("statistics of other columns than were asked for")
    for column in summary.columns:
        if not (_has_sound_tally(column) if is_noisy else _is_sound(column, train)):
            raise MalformedError(f"impossible statistics of the column {quoted(column.name)}")


def _is_sound(column: pb.Column, rows: int) -> bool:
    moments, categories = column.moments, column.categories
    adds_up = column.present + column.missing == rows and sum(categories.values()) <= column.present
    has_moments = len(moments) in (0, 2) and all(abs(moment) < LARGEST_MOMENT for moment in moments)
    is_known = column.kind in KINDS or not (column.kind or column.present)
    return adds_up and has_moments and is_known and len(categories) <= MOST_NAMED and _has_sound_bins(column)


def _has_sound_tally(column: pb.Column) -> bool:
    tally = column.tally
    numbers = np.abs([*tally.sums, *tally.words.values(), tally.deviation])
    has_shape = len(tally.sums) == np.prod(tallies.SHAPE) and not column.kind
    return bool(has_shape and tally.deviation > 0 and (numbers < 2 * MOST_ROWS).all())


def _has_sound_bins(column: pb.Column) -> bool:
    largest = LATEST_DATE if column.kind == "date" else LARGEST
    are_sound = all(each.rows and abs(each.mean) <= largest and 0 <= each.deviation <= largest for each in column.bins)
    return are_sound and max(sum(each.rows for each in column.bins), column.timed) <= column.present


def usual_survey(kind: str, layouts: Mapping[str, pb.Layout], config: Config) -> tuple[str, pb.Survey]:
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
        purposes = purposes_of(ColumnSpec.of(config), names, elsewhere)
        by_column(Reading.of(config), [*names, *elsewhere], tables=())
    except InputError as error:
        raise InputError(f"at {usual}, {error}") from None
    withheld = purposes.withheld
    return usual, pb.Survey(layout=layouts[usual], elsewhere=[name for name in elsewhere if name in withheld])


def purposes_in(survey: pb.Survey, config: Config) -> Purposes:
    return purposes_of(ColumnSpec.of(config), list(survey.layout.names), survey.elsewhere)


def columns_asked(kind: str, survey: pb.Survey, summary: pb.Summary, config: Config) -> Sequence[str]:
    """The columns that a site's summary must have. A LIBSVM file has the indices that it has."""
    if kind == "libsvm":
        return [name for name in dict.fromkeys(x.name for x in summary.columns) if re.fullmatch(r"\d{1,10}", name)]
    if kind != "table":
        return ()
    if bool(summary.shape) != bool(config.image_column):
        raise MalformedError("images of an impossible shape")
    return () if config.image_column else purposes_in(survey, config).candidates


def layout_mismatch(name: str, layout: pb.Layout, usual: str, survey: pb.Survey, config: Config) -> str:
    """Empty if there is none."""
    wanted = survey.layout
    if not wanted.names:
        own, theirs = (f"{'uint8' if each.is_pixels else 'float'} {tuple(each.shape)}" for each in (layout, wanted))
        return f"{name} has samples of {own}, and {usual} of {theirs}. Prepare them alike." * (own != theirs)
    names, purposes = list(wanted.names), purposes_in(survey, config)
    try:
        table = matched(_as_table(name, layout), names, wanted.has_header, [names])
        needed = filter(None, (*purposes.needed, purposes.group, purposes.split, purposes.subgroup))
        check_columns(table, dict.fromkeys(needed), f"{usual} has")
        if not purposes.image:
            check_no_others(table, {*names, *purposes.withheld}, _as_table(usual, wanted))
    except InputError as error:
        return str(error)
    return ""


def kind_mismatch(name: str, column: pb.Column, usual: str, kind: str) -> str:
    if column.kind in ("", kind):
        return ""
    return (
        f"the column {quoted(column.name)} holds {KINDS[column.kind]} at {name}, and {KINDS[kind]} at {usual}. Write "
        f"it alike, or have the coordinator name {as_typed(column.name)} in --categorical, --numeric or --drop-columns."
    )


def kind_mismatches(summaries: Mapping[str, pb.Summary]) -> dict[str, str]:
    """For each site that has one, its first."""
    found: dict[str, str] = {}
    by_name: dict[str, dict[str, pb.Column]] = {}
    for name, summary in summaries.items():
        for column in summary.columns:
            by_name.setdefault(column.name, {})[name] = column
    for by_site in by_name.values():
        columns, told = by_site.values(), {name: column for name, column in by_site.items() if column.kind}
        # An identifier may be written in any way, since it is left out.
        if told and 2 * sum(each.present for each in columns if each.unfit) <= sum(each.present for each in columns):
            usual = commonest({name: column.kind for name, column in told.items()})
            for name, column in told.items():
                if mismatch := kind_mismatch(name, column, usual, told[usual].kind):
                    found.setdefault(name, mismatch)
    return found


def commonest(values: Mapping[str, str | bytes]) -> str:
    """The first site with the commonest value."""
    counts = Counter(values.values())
    return max(values, key=lambda name: counts[values[name]])


def _as_table(name: str, layout: pb.Layout) -> Table:
    return Table(Path(name), dict.fromkeys(layout.names, pl.Series(["?"])), np.ones(1, np.int64), layout.has_header)
