"""The words in which a component declares what it needs of a run, and what it offers or rules out."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedminimax.config import Config


class Capability(Enum):
    # A run has these, unless one of its features rules them out.
    SIMULATION = "simulated clients"
    SINGLE_REPLIES = "sight of single replies"
    EXACT_MEAN = "the exact mean of the replies"
    COHORT = "several replies a round"
    ONE_UPDATE = "one update a round, and no variates"
    EQUAL_STEPS = "one step count for all clients"
    EQUAL_WEIGHTS = "equal weights"
    EXACT_DATA = "the use of the rows without noise"
    # A run has these only if one of its features offers them.
    LATE_UPDATES = "updates that arrive one by one"
    CLIENT_WEIGHTS = "a dual weight for each client"


ON_OFFER = (Capability.LATE_UPDATES, Capability.CLIENT_WEIGHTS)


@dataclass(frozen=True)
class Feature:
    """Something that a run may have. `compatibility.py` checks a run's features against one another."""

    name: str
    is_on: Callable[["Config"], object] = lambda config: True
    # For each need, the refusal of a run that lacks it: a cause and a fix, which may name settings in braces.
    needs: Mapping[Capability, str] = field(default_factory=dict)
    offers: Collection[Capability] = ()
    rules_out: Collection[Capability] = ()
