"""The words in which a component declares what it needs of a run, and what it offers or rules out."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from inspect import signature


class Capability(Enum):
    # A run has these, unless one of its features rules them out.
    SIMULATION = "simulated clients"
    SINGLE_REPLIES = "sight of single replies"
    SHORT_REPLIES = "replies that travel as a compressor has made them"
    UNEVEN_DRAWS = "sums of few clients, with any weights"
    EXACT_MEAN = "the exact mean of the replies"
    COHORT = "several replies a round"
    ONE_UPDATE = "one update a round, and no variates"
    EQUAL_STEPS = "one step count for all clients"
    EQUAL_WEIGHTS = "equal weights"
    MEAN_STEPS = "a round's mean step count, where clients differ in theirs"
    CHOSEN_BATCHES = "batches in which a row's chance depends on its label or on earlier batches"
    PLAIN_STEPS = "local steps as long as their fields"
    FULL_PRECISION = "networks that run in their own precision"
    EXACT_DATA = "the use of the rows without noise"
    EXACT_STATISTICS = "the use of labels, counts and figures without noise"
    # A run has these only if one of its features offers them.
    LATE_UPDATES = "updates that arrive one by one"
    CLIENT_WEIGHTS = "a dual weight for each client"


ON_OFFER = (Capability.LATE_UPDATES, Capability.CLIENT_WEIGHTS)
# How the refusal ends of whatever needs EXACT_STATISTICS.
OUTSIDE_EPSILON = (
    ". So --epsilon would not hold. Leave it out, or declare all but the training public with --statistics-epsilon 0."
)


# The name of the setting that turns a feature on, or a test whose parameters are named as the settings that decide it.
Switch = str | Callable[..., object]


@dataclass(frozen=True)
class Feature:
    """Something that a run may have. `compatibility.py` checks a run's features against one another."""

    name: str
    when: Switch = lambda: True
    # For each need, the refusal of a run that lacks it: a cause and a fix, which may name settings in braces.
    needs: Mapping[Capability, str] = field(default_factory=dict)
    offers: Collection[Capability] = ()
    rules_out: Collection[Capability] = ()

    def is_on(self, settings: object) -> bool:
        if isinstance(self.when, str):
            return bool(getattr(settings, self.when))
        return bool(self.when(*(getattr(settings, name) for name in _parameters_of(self.when))))


@lru_cache(maxsize=256)
def _parameters_of(test: Callable[..., object]) -> tuple[str, ...]:
    return tuple(signature(test).parameters)
