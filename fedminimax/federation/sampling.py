"""Which clients answer, what their replies weigh, how many steps they take, and which rows they use.

A cohort that is drawn evenly and weighed by size gives small clients too much say, since a reply is weighed only
against those drawn with it. So for the pooled objective, client i is drawn with the chance πᵢ = min(1, nᵢ/τ), and
weighs nᵢ/πᵢ = max(nᵢ, τ), where τ makes the chances add up to the cohort's size. Every cohort's weights then add up to
all the rows, and its mean is unbiased (Horvitz, Thompson, 1952).
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedminimax.config.specs import Spec
from fedminimax.config.step_counts import step_range
from fedminimax.data.dataset import Indices
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.privacy.secret import Secret
from fedminimax.utils.randomness import stream

# Above this many rows, a client draws just the rows it needs instead of shuffling them all.
LARGE_CLIENT = 4096

Floats = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Sampling(Spec):
    seed: int
    # Those who take part, and how many of them a round draws.
    clients: int
    clients_per_round: int
    resample: bool
    drop_ratio: float
    byzantine: int
    local_steps: int | str
    local_epochs: int
    batch_size: int


class Weighting(NamedTuple):
    # Each client's weight in the objective, and in the mean of a cohort that it is in.
    in_objective: Indices
    in_cohort: Indices | Floats
    # Each client's chance to be drawn. None if all have the same.
    inclusion: Floats | None = None

    def follows(self, sizes: Indices) -> bool:
        """Whether every row has the same weight in a cohort's mean, where the clients take means over so many rows."""
        return bool(np.allclose(self.in_cohort / sizes, self.in_cohort[0] / sizes[0], rtol=1e-12, atol=0))


def weighting_for(name: str, sizes: Indices, cohort: int, has_variates: bool = False) -> Weighting:
    """`name` is a --weighting. The pooled objective is reached with even draws wherever that is possible."""
    if name == "equal" or (name == "pooled" and not np.ptp(sizes)):
        return Weighting(np.ones_like(sizes), np.ones_like(sizes))
    # Stored variates remove the bias of an even draw by themselves, and must be summed by size to do so.
    if name == "samples" or has_variates or cohort >= len(sizes):
        return Weighting(sizes, sizes)
    threshold = _threshold(sizes, cohort)
    return Weighting(sizes, np.maximum(sizes, threshold), np.minimum(1, sizes / threshold))


def draw_by_inclusion(inclusion: Floats, rng: np.random.Generator) -> Indices:
    """Systematic sampling (Madow, 1949): lay the chances end to end, shuffled, and take a client at every unit."""
    order = rng.permutation(len(inclusion))
    ends = inclusion[order].cumsum()
    return order[ends[:-1].searchsorted(rng.random() + np.arange(round(ends[-1])), side="right")]


def _threshold(sizes: Indices, cohort: int) -> float:
    """τ. With the k largest clients always drawn, the rest share the other places by size."""
    rows_of_the_rest = sizes.sum() - np.append(0, np.sort(sizes)[::-1][: cohort - 1].cumsum())
    return float((rows_of_the_rest / (cohort - np.arange(cohort))).min())


def cohort(
    spec: Sampling,
    round: int,
    phase: str,
    secret: Secret | None = None,
    chances: Floats | None = None,
    inclusion: Floats | None = None,
    strata: Strata | None = None,
) -> Indices:
    """Of the round's S candidates, S − ⌊U·drop·S⌋ answer in a phase, with U uniform on [0, 1).

    With `chances`, one for each client, the phase draws its own S candidates by them, and may draw one several times.
    Each of several `strata` gives its quota of candidates, and has its own drop-outs.
    """
    size, draw = spec.clients_per_round, secret.stream if secret else functools.partial(stream, spec.seed)
    drawing = draw("candidates", round, phase if spec.resample else "")
    if chances is not None:
        groups = [draw("by chances", round, phase).choice(spec.clients, size, p=chances / chances.sum())]
    elif strata and len(strata) > 1:
        groups = [drawing.choice(*each, replace=False) for each in zip(strata.members, strata.quotas, strict=True)]
    elif inclusion is not None:
        groups = [draw_by_inclusion(inclusion, drawing)]
    else:
        groups = [drawing.choice(spec.clients, size, replace=False)]
    dropping = stream(spec.seed, "drop-outs", round, phase)
    return np.sort(np.concatenate([_answering(spec, candidates, dropping) for candidates in groups]))


def _answering(spec: Sampling, candidates: Indices, dropping: np.random.Generator) -> Indices:
    dropped = math.floor(dropping.random() * spec.drop_ratio * len(candidates))
    return dropping.permutation(candidates)[dropped:]


def step_counts(spec: Sampling, round: int, clients: Indices, sizes: Indices) -> Indices:
    """The local steps of each of `clients`, of which there is at least one. `sizes` are those of all clients."""
    if spec.local_epochs:
        return spec.local_epochs * (sizes[clients] // np.minimum(sizes[clients], spec.batch_size))
    fewest, most = step_range(spec)
    if fewest == most:
        return np.full(len(clients), most)
    # Client i takes the i-th draw, whoever else is asked.
    return stream(spec.seed, "local steps", round).integers(fewest, most + 1, clients.max() + 1)[clients]


@functools.lru_cache(maxsize=4)
def hostile_clients(spec: Sampling) -> Indices:
    return stream(spec.seed, "hostile clients").choice(spec.clients, spec.byzantine, replace=False)


def enriched_rows(
    rows: Indices,
    positive: NDArray[np.bool_],
    share: float,
    steps: int,
    size: int,
    seed: int,
    place: tuple[int, str, int],
) -> tuple[Indices, Floats]:
    """Batches that start with this share of positives, and the weight of each place that keeps the mean unbiased."""
    count, usual = min(math.ceil(share * size), size - 1), positive.mean()
    rng = stream(seed, "batches", *place)
    sides = rng.choice(rows[positive], (steps, count)), rng.choice(rows[~positive], (steps, size - count))
    weights = np.repeat([usual * size / count, (1 - usual) * size / (size - count)], [count, size - count])
    return np.concatenate(sides, axis=1), weights


def batch_rows(rows: Indices, steps: int, batch_size: int, seed: int, place: tuple[int, str, int]) -> Indices:
    """A client's batches at (round, phase, client): [steps, batch_size].

    The client walks its rows in reshuffled passes, each without its incomplete last batch.
    """
    if len(rows) == batch_size:
        return np.broadcast_to(rows, (steps, batch_size))
    rng = stream(seed, "batches", *place)
    per_pass = len(rows) // batch_size
    if len(rows) > LARGE_CLIENT and steps <= per_pass:
        return rows[rng.choice(len(rows), (steps, batch_size), replace=False)]
    passes = rng.permuted(rows[None].repeat(math.ceil(steps / per_pass), axis=0), axis=1)
    return passes[:, : per_pass * batch_size].reshape(-1, batch_size)[:steps]
