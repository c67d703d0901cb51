"""What noisy counts of scores still tell where one side has too few rows for its own counts to show.

Both sides together show how the scores are spread, and the training side's noisy count gives the positives' share. That
leaves one unknown, the slope of the calibration, on which the positives' counts are weak evidence. Its prior makes
every AUC as likely as any other. All of this is post-processing, and costs no ε.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from fedminimax.metrics.binary import Decision, auc_of_counts
from fedminimax.statistics.scores import COARSE, NoisyScores
from fedminimax.statistics.statistic import Floats

DEVIATIONS, SKEWS = np.geomspace(0.02, 50, 36), np.geomspace(1 / 3, 3, 7)
# For each deviation of the scores. They reach AUCs from nearly 0 to nearly 1.
SLOPES = np.sinh(np.linspace(-3.5, 3.5, 56))
# Real scores follow no bell, so a bucket's rows may be off by this share of those that a bell gives it.
MISFIT = 0.3
SHARES_TRIED, RAREST = 13, 0.002


class Share(NamedTuple):
    """The positives' share of the training rows, and the deviation of the noise on it."""

    value: float
    deviation: float


class Part(NamedTuple):
    """Some held-out rows: their number, which is public, and their noisy counts."""

    rows: int
    scores: NoisyScores


class Posterior:
    def __init__(self, parts: Sequence[Part], labelled: Sequence[Part], share: Share) -> None:
        """All the `parts` show the spread of the scores. Only those that are `labelled` show how the sides differ."""
        self._spread = _spread_of(parts)
        centred = COARSE.middles - self._spread @ COARSE.middles
        self._slopes = SLOPES / max(np.sqrt(self._spread @ centred**2), DEVIATIONS[0])
        offsets = np.linspace(-3, 3, SHARES_TRIED)
        self._shares = (share.value + share.deviation * offsets).clip(RAREST, 1 - RAREST)

        # These have the shape [shares, slopes], and then [buckets].
        positives = self._spread * self._probabilities(self._slopes[None], self._shares[:, None])[1]
        self._aucs = auc_of_counts(self._spread - positives, positives)
        evidence = -(offsets[:, None] ** 2) / 2 + np.log(np.gradient(self._aucs, axis=1).clip(min=1e-6))
        rarer = int(share.value <= 0.5)
        for rows, scores in labelled:
            expected = rows * (positives if rarer else self._spread - positives)
            evidence = evidence + _log_likelihood(scores.counts[rarer], expected, scores.deviation**2)
        self._weights = np.exp(evidence - evidence.max())

    def auc_range(self) -> tuple[float, float]:
        """Return the range that holds 95% of the posterior."""
        low, high = _quantiles(self._aucs, self._weights, [0.025, 0.975])
        return float(low), float(high)

    def decision(self, max_fpr: float) -> Decision:
        """Return the median calibration among those that keep the scores' order, with a threshold on an edge."""
        weights = self._weights * (self._slopes > 0)
        (slope,) = _quantiles(self._slopes, weights.sum(0) + 1e-300 * (self._slopes > 0), [0.5])
        (share,) = _quantiles(self._shares, self._weights.sum(1), [0.5])
        intercept, probabilities = self._probabilities(slope, share)
        # Of the rows above each edge.
        called, hits = (np.cumsum(each[::-1])[::-1][1:] for each in (self._spread, self._spread * probabilities))
        if max_fpr:
            edge = min(int((called - hits > max_fpr * (1 - share)).sum()), len(called) - 1)
        else:
            edge = int((hits / (called + share)).argmax())
        calibrated = Decision(float(slope), float(intercept))
        return calibrated._replace(threshold=float(calibrated.probability(COARSE.edges)[edge]))

    def _probabilities(self, slopes: Floats, shares: Floats) -> tuple[Floats, Floats]:
        """Return the intercepts at which the mean probabilities are these shares, and each bucket's probability."""
        tilted = np.multiply.outer(slopes + 0 * shares, COARSE.middles)
        low, high = -tilted.max(-1) - 20, -tilted.min(-1) + 20
        for _ in range(60):
            middle = (low + high) / 2
            is_high = Decision().probability(tilted + middle[..., None]) @ self._spread > shares
            low, high = np.where(is_high, low, middle), np.where(is_high, middle, high)
        return low, Decision().probability(tilted + low[..., None])


@dataclass(kw_only=True)
class FaintScores(NoisyScores):
    """They stand for no rows, so they give no figure. They do give a calibration and a threshold."""

    posterior: Posterior

    def fitted(self, max_fpr: float = 0) -> Decision:
        return self.posterior.decision(max_fpr)


def _spread_of(parts: Sequence[Part]) -> Floats:
    """Return each bucket's share of the rows: that of a bell, moved towards the counts as far as they are sure."""
    rows, counts = sum(part.rows for part in parts), sum(part.scores.counts.sum(0) for part in parts)
    variance = sum(2 * part.scores.deviation**2 for part in parts)
    bells = rows * _bells()
    evidence = _log_likelihood(np.asarray(counts), bells, variance)
    bell = np.average(bells, axis=0, weights=np.exp(evidence - evidence.max()))
    doubt = _doubt_about(bell)
    found = (bell + (counts - bell) * doubt / (doubt + variance)).clip(min=1e-9)
    return np.asarray(found / found.sum())


@cache
def _bells() -> Floats:
    """Return the buckets' shares under many bells, each with a deviation below its peak and another above."""
    peaks = np.sort(np.concatenate([COARSE.middles, COARSE.edges]))
    distances = (COARSE.edges - peaks[:, None, None, None]) / DEVIATIONS[:, None, None]
    left, right = 1 / SKEWS[:, None], SKEWS[:, None]
    widths = np.where(distances < 0, left, right)
    from_peak = torch.special.ndtr(torch.from_numpy(distances / widths)).numpy() - 0.5
    below = (left + 2 * widths * from_peak) / (left + right)
    return np.diff(below, prepend=0, append=1).reshape(-1, COARSE.buckets).clip(min=0)


def _doubt_about(expected: Floats) -> Floats:
    """Return the variance of the true counts about those that a model expects."""
    return expected + (MISFIT * expected) ** 2


def _log_likelihood(counts: Floats, expected: Floats, noise_variance: float) -> Floats:
    variance = noise_variance + _doubt_about(expected)
    return np.asarray(-((counts - expected) ** 2 / variance + np.log(variance)).sum(-1) / 2)


def _quantiles(values: Floats, weights: Floats, shares: Sequence[float]) -> Floats:
    order = np.argsort(values, axis=None)
    running = weights.ravel()[order].cumsum()
    return np.asarray(values.ravel()[order][running.searchsorted(np.multiply(shares, running[-1]))])
