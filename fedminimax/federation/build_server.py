"""From a run's settings to its worker and its server. Below this, each component has only the settings that it uses."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from fedminimax.compute.engine import Engine
from fedminimax.compute.game import Game
from fedminimax.compute.personal import OWN, PersonalLayers
from fedminimax.compute.store import Shape, StateLayout
from fedminimax.config import Config
from fedminimax.config.aggregation import evens_out_sizes, is_robust, versions_kept, weighs_by_samples
from fedminimax.config.catalog import ALGORITHMS, TRANSFORMS
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.step_counts import step_range
from fedminimax.config.values import AUTO
from fedminimax.data import Partition
from fedminimax.data.dataset import Indices
from fedminimax.data.partition import are_even
from fedminimax.distributed.communicator import Communicator, SingleProcess
from fedminimax.distributed.rank import this_rank
from fedminimax.federation import compatibility, sampling
from fedminimax.federation.aggregators import Aggregator
from fedminimax.federation.aggregators.defence import Defence
from fedminimax.federation.aggregators.filters import FilterSpec, Screening, filter_for
from fedminimax.federation.aggregators.mean import MeanAggregator
from fedminimax.federation.aggregators.robust import RobustAggregator
from fedminimax.federation.aggregators.strata import Strata
from fedminimax.federation.aggregators.summed import SECURE_AGGREGATION, SummedAggregator
from fedminimax.federation.capabilities import Capability
from fedminimax.federation.channel import Channel
from fedminimax.federation.group import ClientSpec
from fedminimax.federation.load import RateSpec
from fedminimax.federation.local_optimiser import OptimiserSpec, RateSchedule
from fedminimax.federation.messages import Replies, Request, Transport
from fedminimax.federation.sampling import Sampling
from fedminimax.federation.server import Server, ServerCode, ServerSpec
from fedminimax.federation.simulation.attacks import Attackers, AttackSpec
from fedminimax.federation.simulation.delays import Delays
from fedminimax.federation.transforms import ReplyTransform, Traffic
from fedminimax.federation.worker import ClientCode, Worker
from fedminimax.privacy.budget import Budget, BudgetSpec
from fedminimax.utils.capacity import check_memory

# A private run plans its later rounds by these.
MOST_DRY_ROUNDS = 1000
# In so many rounds, an algorithm has shown every vector that it sends.
ROUNDS_SEEN = 32
INDEX_BYTES = 8


class Code(ClientCode, ServerCode, Protocol):
    """An algorithm."""


def build_worker(
    config: Config, code: Code, engine: Engine, partition: Partition, strata: Strata, ranks: int = 1
) -> Worker:
    """The clients of `partition` take part, as many in a round as the strata's quotas say."""
    compatibility.check_model(config, engine)
    game, cohort = engine.game, sum(strata.quotas)
    personal = PersonalLayers(config.personal, game, _trains_a_copy(config))
    spec = ClientSpec.of(
        config,
        sampling=Sampling.of(config, clients=len(partition), clients_per_round=cohort),
        schedule=RateSchedule.of(config),
        optimiser=OptimiserSpec.of(config),
        measures_load=config.primal_lr == AUTO and config.dp == "none",
        flips_labels=bool(config.byzantine) and config.attack == "label_flip",
        replies_add_up=compatibility.has(config, Capability.EXACT_MEAN),
        # A user's algorithm may read a batch, and augmentation draws for all of it at once.
        pads=engine.takes_padding and config.algorithm in ALGORITHMS and not config.augment,
    )

    def worker_with(transforms: Sequence[ReplyTransform]) -> Worker:
        shapes = {name: code.state_shape(name, game) for name in code.client_state}
        shapes |= {OWN: (personal.state_size,)} if personal.state_size else {}
        for transform in transforms:
            shapes |= transform.state_shapes(game)
        budget = None if config.dp == "none" else _budget(config, partition.sizes, cohort, bool(shapes))
        layout, memory = StateLayout(shapes, game.per_player(0, 0)), (config.client_memory << 20) // ranks
        return Worker(spec, code, engine, partition, transforms, layout, memory, personal, budget)

    def vectors_after(transforms: Sequence[ReplyTransform]) -> dict[tuple[str, str], Shape]:
        worker = worker_with(transforms)
        return _dry_run(_server_spec(config, code, worker, strata), code, game, worker, ROUNDS_SEEN, None).shapes

    chain: list[ReplyTransform] = []
    fields = code.fields_sent if cohort >= len(partition) and spec.replies_add_up and not config.max_delay else ()
    for kind in map(TRANSFORMS.load, TRANSFORMS.names):
        if kind.feature.is_on(config):
            traffic = Traffic(game, personal, fields, config.dataset in AT_SITES, partial(vectors_after, tuple(chain)))
            chain.append(kind.of(config, **{"traffic": traffic} if "traffic" in kind.__dataclass_fields__ else {}))
    return worker_with(chain)


