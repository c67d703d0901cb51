"""What a private run will be able to release, said before its ε is spent."""

import math

from fedminimax.privacy.mechanism import Mechanism, PrivacySpec
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION

# Just above the least number of rows, the noise still hides a figure about every other time.
SAFETY = 1.25
USUAL_TEST_SHARE = 0.2


def rows_needed(spec: PrivacySpec, sites: int, statistics: int = 1) -> int:
    """Return the test rows of a kind that a figure needs. Each site adds its own noise to each of the `statistics`."""
    return rows_needed_at(spec.for_held_out().part(0.5), sites * statistics)


def rows_needed_at(mechanism: Mechanism, sources: int) -> int:
    return math.ceil(SAFETY * ROWS_FOR_A_DEVIATION * mechanism.deviation * math.sqrt(sources))


def for_any_size(spec: PrivacySpec, sites: int) -> str:
    needed = rows_needed(spec, sites)
    return (
        f"At ε = {spec.epsilon:g}, the test figures of {sites} sites take about {needed:,} test rows of each class "
        f"over all of them, which is about {round(needed / USUAL_TEST_SHARE):,} rows of the rarer class in their "
        "files. With fewer, a model of two sides gets only a range for its AUC, and an estimated calibration and "
        "threshold."
    )


def for_rows(spec: PrivacySpec, sites: int, rows: int) -> str:
    """The sites' numbers of rows are public, and their numbers of positives are not."""
    share = rows_needed(spec, sites) / (USUAL_TEST_SHARE * max(1, rows))
    if share > 0.5:
        return f"The sites have {rows:,} rows, which is too few for test figures at this ε."
    return (
        f"The sites have {rows:,} rows, so there will be test figures if the rarer class is over {share:.1%} of them."
    )


def shortage(spec: PrivacySpec, sites: int, statistics: int, rarer_rows: float) -> str:
    """Return a warning if the test rows of the rarer side, as the noisy counts have them, will not give figures."""
    needed = rows_needed(spec, sites, statistics)
    if rarer_rows >= needed:
        return ""
    return (
        f"about {rarer_rows:,.0f} test rows are of the rarer side, and figures take about {needed:,} at this ε. The "
        "run may release only a range for its AUC, and an estimated calibration and threshold. For more, add rows or "
        "raise --epsilon."
    )
