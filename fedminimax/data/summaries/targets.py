"""The mean and deviation of labels that are numbers, where they may not be taken from the exact rows.

A target is summarised as a column of numbers is, and travels among a summary's columns. So the rule on few rows, the
masks and the noise cover it as they cover those.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedminimax.data.dataset import Moments
from fedminimax.data.schema import Summary
from fedminimax.data.specs import SummarySpec
from fedminimax.data.summaries.columns import ColumnSummary, summarise
from fedminimax.data.summaries.histogram import Bin, Histogram
from fedminimax.data.summaries.tallies import Tally
from fedminimax.data.tabular.features import Cells
from fedminimax.data.tabular.parsing import Floats
from fedminimax.privacy.mechanism import Mechanism

# Each of a row's targets has a summary of its own, and an equal share of the labels' ε.
MOST_TARGETS = 1000
NOTHING_SHOWS = Moments(0.0, 0.0)


def target_names(shape: Sequence[int], column: str = "") -> list[str]:
    """Return the names that the targets have in a summary. `column` is the label, if the rows are a table's."""
    count = math.prod(shape)
    return [column or "y"] if count == 1 else [f"y[{place}]" for place in range(count)]


def by_name(targets: Floats, column: str = "") -> dict[str, Floats]:
    """Return each target's values under its name in a summary."""
    return dict(zip(target_names(targets.shape[1:], column), targets.reshape(len(targets), -1).T, strict=True))


def summary_of_target(name: str, values: Floats, fewest_rows: int) -> ColumnSummary:
    """Return its histogram. Unlike a mean, that does not give a single wild value away."""
    return summarise(Cells.of_numbers(name, values), SummarySpec(fewest_rows=fewest_rows, scaling="robust"))


def tallies_of_targets(targets: Mapping[str, Floats], weights: Floats, mechanism: Mechanism) -> dict[str, Tally]:
    """Return noisy counts of each target. They take the labels' share of ε, since there are no classes to count."""
    share = mechanism.part(1 / len(targets))
    return {
        name: Tally.of(name, *Cells.of_numbers(name, values).as_every_kind(), weights, share)
        for name, values in targets.items()
    }


def moments_in(summaries: Sequence[Summary], name: str) -> Moments:
    """Return the moments of this target over all the sites."""
    if tallies := [each.tallies[name] for each in summaries if name in each.tallies]:
        return _moments(Tally.added(tallies).numbers())
    return _moments_of_columns([each.columns[name] for each in summaries if name in each.columns])


def moments_by_site(targets: Floats, sites: np.ndarray, fewest_rows: int) -> list[Moments]:
    """Return the moments that a study would find. `sites` has the site of each of these training rows."""
    return [
        _moments_of_columns([summary_of_target(name, values[sites == site], fewest_rows) for site in np.unique(sites)])
        for name, values in by_name(targets).items()
    ]


def noisy_moments(targets: Floats, weights: Floats, mechanism: Mechanism) -> list[Moments]:
    if (count := targets[0].size) > MOST_TARGETS:
        return [NOTHING_SHOWS] * count
    return [_moments(tally.numbers()) for tally in tallies_of_targets(by_name(targets), weights, mechanism).values()]


def _moments_of_columns(summaries: Sequence[ColumnSummary]) -> Moments:
    """A masked sum has the target's moments in the place of its histogram."""
    bins = [each for summary in summaries for each in summary.bins]
    bins += [Bin(summary.present, *summary.moments) for summary in summaries if summary.moments]
    return _moments(Histogram.added(bins))


def _moments(histogram: Histogram) -> Moments:
    return Moments(*histogram.moments()) if len(histogram) else NOTHING_SHOWS
