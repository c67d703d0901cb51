"""From settings to the parts of a run. Bad input is found here, before any work starts."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from fedminimax.algorithms import Algorithm
from fedminimax.compute.engine import Engine, EngineSpec
from fedminimax.compute.first_passes import settle_layers
from fedminimax.compute.game import Game
from fedminimax.compute.untrained import Untrained, untrained_weights
from fedminimax.config import Config, stored
from fedminimax.config.catalog import ALGORITHMS, TASKS
from fedminimax.config.code_digests import digests_of, is_own
from fedminimax.config.privacy import covers_statistics
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, asks_for, check_companions, check_honoured, unmet_needs, with_role
from fedminimax.config.step_counts import usual_steps
from fedminimax.config.user_code import base_of, call_with, load_class
from fedminimax.data import Dataset, Partition, deal
from fedminimax.data.noisy_groups import with_noisy_groups
from fedminimax.data.noisy_labels import with_noisy_labels
from fedminimax.data.partition import alone, dealing_caveats, settings_of
from fedminimax.data.reading import with_input_scaling
from fedminimax.data.specs import DataSpec, DealSpec
from fedminimax.distributed.communicator import Communicator
from fedminimax.errors import InputError, flag
from fedminimax.federation import Server, compatibility
from fedminimax.federation.aggregators.strata import StrataSpec, stratify
from fedminimax.federation.build_server import build_server, build_worker
from fedminimax.federation.capabilities import Feature
from fedminimax.federation.messages import Transport
from fedminimax.federation.simulation.transport import Simulation
from fedminimax.federation.worker import Worker
from fedminimax.models.sizing import check_trainable
from fedminimax.models.traces import traceless
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.runs.storage.checkpoint_files import manifests
from fedminimax.runs.storage.resume import NOTED_IN_ENCODING, Amendments
from fedminimax.runs.storage.row_record import with_earlier_rows
from fedminimax.tasks import Task
from fedminimax.tasks.evaluator import Evaluator
from fedminimax.tasks.task import Clipping
from fedminimax.training.access import outside_epsilon
from fedminimax.training.finishing import finish
from fedminimax.training.forecast import shortage
from fedminimax.training.own_models import Owners
from fedminimax.utils.digest import digest
from fedminimax.utils.randomness import borrowed_generators, exact_kernels, seed_for


@dataclass(frozen=True)
class Components:
    config: Config  # adapted to the data
    task: Task
    partition: Partition
    algorithm: Algorithm[Any]
    engine: Engine
    worker: Worker
    server: Server
    data_digest: str
    evaluator: Evaluator
    untrained: Untrained
    # Those who hold the clients' own models, unless they are simulated.
    owners: Owners | None = None

    @property
    def is_personalised(self) -> bool:
        return bool(self.config.personal or self.config.fine_tune_steps)

    def unused_settings(self) -> dict[str, str]:
        """Return the settings that have no effect on this run, each with the reason."""
        config = self.config
        used = {*self.task.settings, *self.algorithm.settings(), *settings_of(config.partition)}
        unused = {} if self.task.dataset.data_dir else {"data_dir": "the data is not read from it"}
        for name, setting in SETTINGS.items():
            if setting.used_by and name not in used:
                unused[name] = f"{flag(setting.used_by)} {getattr(config, setting.used_by)} does not use it"
            elif reason := setting.when(config):
                unused[name] = reason
        return unused

    def stored_settings(self) -> dict[str, Any]:
        """Return what it takes to repeat the run. Where it was written is no part of that."""
        left_out = {*self.unused_settings(), *with_role(Role.NEVER_STORED)}
        # A run that began with one of these, though its data has no use for it, cannot go on without it.
        noted = (self.task.dataset.encoding or {}).get("reading", {})
        left_out -= {name for name in NOTED_IN_ENCODING if noted.get(name)}
        left_out |= {"checkpoint_time"} - self.config.given  # Only the default adapts to a slow disk.
        left_out |= {name for name in with_role(Role.STORED_IF_SET) if not getattr(self.config, name)}
        if self.config.personal:  # Its default is then not 0.
            left_out.discard("fine_tune_steps")
        return {name: getattr(self.config, name) for name in SETTINGS if name not in left_out}

    def warnings(self) -> list[str]:
        config, task = self.config, self.task
        unused = self.unused_settings().items()
        # A stored config.toml has the defaults of settings that its data has no use for.
        asked = config.given - {name for name in unmet_needs(config) if not asks_for(config, name)}
        warnings = [f"{flag(name)} is ignored: {why}." for name, why in unused if name in asked]
        warnings += [*dealing_caveats(config.partition, task.dataset), *task.warnings]
        warnings += [*compatibility.caveats(config), *filter(None, [self.untrained.unused, shortage(task)])]
        for fault in filter(None, (self.untrained.fault, _shown_combinations(task))):
            warnings.append(f"{fault} That takes a new run, since this one has begun.")
        if config.scaling == "exact" and "scaling" not in dict(unused) and not covers_statistics(config):
            warnings.append(
                "this run began with exact statistics, so the model file's means and categories can give a single row "
                "away. For a model that you will share, train anew."
            )
        if budget := self.server.budget:
            rows, parameters = len(task.dataset.train), self.engine.game.size
            warnings += budget.caveats(config.init, rows, outside_epsilon(config, task), parameters)
        return warnings

    def noise(self) -> str:
        return budget.describe() if (budget := self.server.budget) else ""

    def identity(self) -> dict[str, Any]:
        """Return what all ranks must agree on, and a checkpoint too."""
        z, buffers = self.engine.game.read()
        shapes = [(slot.part, slot.name, list(slot.parameter.shape)) for slot in self.engine.game.slots]
        shapes += [("buffer", name, list(buffer.shape)) for name, buffer in buffers.items()]
        # No checkpoint holds a module's frozen weights, and no seed makes them again.
        frozen = self.engine.game.frozen().values() if isinstance(self.config.model, nn.Module) else ()
        tuning = self.task.network_builder.tuning
        starts = [*tuning.digests, *(digest(weight.float()) for weight in frozen)]
        base = None if frozen else tuning.base_of(self.task.model)
        return {
            "base": base.digest if base else "",
            "settings": {name: stored.plain(value) for name, value in self.stored_settings().items()},
            "data": self.data_digest,
            "clients": self.partition.digest(),
            "model": digest(str(z.dtype), json.dumps(shapes), *vars(self.algorithm.start(z)), *starts),
            "code": digests_of(self.config, with_role(Role.TRAINS)),
        }

    def client_bytes_on_disk(self) -> int:
        """Return how much client state the run must be able to keep on disk, over all ranks."""
        config = self.config
        total = min(config.clients, config.rounds * config.clients_per_round) * self.worker.store.blank.nbytes
        return total if config.checkpoints or total > config.client_memory << 20 else 0


def bases_of(task: str, algorithm: str) -> dict[str, str]:
    """Return the built-in task and algorithm that the user's own extend."""
    parts = {"base_task": (TASKS, task, Task), "base_algorithm": (ALGORITHMS, algorithm, Algorithm)}
    own = {setting: part for setting, part in parts.items() if part[1] not in part[0]}
    return {setting: base_of(part[0], load_class(*part)) for setting, part in own.items()}


