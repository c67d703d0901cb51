"""How the scores of each label's positives and negatives are spread. Away from the rows they are counts in buckets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedminimax.data.labels import UNKNOWN
from fedminimax.metrics.accumulators import BinaryScores, Figures
from fedminimax.metrics.binary import Z_95, Decision, Flags, auc_of_counts, has_both
from fedminimax.metrics.clustered import auc_interval
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION, Floats, Scored, Statistic, Sum, widened


class Grid(NamedTuple):
    """Buckets that are even in asinh(stretch · logit) from −reach to reach. The ends are open.

    The edge that is nearest to the `cut` is moved onto it, so that the counts show which rows lie above the cut.
    """

    buckets: int
    stretch: float
    reach: float
    cut: float = 0

    @property
    def middles(self) -> Floats:
        return self._marks()[1::2]

    @property
    def edges(self) -> Floats:
        """Those between the buckets. A score on an edge lies in the lower bucket."""
        return self._marks()[2:-1:2]

    def counts(self, scores: BinaryScores) -> Sum:
        """Return a matrix of [negative and positive, buckets]."""
        places = scores.positive * self.buckets + self.edges.searchsorted(scores.logits)
        return np.bincount(places, minlength=2 * self.buckets).reshape(2, self.buckets)

    def _marks(self) -> Floats:
        marks = np.sinh(np.linspace(-self.reach, self.reach, 2 * self.buckets + 1)) / self.stretch
        buckets_below = marks[1::2].searchsorted(self.cut)
        if 0 < buckets_below < self.buckets:
            marks[2 * buckets_below] = self.cut
        return marks


# A bucket is 0.004 wide near a logit of 0, and 1.6% of the logit further out, up to ±370.
FINE = Grid(1024, stretch=4, reach=8)
# Each bucket gets noise of its own, so a private release has few.
COARSE = Grid(48, stretch=2, reach=4)

# A bucket surely holds rows if its count is so many deviations of the noise.
SURE = 5
# Beyond the sure ones, a stretch of buckets holds a thin tail if its sum is so many deviations of that sum's noise.
LIKELY = 3
# So many buckets are kept beyond those.
TAIL_BUCKETS = 2
RESAMPLES, WIDEST_MARGIN = 100, 0.08


@dataclass
class NoisyScores(BinaryScores):
    """Scores that stand for noisy counts. There are none where those would mislead."""

    # How far the noise, and the pairs that share a bucket, may have moved the AUC.
    margin: float = 0
    # That of the noise on each count.
    deviation: float = 0
    # The counts as they were released, of [negative and positive, buckets].
    counts: Floats = field(default_factory=lambda: np.zeros((2, COARSE.buckets)))

    @property
    def is_faint(self) -> bool:
        """Whether there are counts, but the noise hides a side's."""
        return bool(self.counts.any()) and not len(self.logits)

    def compute(self, decision: Decision | None = None) -> Figures:
        figures = super().compute(decision)
        auc = figures["auc"]
        if auc is None:
            return figures | {"positives": None}
        figures["auc_interval"] = widened(auc, figures["auc_interval"] or (auc, auc), self.margin)
        return figures | self._under_noise(decision) if decision else figures

    def average_precision(self) -> float:
        return self._untied().average_precision()

    def recall_at(self, max_fpr: float) -> float:
        return self._untied().recall_at(max_fpr)

    def _untied(self) -> BinaryScores:
        """Spread each side's rows evenly over their bucket. As ties, they could only be called all together."""
        ranks = np.unique(self.logits, return_inverse=True)[1].astype(float)
        for side in (self.positive, ~self.positive):
            for bucket in np.unique(self.logits[side]):
                rows = side & (self.logits == bucket)
                ranks[rows] += (np.arange(rows.sum()) + 0.5) / rows.sum()
        return BinaryScores(ranks, self.positive)

    def _under_noise(self, decision: Decision) -> Figures:
        """Return how far the noise may have moved the rates, or that they are undefined."""
        called = decision.probability(self.logits) >= decision.threshold
        if called.all() or not called.any():  # The rows of the other answer may lie within the noise.
            return dict.fromkeys(("sensitivity", "specificity", "precision", "f1"))
        above = int((decision.probability(COARSE.middles) >= decision.threshold).sum())
        below = COARSE.buckets - above

        def margin(side: Flags) -> float:
            share = float(called[side].mean())
            variance = (1 - share) ** 2 * above + share**2 * below
            return Z_95 * self.deviation * math.sqrt(variance) / int(side.sum())

        return {"noise": {"sensitivity": margin(self.positive), "specificity": margin(~self.positive)}}

    def curves(self, decision: Decision | None) -> Figures:
        """A curve through so few noisy points would show the noise."""
        return {}

    def fitted(self, max_fpr: float = 0) -> Decision | None:
        """The threshold goes on an edge, since the counts do not show which rows of a bucket it would call."""
        decision = super().fitted(max_fpr)
        if decision is None:
            return None
        buckets_below = decision.probability(COARSE.middles).searchsorted(decision.threshold)
        if not 0 < buckets_below < COARSE.buckets:
            return decision
        return decision._replace(threshold=float(decision.probability(COARSE.edges)[buckets_below - 1]))


