"""Scores as counts in fixed buckets. The counts of several sites add up to those of their pooled rows."""

from collections.abc import Iterable

import numpy as np

from fedminimax.metrics.binary import Flags, Scores
from fedminimax.sites import protocol_pb2 as pb

# The buckets are even in asinh(4·logit): 0.004 wide near a logit of 0, and 1.6% of the logit further out, up to ±370.
BUCKETS, REACH, STRETCH = 1024, 8, 4


def counted(logits: Scores, positive: Flags) -> pb.Buckets:
    places = (np.arcsinh(STRETCH * np.nan_to_num(logits, posinf=1e9, neginf=-1e9)) + REACH) * BUCKETS / (2 * REACH)
    places = places.clip(0, BUCKETS - 1).astype(np.int64)
    sides = (np.unique(places[side], return_counts=True) for side in (positive, ~positive))
    positives, negatives = (dict(zip(found.tolist(), counts.tolist(), strict=True)) for found, counts in sides)
    return pb.Buckets(positives=positives, negatives=negatives)


def holds(buckets: pb.Buckets, rows: int) -> bool:
    counts = [*buckets.positives.items(), *buckets.negatives.items()]
    return all(place < BUCKETS for place, _ in counts) and sum(count for _, count in counts) == rows


def as_rows(buckets: Iterable[pb.Buckets]) -> tuple[Scores, Flags]:
    """A logit, at the middle of its bucket, and a side for each row that was counted."""
    counts = np.zeros((2, BUCKETS), np.int64)
    for each in buckets:
        for side, found in zip(counts, (each.negatives, each.positives), strict=True):
            for place, count in found.items():
                side[place] += count
    middles = np.sinh((np.arange(BUCKETS) + 0.5) * 2 * REACH / BUCKETS - REACH) / STRETCH
    return np.repeat(np.tile(middles, 2), counts.flatten()), np.repeat([False, True], counts.sum(1))
