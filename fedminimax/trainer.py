"""The loop over rounds."""

import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from fedminimax.assembly import Parts, assemble
from fedminimax.communication import Communicator, connect
from fedminimax.config import Config
from fedminimax.errors import DivergedError
from fedminimax.federation.average import Average
from fedminimax.randomness import borrowed_generators, exact_kernels, seed_for
from fedminimax.runs import Recorder, Stopwatch, open_recorder
from fedminimax.runs.folder import check_out


@dataclass(frozen=True)
class Result:
    config: Config
    """The settings, as adapted to the data."""
    folder: Path
    metrics: list[dict[str, float]]
    """The rows of `metrics.csv`."""
    model: nn.Module
    """The trained network, in evaluation mode."""


def train(config: Config) -> Result:
    """Train, and write the run folder. Under torchrun, every rank calls this.

    Raises `InputError` before any work starts if a setting or file is wrong, and `DivergedError` if training goes
    non-finite.
    """
    stopwatch = Stopwatch()
    with stopwatch("setup"):
        communicator = connect(config.device)
        with communicator.failing_together():
            parts = assemble(config, communicator)
            if communicator.is_leader:
                check_out(parts.config, parts.most_spilled_bytes())
        parts.task.prepare(communicator)
        recorder = open_recorder(parts.config, communicator, stopwatch)
    parts.worker.store.spill_folder = recorder.path if recorder.path.is_dir() else None
    generators = borrowed_generators(seed_for(config.seed, "modules"), communicator.device)
    with recorder, closing(parts.worker.store), generators, exact_kernels():
        trainer = Trainer(parts, communicator, recorder, stopwatch)
        trainer.run()
    return Result(parts.config, recorder.path, trainer.metrics, parts.task.model)


class Trainer:
    def __init__(self, parts: Parts, communicator: Communicator, recorder: Recorder, stopwatch: Stopwatch) -> None:
        self.parts, self.communicator, self.recorder, self.stopwatch = parts, communicator, recorder, stopwatch
        self.config, self.server, self.game = parts.config, parts.server, parts.server.game
        self.state = parts.algorithm.start(self.game.project(self.game.read()[0]))
        self.average = Average(self.game, self.config.ema)
        self.metrics: list[dict[str, float]] = []
        self._last_finite_move: Tensor | None = None

    def run(self) -> None:
        parts, server = self.parts, self.server
        with self.stopwatch("setup"):
            self.recorder.begin(parts.stored_settings(), parts.engine, parts.partition, parts.warnings())
        self.evaluate(server.peek(parts.algorithm.survey, start=self.state.z))
        while server.round < self.config.rounds:
            with self.stopwatch("training"):
                self.play_round()
            self.recorder.round_done(server.round)
            if server.round % self.config.eval_every == 0 or server.round == self.config.rounds:
                self.evaluate(server.ledger.take_means())
        self.recorder.save_model(parts.task)

    def play_round(self) -> None:
        before = self.state.z
        self.state = self.parts.algorithm.round(self.state, self.server)
        self.server.end_round()
        move = self.state.z - before
        if not move.isfinite().all():
            raise self._diverged()
        self._last_finite_move = move
        self.average.update(self.state.z, self.server.buffers, self.server.round)

    def evaluate(self, reports: dict[str, float]) -> None:
        server = self.server
        self.game.write(self.average.z, self.average.buffers)
        for network in self.game.networks.values():
            network.eval()
        with self.stopwatch("evaluation"), torch.no_grad():
            evaluation = self.parts.task.evaluate(self.communicator)
        row = {"round": server.round, "seconds": self.stopwatch.seconds["training"], **server.ledger.totals()}
        row |= {"train_loss": reports.pop("train_loss", math.nan), **evaluation.metrics}
        if not all(map(math.isfinite, evaluation.metrics.values())):
            raise self._diverged()
        self.metrics.append(row)
        primal_lr, dual_lr = self.parts.worker.rates(max(0, server.round - 1))
        reports |= {"primal_lr": primal_lr} | ({"dual_lr": dual_lr} if self.parts.task.dual else {})
        with self.stopwatch("logging"):
            self.recorder.evaluated(row, reports, evaluation)

    def _diverged(self) -> DivergedError:
        config, move = self.config, self._last_finite_move
        if not self.server.round:
            return DivergedError("the untrained model gives non-finite outputs. Check the model and the data's scale.")
        # A NaN spreads to both players within a step, so the blame goes to the one that last moved furthest.
        if not self.parts.task.dual:
            dual_ran_away = False
        elif move is None:
            dual_ran_away = config.dual_lr > config.primal_lr
        else:
            dual_ran_away = bool(self.game.y(move).abs().max() > self.game.x(move).abs().max())
        rate = f"--dual-lr (now {config.dual_lr:g})" if dual_ran_away else f"--primal-lr (now {config.primal_lr:g})"
        server_rate = f"--server-lr (now {config.server_lr:g}) or " if config.server_lr > 1 else ""
        return DivergedError(f"training went non-finite in round {self.server.round}. Lower {server_rate}{rate}.")