class Scores(Statistic[Sequence[BinaryScores]]):
    """Its value has an entry for each label, with the rows that are marked for that label."""

    def __init__(
        self,
        labels: int,
        logits: Callable[[Tensor], Tensor],
        has_several_labels: bool,
        cut: Callable[[], float] = lambda: 0,
    ) -> None:
        """`logits` takes the outputs to a matrix of [rows, labels]. `cut` returns that of the model being judged."""
        self._labels, self._logits, self._has_several_labels = labels, logits, has_several_labels
        self._cut = cut

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return (
            f"for two classes, their scores as counts in {FINE.buckets:,} buckets; of several labels, the same for "
            f"each whose sides have none or {fewest_rows} or more rows"
        )

    @classmethod
    def describe_noisy(cls) -> str:
        return "how the held-out rows' scores are spread"

    def of(self, rows: Scored) -> Sequence[BinaryScores]:
        logits = self._logits(rows.outputs).T.cpu().numpy()
        marks = rows.targets.reshape(len(rows.outputs), self._labels).T.cpu().numpy()
        return [
            BinaryScores(scores, own == 1, rows.samples.groups).of(own != UNKNOWN)
            for scores, own in zip(logits, marks, strict=True)
        ]

    def without_few_rows(self, value: Sequence[BinaryScores], fewest_rows: int) -> Sequence[BinaryScores]:
        """A single label's counts are told in the summary however rare a side is, so its scores are told too."""
        if not self._has_several_labels:
            return value
        return [BinaryScores() if has_rare_side(each.positive, fewest_rows) else each for each in value]

    def exact_figures(self, value: Sequence[BinaryScores]) -> dict[str, float]:
        """A site's own scores rank the rows that share a bucket, and know which rows are of one patient."""
        found = {}
        for label, scores in enumerate(value):
            if has_both(scores.positive):
                found[f"auc/{label}"] = scores.roc().auc
                interval = auc_interval(scores.logits, scores.positive, scores.groups) or ()
                found |= dict(zip((f"low/{label}", f"high/{label}"), interval, strict=False))
        return found

    def blank(self) -> Sum:
        return np.zeros((self._labels, 2, FINE.buckets), np.int64)

    def as_sum(self, value: Sequence[BinaryScores]) -> Sum:
        return np.stack([self._at_the_cut(FINE).counts(each) for each in value])

    def from_sum(self, total: Sum) -> Sequence[BinaryScores]:
        return [BinaryScores.of_counts(self._at_the_cut(FINE).middles, counts) for counts in total]

    def can_be(self, total: Sum, rows: int) -> bool:
        counted, least = total.sum((1, 2)), 0 if self._has_several_labels else rows
        return bool((total >= 0).all() and ((least <= counted) & (counted <= rows)).all())

    @property
    def bounded_size(self) -> int:
        return self._labels * 2 * COARSE.buckets

    def as_bounded_sum(self, value: Sequence[BinaryScores]) -> Floats:
        grid = self._at_the_cut(COARSE)
        return np.stack([grid.counts(each) for each in value]).flatten() / math.sqrt(self._labels)

    def from_noisy_sum(self, total: Floats, deviation: float) -> Sequence[BinaryScores]:
        scale = math.sqrt(self._labels)
        return [_noisy_scores(scale * counts, scale * deviation) for counts in total.reshape(self._labels, 2, -1)]

    def _at_the_cut(self, grid: Grid) -> Grid:
        return grid._replace(cut=self._cut())


