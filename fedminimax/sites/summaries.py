"""A site's summary as it travels. What arrives is checked before anything is added up."""

from collections.abc import Sequence

import numpy as np

from fedminimax.data.schema import Summary
from fedminimax.data.tabular import tallies
from fedminimax.data.tabular.histogram import Bin
from fedminimax.data.tabular.parsing import LARGEST
from fedminimax.data.tabular.summaries import MOST_NAMED, ColumnSummary
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS, MOST_VALUES_IN_A_ROW, PARTS, as_labels, counts_of
from fedminimax.sites.wire import MalformedError
from fedminimax.utils.digest import digest
from fedminimax.utils.text import quoted, shown

KINDS = {"number": "numbers", "date": "dates", "category": "text"}
LARGEST_MOMENT = 1e150
# In seconds since 1970: well past the year 9999.
LATEST_DATE = 1e12


def as_message(summary: Summary) -> pb.Summary:
    told = pb.Summary(shape=summary.shape, subgroups=summary.subgroups)
    for name, column in summary.columns.items():
        told.columns.add(name=name, **vars(column) | {"bins": [each._asdict() for each in column.bins]})
    for name, tally in summary.tallies.items():
        told.columns.add(name=name, tally=vars(tally) | {"sums": tally.sums.flatten()})
    if summary.is_multilabel:
        told.labels.extend(as_labels([""], np.array(summary.sizes)[:, None]))
        told.negatives.extend(as_labels(summary.labels, summary.counts[..., 0]))
        told.positives.extend(as_labels(summary.labels, summary.counts[..., 1]))
    else:
        told.labels.extend(as_labels(summary.labels, summary.counts))
    return told


def digest_of_counts(told: pb.Summary) -> str:
    """Return a digest of a summary, without the groups that it names and does not count."""
    counts = pb.Summary()
    counts.CopyFrom(told)
    for name, rows in told.subgroups.items():
        if not rows:
            del counts.subgroups[name]
    return digest(counts.SerializeToString(deterministic=True).hex())


def summary_in(told: pb.Summary, names: Sequence[str], is_noisy: bool) -> Summary:
    """`names` are the columns that it must have."""
    _check(told, names, is_noisy)
    return unchecked_summary_in(told, is_noisy)


def unchecked_summary_in(told: pb.Summary, is_noisy: bool) -> Summary:
    labels, counts = [each.name for each in told.positives or told.labels], counts_of(told.labels)
    if told.positives:
        negatives, positives = counts_of(told.negatives), counts_of(told.positives)
        counts = np.stack([negatives, positives, counts - negatives - positives], -1)
    exact = {} if is_noisy else {each.name: _column(each) for each in told.columns}
    noisy = {each.name: _tally(each.tally) for each in told.columns} if is_noisy else {}
    return Summary(labels, counts, exact, noisy, tuple(told.shape), dict(told.subgroups))


def _column(told: pb.Column) -> ColumnSummary:
    moments, bins = list(told.moments), [Bin(each.rows, each.mean, each.deviation) for each in told.bins]
    return ColumnSummary(
        told.present, told.missing, shown(told.unfit), moments, dict(told.categories), bins, told.timed, told.kind
    )


def _tally(told: pb.Tally) -> tallies.Tally:
    return tallies.Tally(np.reshape(told.sums, tallies.SHAPE), dict(sorted(told.words.items())), told.deviation)


def _check(summary: pb.Summary, names: Sequence[str], is_noisy: bool) -> None:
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
