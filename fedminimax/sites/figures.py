"""A site's accumulators as they travel. Those of several sites merge into those of their pooled rows."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.metrics.accumulators import BinaryScores, GroupAccuracy
from fedminimax.sites import protocol_pb2 as pb
from fedminimax.tasks import Task
from fedminimax.tasks.grouped import Grouped
from fedminimax.tasks.two_classes import TwoClasses

# The buckets are even in asinh(4·logit): 0.004 wide near a logit of 0, and 1.6% of the logit further out, up to ±370.
BUCKETS, REACH, STRETCH = 1024, 8, 4
MIDDLES = np.sinh((np.arange(BUCKETS) + 0.5) * 2 * REACH / BUCKETS - REACH) / STRETCH


def bucketed(scores: BinaryScores) -> pb.Buckets:
    logits = np.nan_to_num(scores.logits, posinf=1e9, neginf=-1e9)
    places = ((np.arcsinh(STRETCH * logits) + REACH) * BUCKETS / (2 * REACH)).clip(0, BUCKETS - 1).astype(np.int64)
    positives, negatives = (Counter(places[side].tolist()) for side in (scores.positive, ~scores.positive))
    return pb.Buckets(positives=positives, negatives=negatives)


def rows_in(buckets: pb.Buckets) -> float:
    """Infinite if it names a bucket that there is not."""
    counts = [*buckets.positives.items(), *buckets.negatives.items()]
    return sum(count if place < BUCKETS else np.inf for place, count in counts)


def dense(buckets: pb.Buckets) -> Indices:
    """[negative and positive, buckets]"""
    counts = np.zeros((2, BUCKETS), np.int64)
    for side, found in zip(counts, (buckets.negatives, buckets.positives), strict=True):
        side[list(found)] = list(found.values())
    return counts


def scores_in(buckets: pb.Buckets) -> BinaryScores:
    """Each row's logit is the middle of its bucket."""
    return BinaryScores.of_counts(MIDDLES, dense(buckets))


def pooled_scores(sites: Iterable[Iterable[pb.Buckets]], labels: int) -> list[BinaryScores]:
    """For each label. A site without such rows has no buckets."""
    told = [own for buckets in sites if (own := list(buckets))]
    return [BinaryScores().merge(scores_in(own[label]) for own in told) for label in range(labels)]


def pooled_groups(sites: Iterable[Mapping[str, pb.Hits]]) -> GroupAccuracy:
    return GroupAccuracy().merge(
        GroupAccuracy(Counter({name: hits.rows}), Counter({name: hits.right}))
        for own in sites
        for name, hits in sorted(own.items())
    )


def pooled_metrics(task: Task, sites: Sequence[pb.Figures], names: Collection[str]) -> dict[str, float]:
    """Return those of the named metrics that follow from the sites' buckets and groups' counts."""
    metrics: dict[str, float] = {}
    for part, prefix in (("test", ""), ("validation", "val_")):
        found: dict[str, float] = {}
        is_ranked = any(prefix + name in names for name in ("auc", "recall_at_fpr", "average_precision"))
        if is_ranked and isinstance(task, TwoClasses) and task.label_count:
            scores = pooled_scores((getattr(each, part) for each in sites), task.label_count)
            found |= task.chosen_metrics(scores) | task.aucs(scores)
        if isinstance(task, Grouped):
            groups = pooled_groups(getattr(each, f"{part}_groups") for each in sites)
            found |= task.metrics_of_groups(groups.compute())
        metrics |= {prefix + name: value for name, value in found.items() if prefix + name in names}
    return metrics