def build_server(
    config: Config,
    code: ServerCode,
    engine: Engine,
    worker: Worker,
    strata: Strata,
    transport: Transport,
    communicator: Communicator,
    remote: bool = False,
) -> Server:
    """`remote` is for a transport to real clients, which may bring fewer replies than were asked for."""
    game, budget, sizes = engine.game, worker.budget, worker.sizes
    _check_memory(config, engine, worker, communicator.world_size, simulated=not remote)
    compatibility.check_counts(config, len(sizes), max(strata.quotas))  # A rule sees one stratum at a time.
    spec = _server_spec(config, code, worker, strata)
    if compatibility.needs(config, Capability.ONE_UPDATE):
        vectors = _dry_run(spec, code, game, worker, rounds=1, budget=None).vectors
        if code.client_state or vectors != ["update"]:
            compatibility.check(config, compatibility.SEVERAL_VECTORS)

    aggregator: Aggregator = MeanAggregator()
    channel = Channel(transport, worker.transforms, worker.store.blank.new_empty(0), communicator)
    if remote and SECURE_AGGREGATION.is_on(config):
        aggregator = SummedAggregator()
    elif remote or compatibility.needs(config, Capability.SINGLE_REPLIES):
        defence, z, screening = Defence.of(config), game.read()[0], None
        if config.max_delay:
            screening = Screening(filter_for(FilterSpec.of(config, clients=len(sizes)), engine), worker.work_of)
        aggregator = robust = RobustAggregator(
            defence, strata, z, channel.memory, attackers=config.byzantine, logs_study=config.study, screening=screening
        )
        if config.byzantine:
            hostile = sampling.hostile_clients(spec.sampling)
            channel.interferences.append(Attackers(AttackSpec.of(config), hostile, strata, robust.trial))
        if config.max_delay:
            channel.interferences.append(Delays(z, versions_kept(config), config.seed))
    if budget:
        rounds = min(config.rounds, MOST_DRY_ROUNDS)
        _dry_run(spec, code, game, worker, rounds, budget)
        budget.fix_plan(rounds)
    # Private clients send no buffers, so the server moves those that follow from the weights.
    return Server(spec, game, channel, aggregator, budget, engine.advanced if budget and game.read_buffers() else None)


def _trains_a_copy(config: Config) -> bool:
    """Whether the server trains a copy of the personal layers, since it may not know the clients' mean of them.

    Masks would not do: own layers change slowly, so two means with and without a site would show that site's.
    """
    return config.dp == "client" or config.dataset in AT_SITES


def weighting_of(config: Config, code: ServerCode, sizes: Indices, cohort: int) -> sampling.Weighting:
    is_plain_mean = not weighs_by_samples(config) or (evens_out_sizes(config) and are_even(sizes))
    name = "equal" if is_plain_mean else config.weighting
    return sampling.weighting_for(name, sizes, cohort, has_variates=bool(code.client_state))


