"""What a run lets its task ask of the training rows. Both ends of a study work it out from the settings."""

import numpy as np

from fedminimax.config import Config
from fedminimax.config.aggregation import is_robust
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.privacy import covers_statistics
from fedminimax.data import Partition
from fedminimax.tasks.access import Access, Answers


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
        answers=answers_in(config),
        # Exact sums of features would be outside ε, and a hostile client's would be outside the defence.
        sums_features=config.dp == "none" and not is_defended,
        # A sum needs three parts, so the third largest site must have enough rows for its own.
        rows_of_a_holder=int(np.sort(partition.sizes)[-3:][0]) if is_at_sites else 0,
        clips_rows=config.dp == "example",
        names_every_group=not (is_at_sites or covers_statistics(config)),
    )
