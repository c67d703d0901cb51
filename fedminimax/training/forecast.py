"""What a private run will be able to release, said before its ε is spent."""

import math

from fedminimax.config.data_kinds import AT_SITES
from fedminimax.privacy.mechanism import Mechanism, PrivacySpec
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION
from fedminimax.tasks import Task
from fedminimax.tasks.evaluator import all_statistics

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


def noise_on_shares(task: Task) -> float:
    """Return the deviation of the noise on a class's share of the training rows."""
    config = task.config
    protected = config.clients if config.dp == "client" else len(task.dataset.train)
    return PrivacySpec.of(config).for_labels().deviation * math.sqrt(_sources_of_noise(task)) / protected


def _sources_of_noise(task: Task) -> int:
    return task.config.clients if task.config.dataset in AT_SITES else 1


def shortage(task: Task) -> str:
    """Return a warning if the test rows of the rarer side, as the noisy counts have them, will not give figures."""
    share = task.rarest_share() if task.noise_on_shares else None
    if share is None:
        return ""
    releases = len(task.decisions_from(None)) * sum(bool(each.bounded_size) for each in all_statistics(task).values())
    needed = rows_needed(PrivacySpec.of(task.config), _sources_of_noise(task), releases)
    rarer_rows = share * len(task.dataset.test)
    if rarer_rows >= needed:
        return ""
    return (
        f"about {rarer_rows:,.0f} test rows are of the rarer side, and figures take about {needed:,} at this ε. The "
        "run may release only a range for its AUC, and an estimated calibration and threshold. For more, add rows or "
        "raise --epsilon."
    )
