"""A run's privacy budget: how much noise each client adds, what has been spent, and what it does not cover."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedminimax.config.catalog import is_hub_name
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.step_counts import usual_steps
from fedminimax.errors import InputError
from fedminimax.privacy.accounting import Exposure, Releases
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.privacy.secret import Secret

Indices = NDArray[np.int64]

# Calibrating takes a moment for each size of client. With more sizes, a client adds the noise that a smaller one needs.
MOST_SIZES = 8
# Runs still learn where the noise is about as long as the clipped updates.
HOPELESS_NOISE = 3


@dataclass(frozen=True, kw_only=True)
class BudgetSpec(PrivacySpec):
    rounds: int
    clients_per_round: int
    resample: bool
    batch_size: int
    local_steps: int | str
    local_epochs: int
    # The fewest replies in a phase, and whether the server sees each of them.
    fewest_replies: int
    sees_replies: bool
    knows_cohorts: bool
    clients_remember: bool


class Budget:
    def __init__(self, spec: BudgetSpec, sizes: Indices) -> None:
        self.spec, self.clients = spec, len(sizes)
        self.secret = Secret(spec.privacy_seed)
        # Where nothing but the mean is seen, the noise of all the replies adds up. Otherwise each needs all of it.
        self.shares_noise = spec.dp == "client" and not spec.sees_replies
        self.sharers = spec.fewest_replies if self.shares_noise else 1
        # A client's memory would carry the trace of a secret cohort into later rounds, which no accountant covers.
        self.secret_cohorts = self.shares_noise and not (spec.clients_remember or spec.knows_cohorts)
        self.protects_examples = spec.dp == "example"
        if self.protects_examples:
            floors = _floors(sizes)
            self._exposures = [_of_examples(spec, size) for size in floors.tolist()]
            self._class_of = np.searchsorted(floors, sizes, side="right") - 1
        else:
            sampled = Exposure(spec.clients_per_round, len(sizes), poisson=False)
            self._exposures, self._class_of = [sampled if self.secret_cohorts else Exposure()], np.zeros_like(sizes)
        self._delta, statistics = spec.gaussian_delta, spec.statistics_multiplier
        self._exposures = [replace(each, statistics=statistics) for each in self._exposures]
        self._planned: Releases | None = None
        # For each kind of draw, how many each client has had. With secret cohorts, one count stands for all.
        self._counts: dict[int, Indices] = defaultdict(lambda: np.zeros(1 if self.secret_cohorts else len(sizes), int))
        self._most: dict[int, int] = {}
        self._from_this_cohort = 0
        # In a dry run, for each kind: what a client may have had in this round, and the most in any.
        self._in_this_round, self._most_in_a_round = Counter[int](), Counter[int]()

    @cached_property
    def multipliers(self) -> list[float]:
        """For each class of clients. Calibrated at first use, unless a resumed run has brought its own by then."""
        return [each.multiplier(self._planned or {}, self.spec.epsilon, self._delta) for each in self._exposures]

    def multiplier(self, client: int, all_rows: bool = False) -> float:
        own = self._class_of[client]
        return self.multipliers[own] * (self._exposures[own].all_rows_factor if all_rows else 1)

    def charge(self, clients: Indices, releases: Releases) -> None:
        """Count what each of these clients released in a phase."""
        if not self.secret_cohorts:
            self._count(clients, releases)
            return
        self._from_this_cohort += sum(kind * count for kind, count in releases.items())
        if self.spec.resample:
            self._end_cohort()

    def end_round(self) -> None:
        self._end_cohort()
        self._most_in_a_round |= self._in_this_round
        self._in_this_round.clear()

    def fix_plan(self, dry_rounds: int) -> None:
        """Plan the run by what has been charged in a dry run of its first so many rounds, and start afresh."""
        left = self.spec.rounds - dry_rounds
        self._planned = {
            kind: count + _most_to_come(count, dry_rounds, self._most_in_a_round[kind], left)
            for kind, count in self._most.items()
        }
        self._most = {}
        self._counts.clear()
        for exposure in self._exposures:
            exposure.check_reachable(self._planned, self.spec.epsilon, self._delta)

    def keep_noise_of(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        """A resumed run keeps the noise with which it began, so a longer one spends more. Too long a one is refused.

        `settings` are those under which the state was saved.
        """
        if not state["counts"]:
            return
        spec, self.multipliers = self.spec, state["multipliers"]
        if spec.rounds <= settings["rounds"] and spec.epsilon >= settings["epsilon"]:
            return
        if (needed := self._epsilon(self._planned or {})) > spec.epsilon:
            spent = self._epsilon(_most_in(state))
            fewer = ", or fewer --rounds" if spent < 0.999 * spec.epsilon else ""
            raise InputError(
                f"this run has spent ε = {spent:.3g}, and {spec.rounds:,} rounds need more than --epsilon "
                f"{spec.epsilon:g}. Give --epsilon {math.ceil(100 * needed) / 100:g}{fewer}."
            )

    def spent(self) -> float:
        """The ε of the row or client that has been exposed most."""
        return self._epsilon(self._most)

    def spent_by(self, client: int) -> float:
        return self.cost(client, {kind: int(each[client]) for kind, each in self._counts.items() if each[client]})

    def cost(self, client: int, releases: Releases) -> float:
        """The ε of these releases by one client."""
        return self._exposures[self._class_of[client]].epsilon(releases, self.multiplier(client), self._delta)

    def describe(self) -> str:
        span = " to ".join(dict.fromkeys(f"{pick(self.multipliers):.3g}" for pick in (min, max)))
        if self.protects_examples:
            return f"multiplier {span}, on every field"
        where = "shared by a round's replies" if self.shares_noise else "on every reply"
        return f"multiplier {span}, {where}; {'with' if self.secret_cohorts else 'no'} credit for sampling clients"

    def caveats(self, init: str, rows: int, statistics: Sequence[str], parameters: int) -> list[str]:
        """What the promise does not cover. `statistics` are what the task takes from the rows without noise."""
        spec, lines = self.spec, []
        if not covers_statistics(spec):
            lines.append(
                "with --statistics-epsilon 0, ε covers the weights alone. The model file's encoding and threshold, and "
                "all figures and pictures, are exact and can give a row away. For a model that you will share, train "
                "anew."
            )
        if init and not is_hub_name(init):
            lines.append(
                "the model includes what --init has learnt, and its encoding. This run's ε does not cover those."
            )
        if statistics:
            lines.append(f"the task takes these from the rows without noise, outside ε: {'; '.join(statistics)}.")
        if spec.privacy_seed:
            lines.append("--privacy-seed is stored with the run, and whoever knows it can take the noise off.")
        unit, units = ("row", rows) if spec.dp == "example" else ("client", self.clients)
        if spec.delta * units >= 1:
            lines.append(f"--delta {spec.delta:g} allows a whole {unit} of the {units:,} to leak. Lower it.")
        if spec.dp == "client" and spec.rounds:
            averaged = spec.rounds * spec.clients_per_round ** (2 if self.shares_noise else 1)
            if (ratio := 2 * self.multiplier(0) * math.sqrt(parameters / averaged)) > HOPELESS_NOISE:
                lines.append(
                    f"the run's noise is {ratio:,.0f} times as long as its clipped updates can be. "
                    "Use more clients a round or a smaller model, or raise --epsilon."
                )
        return lines

    def state_dict(self) -> dict[str, Any]:
        counts = {str(kind): torch.from_numpy(each) for kind, each in self._counts.items()}
        # The last two entries name rules of training that the state of an earlier release lacks.
        return {"multipliers": self.multipliers, "counts": counts, "clips_apart": True, "flips_labels": True}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The counts. `keep_noise_of` has had the state before, while the run could still be refused."""
        self._counts.update({int(kind): each.cpu().numpy().copy() for kind, each in state["counts"].items()})
        self._most = _most_in(state)

    def _end_cohort(self) -> None:
        if self._from_this_cohort:
            self._count(np.zeros(1, int), {self._from_this_cohort: 1})
        self._from_this_cohort = 0

    def _count(self, clients: Indices, releases: Releases) -> None:
        self._in_this_round.update(releases)
        for kind, count in releases.items():
            self._counts[kind][clients] += count
            self._most[kind] = max(self._most.get(kind, 0), int(self._counts[kind][clients].max(initial=0)))
            if self._planned is not None and self._most[kind] > self._planned.get(kind, 0):
                raise InputError(
                    "the algorithm asks for more than its dry run did, so the noise is too little for --epsilon. "
                    "Under --dp, the number of its steps and phases must not depend on the replies."
                )

    def _epsilon(self, releases: Releases) -> float:
        pairs = zip(self._exposures, self.multipliers, strict=True)
        return max(each.epsilon(releases, multiplier, self._delta) for each, multiplier in pairs)


