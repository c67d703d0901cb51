"""What a run lets its task ask of the training rows. Both ends of a study work it out from the settings."""

from enum import Enum

import numpy as np

from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.privacy import covers_statistics
from fedminimax.data import Partition
from fedminimax.statistics.sums import TRAINING, NoisySums, Sums
from fedminimax.tasks import Task
from fedminimax.tasks.correction import Access, Ask, Correction, Question


class Answers(Enum):
    """How the training rows answer a correction."""

    # Any number of questions about every model.
    EXACT = "exact"
    # Those about the last model alone, and all from one release with noise.
    NOISY = "noisy"
    NONE = "none"


def answers_in(config: Config) -> Answers:
    if covers_statistics(config):
        # One client may hold any number of a count's rows, so only a row's part in it has a bound.
        return Answers.NOISY if config.dp == "example" else Answers.NONE
    if config.dp != "none" and config.dataset in AT_SITES:
        # Exact answers about models of its own choosing would let a coordinator read the rows that ε protects.
        return Answers.NONE
    return Answers.EXACT


def access_in(config: Config, partition: Partition) -> Access:
    is_at_sites, is_defended = config.dataset in AT_SITES, is_robust(config) or config.filter != "none"
    return Access(
        counts_every_model=answers_in(config) is Answers.EXACT,
        # Exact sums of features would be outside ε, and a hostile client's would be outside the defence.
        sums_features=config.dp == "none" and not is_defended,
        # A sum needs three parts, so the third largest site must have enough rows for its own.
        rows_of_a_holder=int(np.sort(partition.sizes)[-3:][0]) if is_at_sites else 0,
        withholds_rare_counts=is_at_sites and not covers_statistics(config),
    )


def outside_epsilon(config: Config, task: Task) -> list[str]:
    """Return what the task takes from the training rows without noise, beside its losses."""
    taken, answers = list(task.statistics), answers_in(config)
    if task.correction.found and answers is not Answers.NOISY:
        taken.append("the rows of each group and label")
    if task.correction.found and answers is Answers.EXACT:
        taken.append("the threshold that keeps the limits")
    return taken


class TrainingRelease:
    """The one noisy release about a model. All of a correction's questions are answered from it, at no further cost."""

    def __init__(self, correction: Correction) -> None:
        self._correction = correction
        self.form = self._form_for({})

    def before_noise(self) -> Sums:
        """Return the sums of the training rows that lie here."""
        return {TRAINING: self.form.bounded(self._correction.values_here({}))}

    def answers_from(self, noisy: Sums) -> Ask:
        return lambda question: self._form_for(question).values(noisy, TRAINING)

    def _form_for(self, question: Question) -> NoisySums:
        return NoisySums(self._correction.statistics(question), parts=[TRAINING])
