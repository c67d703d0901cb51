"""Fitting the server to a run's settings: its aggregator and its privacy budget."""

from collections.abc import Iterator

import numpy as np

from fedminimax.compute.engine import Engine
from fedminimax.config import Config
from fedminimax.config.step_counts import step_range
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.distributed.rank import this_rank
from fedminimax.federation import compatibility
from fedminimax.federation.aggregators.asynchrony import AsynchronousAggregator, versions_kept
from fedminimax.federation.aggregators.mean import MeanAggregator
from fedminimax.federation.aggregators.robust import RobustAggregator
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.capabilities import Capability
from fedminimax.federation.messages import Replies, Request, Transport
from fedminimax.federation.server import Server, ServerCode
from fedminimax.federation.worker import Worker
from fedminimax.privacy.budget import Budget
from fedminimax.utils.capacity import check_memory

# A private run plans its later rounds by these.
MOST_DRY_ROUNDS = 1000
INDEX_BYTES = 8


def build_budget(config: Config, code: ServerCode, engine: Engine, sizes: Indices) -> Budget | None:
    compatibility.check_model(config, engine)
    if config.dp == "none":
        return None
    sees_replies = compatibility.needs(config, Capability.SINGLE_REPLIES)
    return Budget(config, sizes, sees_replies, clients_remember=bool(code.client_state or config.worker_momentum))


def build_server(
    config: Config,
    code: ServerCode,
    engine: Engine,
    worker: Worker,
    sizes: Indices,
    strata: Strata,
    transport: Transport,
    communicator: Communicator,
    guarded: bool = False,
) -> Server:
    """`guarded` is for a transport that may bring fewer replies than were asked for."""
    compatibility.check_counts(config, len(sizes), max(strata.quotas))  # A rule sees one stratum at a time.
    game, budget = engine.game, worker.budget
    aggregator: MeanAggregator
    if config.max_delay:
        dry_run = _dry_run(config, code, engine, worker, sizes, rounds=1, budget=None)
        if code.client_state or dry_run.vectors != ["update"]:
            compatibility.check(config, compatibility.SEVERAL_VECTORS)
        aggregator = AsynchronousAggregator(config, engine, worker, sizes, communicator)
    elif guarded or compatibility.needs(config, Capability.SINGLE_REPLIES):
        aggregator = RobustAggregator(config, game, sizes, communicator, strata)
    else:
        aggregator = MeanAggregator(config, game, sizes, communicator)
    if budget:
        rounds = min(config.rounds, MOST_DRY_ROUNDS)
        _dry_run(config, code, engine, worker, sizes, rounds, budget)
        budget.fix_plan(rounds)
    # Private clients send no buffers, so the server moves those that follow from the weights.
    return Server(
        config, game, transport, aggregator, budget, engine.advanced if budget and game.read_buffers() else None
    )


class DryRunTransport:
    """A transport to no client. An algorithm's methods run on an empty group, which shows what they would send."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.vectors: list[str] = []

    def deliver(self, request: Request, cohort: Indices) -> Iterator[Replies]:
        for replies in self._worker.answer(request, np.empty(0, np.int64)):
            self.vectors += replies.vectors
            yield replies

    def reject(self, clients: Indices) -> None: ...

    def undo(self) -> None: ...

    def commit(self, round: int) -> None: ...


def _dry_run(
    config: Config, code: ServerCode, engine: Engine, worker: Worker, sizes: Indices, rounds: int, budget: Budget | None
) -> DryRunTransport:
    game, dry_run = engine.game, DryRunTransport(worker)
    server = Server(config, game, dry_run, MeanAggregator(config, game, sizes, SingleProcess(game.task.device)), budget)
    state = code.start(game.read()[0])
    for _ in range(rounds):
        state = code.round(state, server)
        server.end_round(state.z)
    return dry_run


def check_round(config: Config, engine: Engine, sizes: Indices, state_bytes: int, ranks: int, simulated: bool) -> None:
    """Refuse a round that cannot fit in memory. `state_bytes` is what each client keeps between rounds."""
    game, cohort, neighbours = engine.game, config.clients_per_round, this_rank().local_ranks
    z_bytes, batch_size = game.size * game.dtype.itemsize, min(config.batch_size, int(sizes.max()))
    # Each part's size, and the setting that it grows with.
    parts: dict[str, tuple[int, str]] = {}
    if config.max_delay:
        versions = min(versions_kept(config), config.rounds)
        parts[f"keeping {versions:,} versions of the model"] = (versions * z_bytes, "--max-delay")
    elif compatibility.needs(config, Capability.SINGLE_REPLIES) or not simulated:
        parts[f"gathering {cohort:,} replies"] = (cohort * z_bytes, "--clients-per-round")
    if simulated:
        steps = max(step_range(config))
        parts[f"a batch of {batch_size:,} samples"] = (engine.least_bytes_of(batch_size), "--batch-size")
        parts[f"drawing {steps:,} batches"] = (steps * batch_size * INDEX_BYTES, "--local-steps")
        parts[f"the state of {cohort:,} clients a round"] = (cohort * state_bytes // ranks, "--clients-per-round")
    work = max(parts, key=lambda work: parts[work][0])
    size, setting = parts[work]
    check_memory(work, size, f"Lower {setting}, or use a smaller model.", game.task.device, neighbours)