def with_own_defaults(config: Config) -> Config:
    """What the user's classes settle counts as given, so it is stored, and sent to sites."""
    defaults = load_class(ALGORITHMS, config.algorithm, Algorithm).own_defaults(config.given)
    bases = bases_of(config.task, config.algorithm)
    defaults |= {setting: base for setting, base in bases.items() if base and setting not in config.given}
    return config.replace(**defaults) if defaults else config


def amended(config: Config, amendments: Amendments) -> Config:
    """Return the settings with which a command carries its run on, or begins it."""
    if amendments.given:
        config = config.replace(**amendments.given)
    return with_own_defaults(config).settled(**amendments.idle)


def build_algorithm(kind: type[Algorithm[Any]], config: Config) -> Algorithm[Any]:
    """It is refused if it does not combine with the run's other features."""
    compatibility.check(config, Feature(config.algorithm, needs=kind.needs))
    settings = {name: getattr(config, name) for name in kind.settings()} | {"local_steps": usual_steps(config)}
    return kind.of(settings, config.algorithm_args)


def data_spec(config: Config, key: str = "") -> DataSpec:
    """`key` is that of a private run's noise. Without one, the noise is fresh."""
    return DataSpec.of(config, privacy=PrivacySpec.of(config, privacy_seed=config.privacy_seed or key))


def read_data(config: Config, key: str = "", has_begun: bool = False) -> Dataset:
    check_companions(config)
    check_honoured(config)
    spec = with_earlier_rows(data_spec(config, key))
    if not has_begun:
        spec = spec.for_a_new_run()
    dataset = with_input_scaling(load_class(TASKS, config.task, Task).read(spec), spec)
    return _with_doubts(dataset, spec, covers_statistics(config)) if spec.init else dataset


def _with_doubts(dataset: Dataset, spec: DataSpec, is_private: bool) -> Dataset:
    """Say whether the model that the run starts from may have learnt from its test rows."""
    # Of a gap that has a record, the split has found out whether it may hold any test row.
    doubts = [gap.warning("--init") for gap in spec.gaps if not gap.known or dataset.train.is_lazy]
    may_flatter = dataset.may_flatter or bool(doubts)
    if is_private:  # What is shared may not depend on single rows.
        may_flatter = bool(spec.gaps or (spec.earlier and not spec.keep_split))
    return replace(dataset, warnings=tuple(dict.fromkeys((*dataset.warnings, *doubts))), may_flatter=may_flatter)


