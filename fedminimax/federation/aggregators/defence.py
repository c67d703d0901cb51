"""A run's pre-aggregators and rule, as one function, and how many replies they need."""

import bisect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fedminimax.config.catalog import AGGREGATORS, PRE_AGGREGATORS
from fedminimax.config.specs import Spec
from fedminimax.config.user_code import call_part, load_part
from fedminimax.errors import InputError
from fedminimax.federation.aggregators import rules
from fedminimax.federation.capabilities import Capability, Feature
from fedminimax.utils.randomness import stream

ROBUST_RULE = Feature(
    "a robust `--aggregator`",
    lambda aggregator, pre_aggregator: aggregator != "mean" or pre_aggregator,
    needs={
        Capability.COHORT: "with --max-delay, an aggregator has one reply to work on. Use --filter zeno++ and leave "
        "--aggregator and --pre-aggregator out.",
        Capability.SINGLE_REPLIES: "a robust rule compares single replies, which masks hide. "
        "Give --aggregator mean and leave --pre-aggregator out, or give --secure-aggregation false.",
    },
    rules_out=[Capability.EXACT_MEAN],
)


@dataclass(frozen=True, kw_only=True)
class Defence(Spec):
    aggregator: str
    pre_aggregator: Sequence[str]
    tolerate: int
    bucket_size: int
    clip_radius: float
    drop_ratio: float
    seed: int

    @property
    def is_robust(self) -> bool:
        return self.aggregator != "mean" or bool(self.pre_aggregator)

    @cached_property
    def rule(self) -> Callable[..., Tensor]:
        return load_part(AGGREGATORS, self.aggregator)

    @property
    def remembers(self) -> bool:
        return self.aggregator == "centered_clipping"

    def aggregate(self, rows: Tensor, f: int, previous: Tensor | None, place: tuple[int | str, ...]) -> Tensor:
        """`previous` is the last result for this phase and name. Nothing is changed, so an attacker may try it out."""
        for name in self.pre_aggregator:
            if name == "bucketing":
                rows = rules.bucketing(rows, self.bucket_size, stream(self.seed, "buckets", *place))
            else:
                rows = PRE_AGGREGATORS.load(name)(rows, f)
        if self.remembers:
            return rules.centered_clipping(rows, f, previous, self.clip_radius)
        if self.aggregator in AGGREGATORS:
            return self.rule(rows, f)
        result = call_part("aggregator", self.rule, rows.clone(), f)  # The rows are used again.
        if not isinstance(result, Tensor) or result.shape != rows.shape[1:]:
            raise InputError(f"--aggregator {self.aggregator} must return one row, of shape {tuple(rows.shape[1:])}.")
        return result

    def after_drop_outs(self, candidates: int) -> int:
        return candidates - max(0, math.ceil(self.drop_ratio * candidates) - 1)

    def candidates_needed(self) -> int:
        """The fewest that leave the rules enough replies, whoever drops out."""

        def are_enough(candidates: int) -> bool:
            return not self.shortage(self.after_drop_outs(candidates), self.tolerate)

        return bisect.bisect_left(range(sys.maxsize), True, lo=1, key=are_enough)

    def replies_needed(self, cohort: int) -> int:
        """The fewest of a cohort with which the rules work."""
        return next((replies for replies in range(1, cohort) if not self.shortage(replies, self.tolerate)), cohort)

    def shortage(self, replies: int, f: int) -> str:
        """Why so many replies are too few to tolerate f, or nothing if they are enough."""
        for index, name in enumerate([*self.pre_aggregator, self.aggregator]):
            rows, needed = self.rows_left(replies, index), 2 * f + (3 if name.endswith("krum") else 1)
            if rows < needed and name not in ("mean", "bucketing"):
                unit = "replies" if rows == replies else f"buckets of {self.bucket_size}"
                return f"{name} needs {needed} {unit} to tolerate {f} hostile"
        return ""

    def ways_to_enough_replies(self, clients: int, cohort: int) -> list[str]:
        """Return flags for a cohort that is too small. Any one of them is enough."""
        ways, fewest = [], self.after_drop_outs(cohort)
        if (needed := self.candidates_needed()) <= clients:
            ways.append(f"--clients-per-round {needed}")
        if not self.shortage(cohort, self.tolerate):
            ways.append("--drop-ratio 0")
        bearable = [f for f in range(1, min(self.tolerate, fewest)) if not self.shortage(fewest, f)]
        if bearable:
            ways.append(f"--tolerate {max(bearable)} or less")
        return ways or ["--aggregator mean and leave --pre-aggregator out, which withstands no attack"]

    def rows_left(self, replies: int, after: int | None = None) -> int:
        return math.ceil(replies / self.bucket_size ** list(self.pre_aggregator[:after]).count("bucketing"))
