"""What a private run will be able to release, said before its ε is spent."""

import math
from typing import NamedTuple

from fedminimax.config.data_kinds import AT_SITES
from fedminimax.privacy.mechanism import Mechanism, PrivacySpec
from fedminimax.statistics.statistic import ROWS_FOR_A_DEVIATION
from fedminimax.tasks import Task
from fedminimax.tasks.evaluator import all_statistics

# With so many rows of each side for a deviation of the noise, it leaves an AUC its interval even where the scores are
# widely spread and rank poorly. A good model needs fewer.
ROWS_FOR_ANY_SCORES = 100
USUAL_TEST_SHARE = 0.2


class Needed(NamedTuple):
    """Rows of each class: with fewer than the `least` there is no figure, and with `enough` there nearly always is."""

    least: int
    enough: int

    @classmethod
    def at(cls, mechanism: Mechanism, sources: int) -> "Needed":
        """Each site adds its own noise, and so many statistics share the precision as if they were sites too."""
        deviation = mechanism.deviation * math.sqrt(sources)
        return cls(math.ceil(ROWS_FOR_A_DEVIATION * deviation), math.ceil(ROWS_FOR_ANY_SCORES * deviation))

    @classmethod
    def for_a_run(cls, spec: PrivacySpec, sources: int) -> "Needed":
        return cls.at(spec.for_held_out().part(0.5), sources)

    def __str__(self) -> str:
        return f"{self.least:,} to {self.enough:,}"


def for_any_size(spec: PrivacySpec, sites: int) -> str:
    return (
        f"At ε = {spec.epsilon:g}, the test figures of {sites} sites take {Needed.for_a_run(spec, sites)} test rows of "
        "each class over all of them, and the more the worse the model ranks. A fifth of the rows usually test. With "
        "fewer, a model of two sides gets only a range for its AUC, and an estimated calibration and threshold."
    )


def for_rows(spec: PrivacySpec, sites: int, rows: int) -> str:
    """The sites' numbers of rows are public, and their numbers of positives are not."""
    least, enough = (each / (USUAL_TEST_SHARE * max(1, rows)) for each in Needed.for_a_run(spec, sites))
    opening = f"The sites have {rows:,} rows"
    if least > 0.5:
        return f"{opening}, which is too few for test figures at this ε."
    outlook = f"and they are likely from {enough:.1%} on" if enough <= 0.5 else "and even then they are in doubt"
    return f"{opening}. Test figures need the rarer class to be over {least:.1%} of them, {outlook}."


def noise_on_shares(task: Task) -> float:
    """Return the deviation of the noise on a class's share of the training rows."""
    config = task.config
    protected = config.clients if config.dp == "client" else len(task.dataset.train)
    return PrivacySpec.of(config).for_labels().deviation * math.sqrt(_sources_of_noise(task)) / protected


def _sources_of_noise(task: Task) -> int:
    return task.config.clients if task.config.dataset in AT_SITES else 1


def shortage(task: Task) -> str:
    """Return a warning if the test rows of the rarer side, as the noisy counts have them, may not give figures."""
    share = task.rarest_share() if task.noise_on_shares else None
    if share is None:
        return ""
    releases = len(task.decisions_from(None)) * sum(bool(each.bounded_size) for each in all_statistics(task).values())
    needed = Needed.for_a_run(PrivacySpec.of(task.config), _sources_of_noise(task) * releases)
    rarer_rows = share * len(task.dataset.test)
    if rarer_rows >= needed.enough:
        return ""
    return (
        f"about {rarer_rows:,.0f} test rows are of the rarer side, and figures take {needed} at this ε. The run "
        f"{'is likely to' if rarer_rows < needed.least else 'may'} release only a range for its AUC, and an estimated "
        "calibration and threshold. For more, add rows or raise --epsilon."
    )