def deal_data(config: Config, dataset: Dataset) -> tuple[Config, Partition]:
    """Who holds which rows, and the settings with what the data has settled."""
    dealt, partition = deal(DealSpec.of(config), dataset)
    found = {name: getattr(dealt, name) for name in ("partition", "clients", "clients_per_round")}
    return config.settled(data_dir=dataset.data_dir or config.data_dir, **found), partition


def assemble(config: Config, communicator: Communicator, dataset: Dataset | None = None, key: str = "") -> Components:
    """Every rank builds the same parts on its own, without communicating."""
    config = with_own_defaults(config)
    compatibility.check(config)
    dataset = dataset or read_data(config, key)
    config, partition = deal_data(config, dataset)
    if config.only_client:
        dataset, partition = alone(config.only_client, dataset, partition)
    if covers_statistics(config):
        privacy = data_spec(config, key).privacy
        dataset = with_noisy_groups(with_noisy_labels(dataset, partition, privacy), partition, privacy)
    components = assemble_dealt(config, communicator, dataset, partition)
    components.task.check_rows()
    return components


def assemble_dealt(
    config: Config,
    communicator: Communicator,
    dataset: Dataset,
    partition: Partition,
    remote: Callable[[Worker], Transport] | None = None,
) -> Components:
    """`remote` makes the transport to clients that are not simulated."""
    task_type: type[Task] = load_class(TASKS, config.task, Task)
    algorithm_type: type[Algorithm[Any]] = load_class(ALGORITHMS, config.algorithm, Algorithm)
    # The engine compares trial passes, which TF32's rounding would set apart.
    with borrowed_generators(seed_for(config.seed, "model"), communicator.device), exact_kernels():
        task = call_with("task", task_type, config.task_args, config, _for_task(config, dataset, communicator))
        finish(task, partition)
        game = Game(task, config.precision, task.under_clipping() if config.dp == "example" else Clipping())
        check_trainable([slot.parameter for slot in game.slots], communicator.device)
        initialising = settle_layers(game) if is_own(config.model) or is_own(config.task) else ""
        with traceless(*game.networks.values()):
            engine = Engine(game, EngineSpec.of(task.config))
    with traceless(*game.networks.values()):
        untrained = Untrained(initialising, "") if initialising else untrained_weights(engine)
    # The first rank knows whether the run has begun, and a coordinator decides for its sites.
    decides = communicator.is_leader and (remote or not dataset.train.is_remote)
    fault = untrained.fault or _shown_combinations(task)
    if fault and decides and not _has_begun(config):
        raise InputError(fault)
    config, strata = task.config, stratify(task, partition, StrataSpec.of(task.config))
    config = config.settled(clients_per_round=max(config.clients_per_round, sum(strata.quotas)))
    algorithm = build_algorithm(algorithm_type, config)
    # With its defaults stored, the run is repeated and resumed as it began, whatever becomes of them in the code.
    defaults = {
        name: value
        for name, value in vars(algorithm).items()
        if name not in SETTINGS and isinstance(value, int | float | str)
    }
    config = config.settled(algorithm_args=defaults | {**config.algorithm_args})
    worker = build_worker(config, algorithm, engine, partition, strata, communicator.world_size)
    transport = remote(worker) if remote else Simulation(worker, communicator)
    server = build_server(config, algorithm, engine, worker, strata, transport, communicator, bool(remote))
    evaluator = Evaluator(task)
    return Components(
        config, task, partition, algorithm, engine, worker, server, dataset.digest(), evaluator, untrained
    )


def _for_task(config: Config, dataset: Dataset, communicator: Communicator) -> Dataset:
    """A trial pass can leave a trace of its rows in a network, so under --dp a task gets none to try or to weigh."""
    dataset = dataset.to(communicator.device)
    return dataset.with_stand_ins() if config.dp != "none" or dataset.train.is_remote else dataset


def _shown_combinations(task: Task) -> str:
    """Say so if the model's classes would show which of several labels occur together, where that may not be told."""
    if not (task.dataset.hides_combinations and task.learns_labels) or task.decisions_from(None):
        return ""
    return (
        f"--task {task.config.task} takes each combination of several labels for a class. Sites and private runs may "
        "not tell which combinations occur, since one may be a single row's. Name one label."
    )


def _has_begun(config: Config) -> bool:
    """Whether the run goes on from a checkpoint, its own or a fold's. Its code can then no longer be mended."""
    if not config.out or config.overwrite:
        return False
    return any(map(manifests, Path(config.out).rglob("checkpoint")))
