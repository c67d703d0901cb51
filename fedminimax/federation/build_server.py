"""Fitting the server to a run's settings: its aggregator and its privacy budget. What cannot work is refused here."""

from collections.abc import Iterator

import numpy as np

from fedminimax.compute.engine import Engine
from fedminimax.config import Config, threats
from fedminimax.config.settings import adapted
from fedminimax.data.dataset import Indices
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.errors import InputError
from fedminimax.federation.aggregators.asynchrony import AsynchronousAggregator
from fedminimax.federation.aggregators.mean import MeanAggregator
from fedminimax.federation.aggregators.robust import RobustAggregator
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.messages import Replies, Request, Transport
from fedminimax.federation.server import Server, ServerCode
from fedminimax.federation.worker import Worker
from fedminimax.privacy.budget import Budget

# A private run plans its later rounds by these.
MOST_DRY_ROUNDS = 1000


def build_budget(config: Config, code: ServerCode, engine: Engine, sizes: Indices) -> Budget | None:
    if config.dp == "none":
        return None
    if config.quantize != "none":
        raise InputError("--quantize learns ranges from the data, which --dp cannot make private. Leave one out.")
    if engine.game.batch_norms:
        raise InputError("--dp cannot make BatchNorm's statistics private. Give --batch-norm group, or frozen.")
    for name in engine.learning_buffers():
        raise InputError(
            f"the buffer {name} learns from the rows, which --dp cannot make private. Use a layer without such state."
        )
    for name in engine.changing_frozen:
        raise InputError(
            f"a pass rewrites the frozen weight {name}, which --dp cannot make private. Train it, or drop its max_norm."
        )
    return Budget(config, sizes, clients_remember=bool(code.client_state or config.worker_momentum))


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
    threats.check_counts(adapted(config, clients_per_round=max(strata.quotas)))  # A rule sees one stratum at a time.
    game, budget = engine.game, worker.budget
    if config.byzantine and config.attack == "label_flip" and not game.task.learns_labels:
        raise InputError(f"--task {config.task} does not learn from labels, so none can be flipped. Change --attack.")
    aggregator: MeanAggregator
    if config.max_delay:
        dry_run = _dry_run(config, code, engine, worker, sizes, rounds=1, budget=None)
        if code.client_state or dry_run.vectors != ["update"]:
            raise InputError(
                f"--max-delay needs an algorithm that sends one update a round, and {config.algorithm} has variates "
                "or several phases. Use --algorithm Local_SGDA."
            )
        aggregator = AsynchronousAggregator(config, engine, worker, sizes, communicator)
    elif guarded or threats.gathers(config):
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
