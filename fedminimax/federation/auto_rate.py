"""The primal rate that sets itself. It is one rate for all clients, so none of them is favoured.

The rate is steered to where a round's load (`load.py`) is 1. A round whose load is far above that has run away.
"""

import math
from dataclasses import dataclass
from typing import Self

from fedminimax.config import Config

# The most by which the rate grows in a round: while the load is a small part of its aim, and from then on.
FIRST_GROWTH, GROWTH, SMALL_PART = 3, 1.4, 0.1
# Few networks bear much more than this, and an untrained one's load does not yet show it.
FIRST_GROWTH_UP_TO = 0.05
# How much of the earlier rounds is remembered. A round's load depends on who is drawn, so one says little.
MEMORY = 0.95
# The aim is 1/√(1 + round/this), to calm the noise. It does not depend on --rounds, so a run can be made longer.
PATIENT_ROUNDS = 100
# A loss that nears 0 bears any rate, until one hard batch wrecks the model. So after these rounds the rate stays
# below twice the highest that held in them, and that bound falls as 1/√round.
SEARCHING_ROUNDS = 200
LOWEST_RATE = 1e-30
# Half the rate of a round that ran away becomes a ceiling, which rises by RECOVERY each round.
RUNAWAY_LOAD, RECOVERY = 30, 1.02
# After so many in a row, the rate is at most a millionth of what it was, and not the cause.
MOST_UNDONE_IN_A_ROW = 20
# Rates lie on a grid, so that the rounding in which numbers of ranks differ does not reach them.
RATES_PER_DOUBLING = 16


@dataclass
class AutoRate:
    wanted: float
    highest: float
    ceiling: float
    # The rate of the last round that was played.
    last: float
    # Sums over rounds in which the past decays: of the load for each unit of rate, and of 1.
    steepness: float = 0
    rounds: float = 0
    highest_held: float = 0
    is_near: bool = False
    undone: int = 0
    undone_in_a_row: int = 0

    @classmethod
    def starting(cls, config: Config) -> Self:
        first, highest = 1e-3, 100.0
        if config.optimiser == "adam":  # Its steps are as long as the rate in each coordinate, unless ε damps them.
            first, highest = 3e-5, min(highest, max(3e-3, config.adam_epsilon))
        if config.dp == "example":  # No load shows the local steps, so none may be much longer than 1.
            highest = min(highest, 2 / config.clip)
        if config.dp != "none":  # Its rounds are few and dear, and clipping bounds the harm of a bold start.
            first *= 30
        return cls(min(first, highest), highest, ceiling=highest, last=min(first, highest))

    @property
    def rate(self) -> float:
        return 2 ** (round(RATES_PER_DOUBLING * math.log2(self.wanted)) / RATES_PER_DOUBLING)

    def observe(self, load: float, round: int, schedule: float) -> None:
        """`schedule` was the round's multiplier on the rate. The rate does not grow to make up for it."""
        self.steepness = MEMORY * self.steepness + load / self.rate
        self.rounds = MEMORY * self.rounds + 1
        self.ceiling, self.undone_in_a_row = min(self.highest, RECOVERY * self.ceiling), 0
        fitting = self.rounds / max(self.steepness, 1e-30) / math.sqrt(1 + round / PATIENT_ROUNDS)
        grown = self.wanted * (GROWTH if self.is_near else FIRST_GROWTH)
        self.is_near |= grown > min(SMALL_PART * fitting, FIRST_GROWTH_UP_TO)
        if round < SEARCHING_ROUNDS:
            self.highest_held = max(self.highest_held, self.rate)
        else:
            self.ceiling = min(self.ceiling, 2 * self.highest_held * math.sqrt(SEARCHING_ROUNDS / round))
        unscheduled = max(self.wanted, fitting * min(1, schedule))
        self.wanted = max(LOWEST_RATE, min(fitting, unscheduled, grown, self.ceiling))

    def back_off(self) -> None:
        # Before any round has held, nothing says that the right rate is near.
        self.wanted = max(self.rate / (2 if self.rounds else 10), LOWEST_RATE)
        if not self.undone_in_a_row:  # Further ones may be due to the point that they start from.
            self.ceiling = self.wanted
        self.is_near = True
        self.undone += 1
        self.undone_in_a_row += 1
