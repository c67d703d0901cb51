"""What a task can get from the training rows. Whoever holds the rows decides it."""

from dataclasses import dataclass
from enum import Enum


class Answers(Enum):
    # `Task.correct` may ask any number of questions about every model.
    EXACT = "exact"
    # `Task.correct_by` gets the values of the task's training statistics, with noise and for the last model alone.
    NOISY = "noisy"
    NONE = "none"


@dataclass(frozen=True, kw_only=True)
class Access:
    answers: Answers = Answers.EXACT
    # Whether the answers may go beyond counts, to sums of the rows' features.
    sums_features: bool = True
    # Such a sum must hide each row of a holder that has this many. It is 0 where all the rows lie together.
    rows_of_a_holder: int = 0
    # Whether each row's field is clipped by itself, which takes the weight off a row that is to count for more.
    clips_rows: bool = False
    # Whether `Dataset.subgroups` has even the rare ones.
    names_every_group: bool = True