def _most_to_come(count: int, rounds: int, most_in_a_round: int, left: int) -> int:
    """A bound on a client's releases in the rounds that are left, if the busiest one has had `count` in `rounds`.

    It allows for chance in the dry run and in the rest. A run that exceeded it all the same would be stopped.
    """
    if not left:
        return 0
    seen = count / most_in_a_round
    expected = (seen + 4 * math.sqrt(seen)) * left / rounds
    return most_in_a_round * min(left, math.ceil(expected + 6 * math.sqrt(expected) + 6))


def _most_in(state: dict[str, Any]) -> dict[int, int]:
    return {int(kind): int(each.max()) for kind, each in state["counts"].items()}


def _of_examples(spec: BudgetSpec, size: int) -> Exposure:
    drawn = min(spec.batch_size, size)
    # A field on all the rows is then as exact as the mean of a round's steps, and costs about as much as they do.
    return Exposure(drawn, size, all_rows_factor=max(1, size / drawn / math.sqrt(usual_steps(spec))))


def _floors(sizes: Indices) -> Indices:
    """The smallest size in each class of clients."""
    distinct = np.unique(sizes)
    if len(distinct) <= MOST_SIZES:
        return distinct
    marks = np.geomspace(distinct[0], distinct[-1], MOST_SIZES, endpoint=False)
    return np.unique(distinct[np.searchsorted(distinct, np.floor(marks))])
