"""A site's accumulators as they travel. Those of several sites merge into those of their pooled rows."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from fedminimax.data.dataset import Indices
from fedminimax.metrics.accumulators import BinaryScores, GroupAccuracy
from fedminimax.sites import protocol_pb2 as pb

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
