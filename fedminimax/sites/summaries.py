"""A site's summary as it travels. What arrives is checked before anything is added up."""

import numpy as np

from fedminimax.data.schema import Summary
from fedminimax.data.summaries import group_sketch, tallies
from fedminimax.data.summaries.columns import MOST_NAMED, ColumnSummary
from fedminimax.data.summaries.histogram import Bin
from fedminimax.data.summaries.pooling import Pooling
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.sites.agreement import MOST_ROWS, MOST_VALUES_IN_A_ROW, PARTS, as_labels, counts_of
from fedminimax.sites.wire import MalformedError
from fedminimax.utils.digest import digest
from fedminimax.utils.text import quoted, shown


def as_message(summary: Summary) -> pb.Summary:
    told = pb.Summary(shape=summary.shape, subgroups=summary.subgroups, group_sketch=summary.group_sketch)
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


def checked_summary_in(told: pb.Summary, pooling: Pooling, is_outline: bool) -> Summary:
    """An outline, which is told under masks, has at most the kinds of the columns that every site has."""
    _check_counts(told)
    names = [column.name for column in told.columns]
    summary = summary_in(told)
    asked = pooling.columns_asked(names)
    if is_outline:
        is_as_asked = not summary.tallies and names in ([], asked if pooling.has_fixed_columns else [])
    else:
        is_as_asked = names == asked == list(pooling.spec.summariser.names_in(summary))
    if not is_as_asked:
        raise MalformedError("statistics of other columns than were asked for")
    if bool(summary.shape) != bool(pooling.image):
        raise MalformedError("inputs of an impossible shape")
    impossible = [name for name, column in summary.columns.items() if not column.can_be(summary.sizes[0])]
    impossible += [name for name, tally in summary.tallies.items() if not tally.can_be(MOST_ROWS)]
    if impossible:
        raise MalformedError(f"impossible statistics of the column {quoted(impossible[0])}")
    return summary


def summary_in(told: pb.Summary) -> Summary:
    labels, counts = [each.name for each in told.positives or told.labels], counts_of(told.labels)
    if told.positives:
        negatives, positives = counts_of(told.negatives), counts_of(told.positives)
        counts = np.stack([negatives, positives, counts - negatives - positives], -1)
    exact = {each.name: _column(each) for each in told.columns if not each.HasField("tally")}
    noisy = {each.name: _tally(each.tally) for each in told.columns if each.HasField("tally")}
    return Summary(labels, counts, exact, noisy, tuple(told.shape), dict(told.subgroups), list(told.group_sketch))


def _column(told: pb.Column) -> ColumnSummary:
    moments, bins = list(told.moments), [Bin(each.rows, each.mean, each.deviation) for each in told.bins]
    return ColumnSummary(
        told.present,
        told.missing,
        shown(told.unfit),
        moments,
        dict(told.categories),
        bins,
        told.timed,
        told.kind,
        told.unit,
    )


def _tally(told: pb.Tally) -> tallies.Tally:
    if len(told.sums) != np.prod(tallies.SHAPE):
        raise MalformedError("noisy counts of another shape than was asked for")
    return tallies.Tally(np.reshape(told.sums, tallies.SHAPE), dict(sorted(told.words.items())), told.deviation)


def _check_counts(summary: pb.Summary) -> None:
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
    if summary.group_sketch and not group_sketch.can_be(list(summary.group_sketch), MOST_ROWS):
        raise MalformedError("an impossible sketch of groups")
    if len(summary.shape) not in (0, 3) or not 0 < np.prod(summary.shape, dtype=float) <= MOST_VALUES_IN_A_ROW:
        raise MalformedError("inputs of an impossible shape")
