"""The loop over rounds."""

import math
import signal
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedminimax.assembly import Parts
from fedminimax.cluster.signals import Interrupted
from fedminimax.communication import Communicator
from fedminimax.config.threats import other_cause
from fedminimax.errors import DivergedError
from fedminimax.federation.average import Average
from fedminimax.federation.best import Best
from fedminimax.federation.game import Buffers
from fedminimax.runs.checkpoints import Checkpoints
from fedminimax.runs.pace import Orders, Pace
from fedminimax.runs.recorder import Ending, Opening, Recorder, Row
from fedminimax.runs.stopwatch import Stopwatch
from fedminimax.tasks.task import COMMON_COLUMNS


class Trainer:
    def __init__(
        self,
        parts: Parts,
        communicator: Communicator,
        recorder: Recorder,
        checkpoints: Checkpoints,
        stopwatch: Stopwatch,
    ) -> None:
        self.parts, self.communicator, self.recorder = parts, communicator, recorder
        self.checkpoints, self.stopwatch = checkpoints, stopwatch
        self.config, self.task, self.server, self.game = parts.config, parts.task, parts.server, parts.server.game
        self.state = parts.algorithm.start(self.game.project(self.game.read()[0]))
        self.average = Average(self.game, self.config.ema)
        self.best = Best()
        self.metrics: list[Row] = []
        self._saved_round: int | None = None
        self._last_finite_move: Tensor | None = None

    def begin(self, saved: dict[str, Any] | None) -> None:
        parts, server = self.parts, self.server
        if saved:
            self.load_state_dict(saved)
        warnings = [*parts.warnings(), *self.checkpoints.warnings]
        position = (server.round, self.metrics, saved["recorder"] if saved else {})
        opening = Opening(parts.stored_settings(), parts.engine, parts.partition, warnings, *position, parts.noise())
        with self.stopwatch("setup"):
            self.recorder.begin(opening)
        if not saved:
            self.evaluate(server.peek(parts.algorithm.survey, start=self.state.z))

    def run(self, pace: Pace) -> Ending:
        server, orders = self.server, Orders()
        while not (self._is_done() or orders.signal or orders.out_of_time):
            with self.stopwatch("training"):
                self.play_round()
            self.recorder.round_done(server.round, server.pool.study)
            if server.round % self.config.eval_every == 0:
                self.evaluate(server.ledger.take_means())
            if (orders := pace.orders(server.round)).save:
                with pace.saving():
                    self.save()
        # Saved before an evaluation that is off the schedule, so that a longer run goes on as if it had never stopped.
        self.save()
        if self._is_done():
            stale = f"{self.best.evaluations_since} evaluations after the best (--patience)"
            return self._end(self._conclude("finished", stale if server.round < self.config.rounds else ""))
        if not orders.signal:
            return self._end(self._conclude("interrupted", "--time-limit"))
        self._end(Ending("interrupted", signal.Signals(orders.signal).name, self.best.round))
        raise Interrupted(orders.signal)

    def play_round(self) -> None:
        before = self.state.z
        self.state = self.parts.algorithm.round(self.state, self.server)
        self.server.end_round(self.state.z)
        move = self.state.z - before
        if not move.sum().isfinite():  # Ten times as fast as asking every element.
            raise self._diverged()
        self._last_finite_move = move
        self.average.update(self.state.z, self.server.buffers, self.server.round)

    def evaluate(self, reports: Row) -> None:
        server, task, average = self.server, self.task, self.average
        self._show(average.z, average.buffers)
        with self.stopwatch("evaluation"):
            evaluation = self.parts.judge.evaluate_all()
        if not evaluation.is_finite():
            raise self._diverged()
        row = {"round": server.round, "seconds": self.stopwatch.seconds["training"], **server.ledger.totals()}
        row |= {"train_loss": reports.pop("train_loss", math.nan), **evaluation.metrics, **server.figures()}
        self.metrics.append(row)
        primal_lr, dual_lr = self.parts.worker.rates(max(0, server.round - 1))
        reports |= {"primal_lr": primal_lr} | ({"dual_lr": dual_lr} if task.dual else {})
        with self.stopwatch("logging"):
            self.recorder.evaluated(row, reports, evaluation)
            if self.best.consider(server.round, task.merit(evaluation), average.z, average.buffers):
                self._save_model("best.safetensors", self.best.round)

    def save(self) -> None:
        if self.config.checkpoints and self._saved_round != self.server.round:
            with self.stopwatch("checkpoints"):
                self.checkpoints.save(self.server.round, self.state_dict())
            self._saved_round = self.server.round
            self.recorder.saved()

    def state_dict(self) -> dict[str, Any]:
        """With the client store, all that the rest of the run depends on. Rates and draws follow from the round."""
        parts = {name: getattr(self, name).state_dict() for name in ("server", "average", "best", "recorder")}
        return {"algorithm": vars(self.state), "metrics": self.metrics, "seconds": self.stopwatch.seconds, **parts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in ("server", "average", "best"):
            getattr(self, name).load_state_dict(saved[name])
        self.state, self.metrics = replace(self.state, **saved["algorithm"]), saved["metrics"]
        self.stopwatch.add(saved["seconds"])
        self._saved_round = self.server.round

    def _is_done(self) -> bool:
        return self.server.round >= self.config.rounds or 0 < self.config.patience <= self.best.evaluations_since

    def _conclude(self, state: str, reason: str) -> Ending:
        if self.metrics[-1]["round"] < self.server.round:
            self.evaluate(self.server.ledger.take_means())
        if self.best.z is not None:
            # Again, since an earlier launch may have written it after the checkpoint from which this one began.
            self._show(self.best.z, self.best.buffers)
            self._save_model("best.safetensors", self.best.round)
        self._show(self.average.z, self.average.buffers)
        self._save_model("model.safetensors", self.server.round)
        with self.stopwatch("evaluation"), torch.no_grad():
            report = self.parts.judge.report()
        final = {name: value for name, value in self.metrics[-1].items() if name not in COMMON_COLUMNS}
        return Ending(state, reason, self.best.round, report, final)

    def _end(self, ending: Ending) -> Ending:
        # No rank leaves before the last word is written, since a launcher may then kill the rest.
        with self.communicator.failing_together():
            self.recorder.end(ending)
        return ending

    def _show(self, z: Tensor, buffers: Buffers) -> None:
        """Put a point into the task's own modules."""
        self.game.write(z, buffers)
        for network in self.game.networks.values():
            network.eval()

    @torch.no_grad()
    def _save_model(self, name: str, round: int | None) -> None:
        self.recorder.save_model(name, self.task, {"round": round, **self.parts.judge.saved_facts()})

    def _diverged(self) -> DivergedError:
        config, move = self.config, self._last_finite_move
        if not self.server.round:
            return DivergedError("the untrained model gives non-finite outputs. Check the model and the data's scale.")
        # A NaN spreads to both players within a step, so the blame goes to the one that last moved furthest.
        if not self.task.dual:
            dual_ran_away = False
        elif move is None:
            dual_ran_away = config.dual_lr > config.primal_lr
        else:
            dual_ran_away = bool(self.game.y(move).abs().max() > self.game.x(move).abs().max())
        rate = f"--dual-lr (now {config.dual_lr:g})" if dual_ran_away else f"--primal-lr (now {config.primal_lr:g})"
        server_rate = f"--server-lr (now {config.server_lr:g}) or " if config.server_lr > 1 else ""
        fix = f"Lower {server_rate}{rate}.{other_cause(config)}"
        return DivergedError(f"training went non-finite in round {self.server.round}. {fix}")
