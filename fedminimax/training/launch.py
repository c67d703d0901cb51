"""One launch of the program: finds or makes a run's folder, and carries the run on from wherever it stands."""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from fedminimax.config import Config, migrations
from fedminimax.config.data_kinds import AT_SITES
from fedminimax.config.privacy import has_private_part, working_folder
from fedminimax.config.settings import SETTINGS
from fedminimax.data import Partition
from fedminimax.distributed.connect import connect
from fedminimax.distributed.signals import HeldSignals, Interrupted
from fedminimax.errors import CollapsedError, InputError
from fedminimax.federation import compatibility
from fedminimax.privacy.budget import Budget
from fedminimax.privacy.mechanism import PrivacySpec
from fedminimax.privacy.secret import Secret
from fedminimax.runs.logging.recorder import Recorder, Recorders, Stopwatch
from fedminimax.runs.logging.terminal import BriefTerminal, QuietTerminal, Terminal
from fedminimax.runs.storage.checkpoints import Checkpoints
from fedminimax.runs.storage.contents import FolderSpec
from fedminimax.runs.storage.folder import RunFolder, check_apart_from_data, check_out
from fedminimax.runs.storage.lock import sees
from fedminimax.runs.storage.private_part import key_in, open_private_part
from fedminimax.runs.storage.resume import Amendments, amendments_for, has_begun, launch_of
from fedminimax.tasks.evaluator import Evaluator
from fedminimax.training.advice import advice
from fedminimax.training.build import Components, amended, assemble, read_data
from fedminimax.training.callbacks import Callback, Callbacks, checked
from fedminimax.training.checkpoint_policy import CheckpointPolicy, Schedule
from fedminimax.training.origins import note_origins
from fedminimax.training.private_rows import PrivateRows
from fedminimax.training.shared_dataset import as_on_the_first_rank, read_once_per_node
from fedminimax.training.trainer import Trainer
from fedminimax.utils.memory import reusing_memory
from fedminimax.utils.randomness import borrowed_generators, exact_kernels, seed_for


@dataclass(frozen=True)
class Result:
    """What `train` returns.

    Attributes:
        config: The settings, as adapted to the data.
        folder: The run folder.
        metrics: The rows of `metrics.csv`. After cross-validation, there is a row for each fold.
        model: The network that the run delivers, in evaluation mode. After cross-validation, the last fold's.
        dual: The dual player beside that network, by the names of its parts: tensors such as `alpha`, or modules.

    Files in the folder:
        config.toml: Every setting that the run uses, in format 2. `--config` on it repeats the run. Its defaults then
            count as given, so start afresh for another algorithm or dataset.
        metrics.csv: A row for round 0, for every `--eval-every` rounds, and for the last round.
        status.json: The `state` (running, finished, interrupted, collapsed, diverged or failed), the rounds reached,
            the `model` file that the run delivers, versions, timings, warnings and any error. Its `origins` say which
            settings the first command gave. Its format, 1, covers the rest of the folder.
        model.safetensors: The last network under its own `state_dict` keys, a GAN's under `generator.` and
            `discriminator.`. Its metadata has the input shape, the classes, and any encoding and calibration. A frozen
            pretrained base is left out, and `load` puts it back.
        best.safetensors: The network that validation chose.
        report.json: For two classes, the AUC with its interval, average precision, sensitivity, specificity, precision,
            F1 and Brier score. It has `labels` for several labels, and `groups` for `fair`.
        study.csv: Under `--study`, each round's geometry: the length and largest coordinate of the honest mean, the
            hostile mean and the aggregate, the cosines between them, the spreads, and rank 0's timings.
        personal.safetensors, personal.csv: Under `--personal` or `--fine-tune-steps`, each client's own weights, with a
            first dimension for the clients, and how its own model and the shared one do on its test rows.
        columns.png, pairs.png: The test rows beside generated ones, where those are no images.
        partition.png, classes.png: Each client's classes, and the classes of a GAN's images beside the real ones.
        private/: What can give training rows away, so do not share it. `rows.safetensors` is encrypted. It has a
            digest and the role of each row, by which `--init` and `evaluate` know what was trained on.
        checkpoint/: The last two checkpoints, in format 2. Each is a manifest with checksums, which is written last,
            the server's tensors, the metrics so far, and shards of the clients' state.
        events.out.tfevents.*: TensorBoard's log. It also has `client_drift`, the root-mean-square distance of the
            clients from their mean, `update_norm`, and `field_norm` at a client's first step.

    Columns of `metrics.csv`:
        seconds: The training time so far, without start-up or evaluation.
        bytes_up, bytes_down: The size of all tensors so far that answering clients sent and were sent. Under
            `--compress` at real sites, `bytes_up` counts the whole messages.
        gradients: The per-sample gradients so far.
        train_loss: The mean loss over the local steps since the last row. A GAN's is its generator's.
        auc, val_auc, …: The task's metrics on the test rows, and with `val_` on the validation rows.
        personal_auc, …: The mean over the clients of the first metric, each by its own model on its own rows.
        primal_lr, undone_rounds: The automatic rate, and how many rounds it has undone.
        epsilon, dropped_replies: The ε that has been spent, and the replies that were not finite.
        accepted_share, false_positives, false_negatives: Of a filter, the share of updates taken, of honest ones
            refused, and of hostile ones taken.

    >>> result = train(Config(rounds=2, eval_every=1))
    >>> [row["round"] for row in result.metrics], (result.folder / "metrics.csv").exists()
    ([0, 1, 2], True)
    """

    config: Config
    folder: Path
    metrics: list[dict[str, float]]
    model: nn.Module
    dual: Mapping[str, Tensor | nn.Module]