class AllScores(Scores):
    """No label is withheld for having few rows on a side, so a sum over sites never comes down to one site's."""

    @classmethod
    def describe(cls, fewest_rows: int) -> str:
        return f"for each label or class, the scores of its two sides as counts in {FINE.buckets:,} buckets"

    def without_few_rows(self, value: Sequence[BinaryScores], fewest_rows: int) -> Sequence[BinaryScores]:
        return value


def has_rare_side(positive: Flags, fewest_rows: int) -> bool:
    return any(0 < side.sum() < fewest_rows for side in (positive, ~positive))


def _noisy_scores(noisy: Floats, deviation: float) -> NoisyScores:
    blank = NoisyScores(deviation=deviation, counts=noisy)
    if not noisy.any():
        return blank
    counts = _denoised(noisy, deviation)
    if counts.sum(1).min() <= ROWS_FOR_A_DEVIATION * deviation:
        return blank
    margin = _margin(counts, deviation)
    if not margin <= WIDEST_MARGIN:
        return blank
    scores = BinaryScores.of_counts(COARSE.middles, counts)
    return NoisyScores(scores.logits, scores.positive, margin=margin, deviation=deviation, counts=noisy)


def _denoised(counts: Floats, deviation: float) -> Floats:
    """Return whole counts whose running sums are nearest to the noisy ones. Clipping each at 0 would make rows up."""
    from scipy.optimize import isotonic_regression  # Only a private run should wait for it.

    sure = np.flatnonzero(counts.sum(0) > SURE * deviation)
    if len(sure):  # Noise in the empty buckets at either end would pass for rows with extreme scores.
        first = sure[0] - _tail_length(np.flip(counts[:, : sure[0]], 1), deviation)
        last = sure[-1] + _tail_length(counts[:, sure[-1] + 1 :], deviation)
        buckets = np.arange(COARSE.buckets)
        counts = counts * ((buckets >= first) & (buckets <= last))
    so_far = np.stack([isotonic_regression(side.cumsum()).x for side in counts]).clip(min=0).round()
    return np.diff(so_far, prepend=0)


def _tail_length(beyond: Floats, deviation: float) -> int:
    """Return how many of these buckets to keep, from the first on. Many rows may lie too thinly for any one to show."""
    length = 0
    while length < beyond.shape[1]:
        sums = beyond[:, length:].cumsum(1)
        of_either_side_or_both = np.maximum(sums.max(0), sums.sum(0) / math.sqrt(2))
        evidence = of_either_side_or_both / np.sqrt(np.arange(1, sums.shape[1] + 1))
        if evidence.max() <= LIKELY * deviation:
            break
        length += int(evidence.argmax()) + 1
    return length + TAIL_BUCKETS


def _margin(counts: Floats, deviation: float) -> float:
    """Return how far the noise, and the pairs that share a bucket, may have moved the AUC of these counts."""
    noises = np.random.default_rng(0).normal(0, deviation, (RESAMPLES, *counts.shape))
    resampled = np.array([auc_of_counts(*_denoised(counts + noise, deviation)) for noise in noises])
    errors = np.nan_to_num(resampled - auc_of_counts(*counts), nan=0.5)
    ties = float(counts.prod(0).sum() / counts.sum(1).prod())
    return Z_95 * math.sqrt(np.square(errors).mean()) + ties**2 / 2