def _server_spec(config: Config, code: ServerCode, worker: Worker, strata: Strata) -> ServerSpec:
    is_undefended = bool(config.tolerate) and not is_robust(config) and config.filter == "none"
    return ServerSpec.of(
        config,
        schedule=RateSchedule.of(config),
        rate=RateSpec.of(config, is_undefended=is_undefended),
        sampling=worker.sampling,
        sizes=worker.sizes,
        weighting=weighting_of(config, code, worker.sizes, worker.sampling.clients_per_round),
        strata=strata,
    )


def _budget(config: Config, sizes: Indices, cohort: int, clients_remember: bool) -> Budget:
    at_sites = config.dataset in AT_SITES
    spec = BudgetSpec.of(
        config,
        clients_per_round=cohort,
        fewest_replies=Defence.of(config).after_drop_outs(cohort),
        sees_replies=(at_sites and not config.secure_aggregation)
        or compatibility.needs(config, Capability.SINGLE_REPLIES),
        knows_cohorts=at_sites,
        clients_remember=clients_remember,
    )
    return Budget(spec, sizes)


class DryRunTransport:
    """A transport to no client. An algorithm's methods run on an empty group, which shows what they would send."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.vectors: list[str] = []
        # Of one client's vectors as they would travel, by phase and name.
        self.shapes: dict[tuple[str, str], Shape] = {}

    def deliver(self, request: Request, cohort: Indices) -> Iterator[Replies]:
        for replies in self._worker.answer(request, np.empty(0, np.int64)):
            self.vectors += replies.shapes
            self.shapes |= {(request.phase, name): tuple(rows.shape[1:]) for name, rows in replies.vectors.items()}
            yield replies

    def reject(self, clients: Indices) -> None: ...

    def undo(self) -> None: ...

    def commit(self, round: int) -> None: ...


def _dry_run(
    spec: ServerSpec, code: ServerCode, game: Game, worker: Worker, rounds: int, budget: Budget | None
) -> DryRunTransport:
    dry_run = DryRunTransport(worker)
    channel = Channel(dry_run, worker.transforms, worker.store.blank.new_empty(0), SingleProcess(game.task.device))
    server = Server(spec, game, channel, MeanAggregator(), budget)
    state = code.start(game.read()[0])
    for _ in range(rounds):
        state = code.round(state, server)
        server.end_round(state.z)
    return dry_run


def _check_memory(config: Config, engine: Engine, worker: Worker, ranks: int, simulated: bool) -> None:
    """Refuse a round that cannot fit in memory."""
    game, cohort, state_bytes = engine.game, worker.sampling.clients_per_round, worker.store.blank.nbytes
    z_bytes, batch_size = game.size * game.dtype.itemsize, min(config.batch_size, int(worker.sizes.max()))
    # Each part's size, and the setting that it grows with.
    parts: dict[str, tuple[int, str]] = {"a reply": (z_bytes, "--model")}
    if config.max_delay:
        versions = min(versions_kept(config), config.rounds)
        parts[f"keeping {versions:,} versions of the model"] = (versions * z_bytes, "--max-delay")
    elif compatibility.needs(config, Capability.SINGLE_REPLIES) or not (simulated or config.secure_aggregation):
        parts[f"gathering {cohort:,} replies"] = (cohort * z_bytes, "--clients-per-round")
    if simulated:
        steps = max(step_range(config))
        parts[f"a batch of {batch_size:,} samples"] = (engine.least_bytes_of(batch_size), "--batch-size")
        parts[f"drawing {steps:,} batches"] = (steps * batch_size * INDEX_BYTES, "--local-steps")
        parts[f"the state of {cohort:,} clients a round"] = (cohort * state_bytes // ranks, "--clients-per-round")
    work = max(parts, key=lambda work: parts[work][0])
    size, setting = parts[work]
    check_memory(work, size, f"Lower {setting}, or use a smaller model.", game.task.device, this_rank().local_ranks)
