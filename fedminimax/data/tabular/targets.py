"""The mean and deviation of labels that are numbers, where they may not be taken from the exact rows.

A target is summarised as a column of numbers is, and travels among a summary's columns. So the rule on few rows, the
masks and the noise cover it as they cover those.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedminimax.data.dataset import Moments
from fedminimax.data.specs import SummarySpec
from fedminimax.data.tabular.features import Column
from fedminimax.data.tabular.histogram import Bin, Histogram
from fedminimax.data.tabular.parsing import Floats
from fedminimax.data.tabular.summaries import ColumnSummary, told_of
from fedminimax.data.tabular.tallies import Tally
from fedminimax.privacy.mechanism import Mechanism

# Each of a row's targets has a summary of its own, and an equal share of the labels' ε.
MOST_TARGETS = 1000
NOTHING_SHOWS = Moments(0.0, 0.0)


def target_names(shape: Sequence[int], column: str = "") -> list[str]:
    """Return the names that the targets have in a summary. `column` is the label, if the rows are a table's."""
    count = math.prod(shape)
    return [column or "y"] if count == 1 else [f"y[{place}]" for place in range(count)]


def summaries_of(targets: Floats, fewest_rows: int, column: str = "") -> dict[str, ColumnSummary]:
    """Return a histogram of each target. Unlike a mean, it does not give a single wild value away."""
    spec = SummarySpec(fewest_rows=fewest_rows, scaling="robust")
    every_row = np.ones(len(targets), bool)
    return {
        name: told_of(Column(name, "number", values), every_row, True, spec)
        for name, values in _by_name(targets, column).items()
    }


def tallies_of(targets: Floats, weights: Floats, mechanism: Mechanism, column: str = "") -> dict[str, Tally]:
    """Return noisy counts of each target. They take the labels' share of ε, since there are no classes to count."""
    by_name = _by_name(targets, column)
    share = mechanism.part(1 / len(by_name))
    return {name: Tally.of_numbers(name, values, weights, share) for name, values in by_name.items()}


def moments_of_summaries(summaries: Sequence[ColumnSummary]) -> Moments:
    """A masked sum has the target's moments in the place of its histogram."""
    bins = [each for summary in summaries for each in summary.bins]
    bins += [Bin(summary.present, *summary.moments) for summary in summaries if summary.moments]
    return _moments(Histogram.added(bins))


def moments_of_tallies(tallies: Sequence[Tally]) -> Moments:
    return _moments(Tally.added(tallies).numbers())


def moments_by_site(targets: Floats, sites: np.ndarray, fewest_rows: int) -> list[Moments]:
    """Return the moments that a study would find. `sites` has the site of each of these training rows."""
    told = [summaries_of(targets[sites == site], fewest_rows) for site in np.unique(sites)]
    return [moments_of_summaries([own[name] for own in told]) for name in told[0]]


def noisy_moments(targets: Floats, weights: Floats, mechanism: Mechanism) -> list[Moments]:
    if (count := targets[0].size) > MOST_TARGETS:
        return [NOTHING_SHOWS] * count
    return [moments_of_tallies([tally]) for tally in tallies_of(targets, weights, mechanism).values()]


def _moments(histogram: Histogram) -> Moments:
    return Moments(*histogram.moments()) if len(histogram) else NOTHING_SHOWS


def _by_name(targets: Floats, column: str) -> dict[str, Floats]:
    return dict(zip(target_names(targets.shape[1:], column), targets.reshape(len(targets), -1).T, strict=True))
