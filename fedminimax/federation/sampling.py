"""Which clients answer, how many steps they take, and which rows they use."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from fedminimax.config import Config
from fedminimax.config.step_counts import step_range
from fedminimax.data.dataset import Indices
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.weighting import draw_by_inclusion
from fedminimax.privacy.secret import Secret
from fedminimax.utils.randomness import stream

# Above this many rows, a client draws just the rows it needs instead of shuffling them all.
LARGE_CLIENT = 4096


def cohort(
    config: Config,
    round: int,
    phase: str,
    secret: Secret | None = None,
    chances: NDArray[np.float64] | None = None,
    inclusion: NDArray[np.float64] | None = None,
) -> Indices:
    """Of the round's S candidates, S − ⌊U·drop·S⌋ answer in a phase, with U uniform on [0, 1).

    With `chances`, one for each client, the phase draws its own S candidates by them, and may draw one several times.
    """
    size, draw = config.clients_per_round, secret.stream if secret else functools.partial(stream, config.seed)
    if chances is None:
        drawing = draw("candidates", round, phase if config.resample else "")
        candidates = (
            drawing.choice(config.clients, size, replace=False)
            if inclusion is None
            else draw_by_inclusion(inclusion, drawing)
        )
    else:
        candidates = draw("by chances", round, phase).choice(config.clients, size, p=chances / chances.sum())
    return np.sort(_answering(config, candidates, stream(config.seed, "drop-outs", round, phase)))


def stratified_cohort(config: Config, round: int, phase: str, strata: Strata) -> Indices:
    """Each stratum gives its quota of candidates, and has its own drop-outs."""
    drawing = stream(config.seed, "candidates", round, phase if config.resample else "")
    dropping = stream(config.seed, "drop-outs", round, phase)
    answering = [
        _answering(config, drawing.choice(members, quota, replace=False), dropping)
        for members, quota in zip(strata.members, strata.quotas, strict=True)
    ]
    return np.sort(np.concatenate(answering))


def _answering(config: Config, candidates: Indices, dropping: np.random.Generator) -> Indices:
    dropped = math.floor(dropping.random() * config.drop_ratio * len(candidates))
    return dropping.permutation(candidates)[dropped:]


def step_counts(config: Config, round: int, clients: Indices, sizes: Indices) -> Indices:
    """The local steps of each of `clients`, of which there is at least one. `sizes` are those of all clients."""
    if config.local_epochs:
        return config.local_epochs * (sizes[clients] // np.minimum(sizes[clients], config.batch_size))
    fewest, most = step_range(config)
    if fewest == most:
        return np.full(len(clients), most)
    # Client i takes the i-th draw, whoever else is asked.
    return stream(config.seed, "local steps", round).integers(fewest, most + 1, clients.max() + 1)[clients]


def hostile_clients(config: Config) -> Indices:
    return _hostile_clients(config.seed, config.clients, config.byzantine)


@functools.lru_cache(maxsize=4)
def _hostile_clients(seed: int, clients: int, count: int) -> Indices:
    return stream(seed, "hostile clients").choice(clients, count, replace=False)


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
