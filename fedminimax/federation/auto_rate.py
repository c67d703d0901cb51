"""The primal rate that sets itself. It is one rate for all clients, so none of them is favoured.

It answers to two things. The load says how long a round's steps were for the problem, and the rate is steered to where
that is 1. The outcome says whether longer steps help, and the rate grows only as far as they do.

A rate that has done harm is halved, and that half becomes a ceiling.
"""

import math
from dataclasses import dataclass
from typing import Self

from fedminimax.federation.load import RateSpec
from fedminimax.federation.outcome import Verdict

FIRST_RATE, LOWEST_RATE = 0.02, 1e-30
# A rate that has a low bound starts at this share of it, so that the load can stop it on the way up.
FIRST_SHARE = 1 / 30
# The load is near 0 until a discriminator has learnt something, so only a bound keeps the first rounds short.
HIGHEST_IF_ADVERSARIAL = 0.05
# The aim is 1/√(1 + round/this), to calm the noise. It does not depend on --rounds, so a run can be made longer.
PATIENT_ROUNDS = 100
# A round with this load has run away. After so many in a row, the rate is a millionth of what it was, and no cause.
RUNAWAY_LOAD, MOST_UNDONE_IN_A_ROW = 30, 20
# A ceiling rises by this factor in each round, unless the loss has settled.
RECOVERY = 1.02
# Rates lie on a grid, so that the rounding in which numbers of ranks differ does not reach them.
RATES_PER_DOUBLING = 16


@dataclass
class AutoRate:
    wanted: float
    highest: float
    ceiling: float
    # The rate of the last round that was played.
    last: float
    # The rounds that have steered it.
    rounds: int = 0
    # Whether each of them has raised it.
    is_rising: bool = False
    undone: int = 0
    undone_in_a_row: int = 0

    @classmethod
    def starting(cls, spec: RateSpec, is_adversarial: bool = False) -> Self:
        highest = HIGHEST_IF_ADVERSARIAL if is_adversarial else 100.0
        if spec.optimiser == "adam":  # Its steps are as long as the rate in each coordinate, unless ε damps them.
            if is_adversarial:  # An ε over 1 divides every step, so the same steps take a higher rate.
                highest *= max(1, spec.adam_epsilon)
            highest = min(highest, max(3e-3, spec.adam_epsilon))
        if spec.dp == "example":  # No load shows the local steps, so none may be much longer than 1.
            highest = min(highest, 2 / spec.clip)
        first = min(FIRST_RATE, FIRST_SHARE * highest)
        return cls(first, highest, ceiling=highest, last=first)

    @property
    def rate(self) -> float:
        return 2 ** (round(RATES_PER_DOUBLING * math.log2(self.wanted)) / RATES_PER_DOUBLING)

    def observe(self, load: float, verdict: Verdict, schedule: float) -> None:
        """`schedule` was the round's multiplier on the rate. The rate does not grow to make up for it."""
        strain = load * math.sqrt(1 + self.rounds / PATIENT_ROUNDS)
        if strain < 1:
            unscheduled = strain / min(1, schedule) if strain < schedule else 1
            strain = max(unscheduled, 1 - verdict.help)
        if not verdict.has_settled:
            self.ceiling = min(RECOVERY * self.ceiling, self.highest)
        # The rate's inverse is a running mean of the strain for each unit of rate. It forgets fast at first.
        weight = (2 + self.rounds) ** (-2 / 3)
        before = self.rate
        self.wanted = max(LOWEST_RATE, min(self.wanted / (1 - weight + weight * strain), self.ceiling))
        self.is_rising = self.rate > before and (self.is_rising or not self.rounds)
        self.rounds, self.undone_in_a_row = self.rounds + 1, 0

    def back_off(self, rounds: int = 1, earlier_rate: float = 0) -> None:
        """So many rounds have been undone. They began at `earlier_rate`, which the load may since have cut."""
        # Before any round has held, nothing says that the right rate is near.
        self.wanted = max(max(self.rate, earlier_rate) / (2 if self.rounds else 10), LOWEST_RATE)
        if not self.undone_in_a_row:  # Further ones may be due to the point that they start from.
            self.ceiling = self.wanted
        self.is_rising = False
        self.undone += rounds
        self.undone_in_a_row += 1
