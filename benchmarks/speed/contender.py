"""One rank of a contender. It obeys a line of JSON at a time, and sleeps in between, while the others are timed."""

import json
import os
import re
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.speed.plain_loop import Floor, PlainLoop
from fedminimax import Config
from fedminimax.distributed.communicator import SingleProcess
from fedminimax.distributed.devices import local_device
from fedminimax.distributed.signals import HeldSignals
from fedminimax.runs.logging.recorder import Recorder, Stopwatch
from fedminimax.runs.storage.checkpoints import Checkpoints
from fedminimax.tasks.evaluator import Evaluator
from fedminimax.training.build import Components, assemble
from fedminimax.training.checkpoint_policy import CheckpointPolicy, Schedule
from fedminimax.training.launch import Job
from fedminimax.training.trainer import Trainer
from fedminimax.utils.memory import reusing_memory
from fedminimax.utils.randomness import exact_kernels


class Ours:
    """The trainer's own round, with its check for divergence and the ranks' vote."""

    def __init__(self, config: Config) -> None:
        job = Job(config)
        self.parts = job.assemble(config)
        checkpoints = Checkpoints(Path(), True, {}, self.parts.worker.store, job.communicator)
        self.trainer = Trainer(self.parts, job.communicator, Recorder(), checkpoints, Stopwatch())
        self.policy = CheckpointPolicy(Schedule(), HeldSignals(), job.communicator)

    def play_round(self) -> None:
        self.trainer.play_round()
        self.policy.decision(self.parts.server.round)

    def point(self) -> Tensor | None:
        return self.trainer.state.z


class Contender:
    def __init__(self) -> None:
        self.training = ExitStack()

    def start(self, kind: str, settings: dict[str, Any]) -> None:
        self.training.close()
        config = Config(**settings)
        self.side: Any
        if kind == "ours":
            self.side = Ours(config)
            self.parts: Components = self.side.parts
            self.training.enter_context(reusing_memory())
        else:
            self.parts = assemble(config, SingleProcess(local_device(config.device)))
        self.origin = self.parts.engine.game.read()[0]
        if kind == "pfl":
            from benchmarks.speed.pfl_peer import Pfl

            self.side = Pfl(self.parts)
        elif kind.startswith("Opacus"):
            from benchmarks.speed.opacus_peer import Opacus

            self.side = Opacus(self.parts, mode=kind.partition(" with ")[2].split()[0])
        elif kind != "ours":
            self.side = {"plain": PlainLoop, "floor": Floor}[kind](self.parts)

    def play(self, rounds: int) -> float:
        start = time.perf_counter()
        with exact_kernels():
            for _ in range(rounds):
                self.side.play_round()
        if self.parts.task.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / rounds

    def save_move(self, path: str) -> bool:
        """How far the weights have come from their start."""
        if (point := self.side.point()) is not None and os.environ.get("RANK", "0") == "0":
            save_file({"move": (point - self.origin).cpu()}, path)
        return point is not None

    def quality(self) -> float | None:
        game, task, point = self.parts.engine.game, self.parts.task, self.side.point()
        if point is None or self.parts.config.task == "gan" or self.parts.server.buffers:
            return None
        game.write(point, {})
        return next(iter(Evaluator(task).evaluate_all().metrics.values()))

    def gradients(self) -> int:
        return int(self.parts.server.ledger.gradients)

    def memory(self) -> int:
        """Bytes of data, with a page that several processes share divided among them."""
        sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", Path("/proc/self/smaps_rollup").read_text())
        return 1024 * sum(map(int, sizes))


if __name__ == "__main__":
    contender, answers, sys.stdout = Contender(), sys.stdout, sys.stderr
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(contender, method)(*arguments)), file=answers, flush=True)
    contender.training.close()