@dataclass(frozen=True)
class Outcome:
    """A run as the study around it sees it."""

    result: Result
    finished: bool
    partition: Partition
    report: Mapping[str, Any]
    # The final figures on the test set, the task's main one first.
    headline: dict[str, float]
    wants_baselines: bool
    shortfall: str


class Claim(NamedTuple):
    path: Path
    # Only rank 0 holds the folder.
    folder: RunFolder | None
    visible: bool


class Job:
    """Every rank makes one, and makes the same calls on it."""

    def __init__(self, config: Config, callbacks: Sequence[Callback] = ()) -> None:
        self._callbacks = checked(callbacks)
        start, self._launch = time.monotonic(), launch_of(config)
        self.communicator = connect("cpu", config.timeout)  # A run that is carried on brings its own --device.
        self.config = self.carried_on(config)
        self.communicator = connect(self.config.device, self.config.timeout)
        self._deadline = start + (self.config.time_limit or math.inf)
        # Of the privacy noise, where the run has a secret one.
        self._key = ""

    def carried_on(self, config: Config) -> Config:
        """If `config` continues a run, that run's settings fill in what it leaves out."""
        found = self.communicator.json_from_leader(lambda: amendments_for(config, self._launch))
        with self.communicator.failing_together():
            config = amended(config, Amendments(*found))
            compatibility.check(config)
        return config

    def assemble(self, config: Config) -> Components:
        communicator = self.communicator
        communicator.json_from_leader(lambda: check_apart_from_data(FolderSpec.of(config)))
        self._key = communicator.json_from_leader(lambda: key_for(config))
        goes_on = communicator.json_from_leader(lambda: has_begun(config))
        dataset = read_once_per_node(lambda: read_data(config, self._key, goes_on), communicator)
        if isinstance(config.model, nn.Module) and communicator.world_size > 1:
            config = config.settled(model=as_on_the_first_rank(config.model, communicator))
        with communicator.failing_together():
            components = assemble(config, communicator, dataset, self._key)
            if communicator.is_leader:
                check_out(FolderSpec.of(components.config), components.client_bytes_on_disk())
        return components

    def observers(self, components: Components) -> dict[str, Recorder]:
        """Return the recorders that this kind of job adds, by the names of their states. The folder is taken by now."""
        return {}

    @contextmanager
    def claiming(self, config: Config) -> Iterator[Claim]:
        folder = None
        try:
            with self.communicator.failing_together():
                if self.communicator.is_leader:
                    folder = RunFolder(FolderSpec.of(config), self._launch)
                    if config.overwrite:
                        folder.clear()
                    folder.check_not_past(config.rounds)
            path, token = self.communicator.gather_json(folder and (str(folder.path), folder.token))[0]
            yield Claim(Path(path), folder, folder is not None or sees(Path(path), token))
        finally:
            if folder:
                folder.close()

    def run(self, config: Config, title: str = "", is_baseline: bool = False) -> Outcome:
        """A run with a `title` is part of a larger one, and says little."""
        communicator, stopwatch = self.communicator, Stopwatch()
        with stopwatch("setup"):
            components = self.assemble(config)
            asked = config
            config, identity, budget = components.config, self._shared_identity(components), components.server.budget
            components.evaluator.holder.prepare(communicator)
        with (
            HeldSignals() as signals,
            self.claiming(config) as claim,
            closing(
                Checkpoints(
                    working_folder(claim.path, config), claim.visible, identity, components.worker.store, communicator
                )
            ) as checkpoints,
            ExitStack() as opened,
            borrowed_generators(seed_for(config.seed, "modules"), communicator.device),
            exact_kernels(),
            reusing_memory(),
        ):
            if claim.folder:
                note_origins(claim.folder, asked, components)
            with stopwatch("setup"):
                saved = checkpoints.restore(config.rounds)
                with communicator.failing_together():
                    if budget and saved:  # Before the recorder is there to mark the run as failed.
                        budget.keep_noise_of(saved["server"]["budget"], saved["settings"])
                with communicator.failing_together():
                    working = claim.folder and self._working_folder(claim.folder, saved is not None, opened)
                    recorders = self._recorders(claim.folder, working, components, stopwatch, title)
            if has_private_part(config, config.dataset):
                rows = PrivateRows(components.server.game, working, PrivacySpec.of(config))
                components = replace(components, evaluator=Evaluator(components.task, rows))
            try:
                if budget and self._key:
                    self._fix_secret(budget, identity)
                recorder = Recorders(recorders | self.observers(components))
                trainer = Trainer(components, communicator, recorder, checkpoints, stopwatch, is_baseline)
                callbacks = Callbacks(() if is_baseline else self._callbacks, claim.path, communicator)
                trainer.begin(saved, callbacks)
                del saved
                with communicator.waiting_at_most(config.timeout):
                    ending = trainer.run(CheckpointPolicy(self._schedule(config), signals, communicator))
            except Interrupted:
                raise
            except BaseException as error:
                Recorders(recorders).fail(error)
                raise
        if callbacks.error:
            raise callbacks.error
        if ending.state == "collapsed":
            raise CollapsedError(ending.reason)
        task, columns = components.task, dict.fromkeys((name for row in trainer.metrics for name in row), math.nan)
        dual = {name: part if isinstance(part, nn.Module) else part.detach() for name, part in task.dual.items()}
        result = Result(config, claim.path, [columns | row for row in trainer.metrics], task.model, dual)
        wants_baselines = config.baselines and "baselines" not in components.unused_settings()
        finished, report = ending.state == "finished", ending.report
        return Outcome(
            result, finished, components.partition, report, ending.headline, wants_baselines, ending.shortfall
        )

    def _schedule(self, config: Config) -> Schedule:
        may_stretch = "checkpoint_time" not in config.given
        return Schedule(config.checkpoint_every, config.checkpoint_time or math.inf, may_stretch, self._deadline)

    def _shared_identity(self, components: Components) -> dict[str, Any]:
        identity = components.identity()
        # A checkpoint brings its own of these two.
        identity |= {"first_code": identity["code"], "first_settings": identity["settings"]}
        contents = self.communicator.gather_json([identity[part] for part in ("data", "clients", "model", "code")])
        with self.communicator.failing_together():
            if others := [rank for rank, theirs in enumerate(contents) if theirs != contents[0]]:
                raise InputError(
                    f"rank {others[0]} has other data, another model or other code than rank 0. Give every node the "
                    "same files and the same versions."
                )
        return identity

    def _fix_secret(self, budget: Budget, identity: dict[str, Any]) -> None:
        # The same noise on anything but the same computation would cancel out of the two results' difference.
        settings = migrations.as_in_format_1(identity["first_settings"])
        fixed = {name: value for name, value in settings.items() if SETTINGS[name].fixed}
        computation = [identity["data"], identity["clients"], identity["model"], fixed, budget.multipliers]
        computation += [identity["first_code"]] if identity["first_code"] else []
        budget.secret = Secret(json.dumps([self._key, computation]))

    def _working_folder(self, run: RunFolder, resumed: bool, opened: ExitStack) -> RunFolder:
        """Return the folder for all that is exact, which is a part of its own in a private run."""
        if not resumed:
            run.start_afresh()
        folder = opened.enter_context(closing(open_private_part(run))) if run.spec.has_private_part else run
        if self._key:
            folder.keep_secret(self._key)
        return folder

    def _recorders(
        self,
        run: RunFolder | None,
        folder: RunFolder | None,
        components: Components,
        stopwatch: Stopwatch,
        title: str,
    ) -> dict[str, Recorder]:
        if not (run and folder):
            return {}
        # The other ranks need not import matplotlib and TensorBoard.
        from fedminimax.runs.logging.folder_recorder import FolderRecorder, RecorderSpec
        from fedminimax.runs.logging.sharing import SharingRecorder

        config = components.config
        spec = RecorderSpec.of(config, ranks=self.communicator.world_size, advice=advice(components))
        terminal = Terminal(run.path, config.rounds, config.dataset in AT_SITES)
        if config.quiet or title:
            terminal = (QuietTerminal if config.quiet else BriefTerminal)(title, config.rounds)
        recorders = dict[str, Recorder]()
        if run.spec.has_private_part:
            recorders["sharing"] = SharingRecorder(run, folder, spec, terminal, PrivacySpec.of(config).for_held_out())
        return recorders | {"recorder": FolderRecorder(folder, spec, terminal, stopwatch)}


def earlier_folder(config: Config) -> Path | None:
    """The working folder that this launch goes on from, if there can be one."""
    return working_folder(Path(config.out), config) if config.out and not config.overwrite else None


def key_for(config: Config) -> str:
    """Empty if the run has no secret noise."""
    return key_in(earlier_folder(config)) if config.dp != "none" and not config.privacy_seed else ""
