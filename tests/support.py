import csv
import json
import math
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedminimax import Config
from fedminimax.config.catalog import ALGORITHMS
from fedminimax.config.settings import SETTINGS
from fedminimax.distributed.connect import connect
from fedminimax.runs.storage.resume import status_of
from fedminimax.tasks import Batch
from fedminimax.training.build import assemble
from fedminimax.training.model_selection import Average
from tests.standin import LOG_VARIABLE

CHECKOUT = Path(__file__).parent.parent
SHARED = CHECKOUT.parent / "shared/data"
NETWORKS = CHECKOUT / "tests/networks.py"
FORKING_TORCHRUN = CHECKOUT / "tests/distributed/forking_torchrun.py"
NO_GPU = "needs a GPU"
ON_THE_STANDIN = LOG_VARIABLE in os.environ
TO_ROUNDING = 1e-5
# The algorithms that play any game. DRFA has a task of its own, which is its default, and refuses most threats.
FOR_ANY_TASK = [name for name in ALGORITHMS.names if name != "DRFA"]
_FIRST_NAMES = {entry.target: entry.name for entry in reversed(ALGORITHMS.entries) if entry.name in FOR_ANY_TASK}
# One name for each class, and FedGAN, whose recipe brings Adam and weights by samples.
DISTINCT_ALGORITHMS = [*sorted(_FIRST_NAMES.values()), "FedGAN"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference data in ../shared")
needs_fashion = pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs Debian's dataset-fashion-mnist"
)


def without_repeats(algorithms, **settings):
    """Leave out each name whose class and settings are those of an earlier one, as FedAvg's are Local_SGDA's."""
    classes, first_names = {entry.name: entry.target for entry in ALGORITHMS.entries}, {}
    for algorithm in algorithms:
        config = Config(algorithm=algorithm, **settings)
        values = [getattr(config, name) for name in SETTINGS if name not in ("algorithm", "out")]
        first_names.setdefault((classes[algorithm], repr(values)), algorithm)
    return list(first_names.values())


def needs_gpus(count, real=False):
    """Where there is none, tests/test_on_the_standin.py runs these tests, but for those that need a `real` one."""
    found = 0 if real and ON_THE_STANDIN else torch.cuda.device_count()
    return pytest.mark.skipif(found < count, reason=f"{NO_GPU} ({count}{', real' if real else ''})")


def build(**settings):
    config = Config(**{"device": "cpu", **settings})
    return assemble(config, connect(config.device))


def measured_on_two_clients(parts, round=0):
    """A batch of six rows for each, in float64, and the engine's measurement on it at the starting point."""
    data, rows = parts.task.dataset.train, torch.arange(12).view(2, 6)
    batch = Batch(data.inputs(rows).double(), data.labels[rows], [3, 8], 0, (round, "train 1", 0))
    z, buffers = parts.server.game.read()
    stacked = {name: buffer.expand(2, *buffer.shape) for name, buffer in buffers.items()}
    return batch, parts.engine.measure(z.expand(2, -1), batch, stacked)


def play(parts, server=None):
    """The server's state after all the rounds, with no run folder."""
    server = server or parts.server
    state = parts.algorithm.start(server.game.read()[0])
    for _ in range(parts.config.rounds):
        state = server.play(parts.algorithm, state)
    server.game.write(state.z, server.buffers)
    return state


def play_without_waiting(parts):
    """As `play`, but it is an error for the host to wait for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        return play(parts)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def metrics_along_the_way(every, **settings):
    """Those of the run's model, which is its average under --ema, every so many rounds and at the end."""
    parts = build(**settings)
    server, game, model = parts.server, parts.server.game, parts.task.model
    state, average = parts.algorithm.start(game.project(game.read()[0])), Average(game, parts.config.ema)

    def evaluate():
        game.write(average.z, average.buffers)
        modes = {module: module.training for module in model.modules()}
        model.eval()
        with torch.no_grad():
            metrics = parts.evaluator.evaluate_all().metrics
        for module, training in modes.items():
            module.training = training
        return metrics

    for round in range(1, parts.config.rounds + 1):
        state = server.play(parts.algorithm, state)
        average.update(state.z, server.buffers, server.round)
        if round % every == 0 and round < parts.config.rounds:
            yield evaluate()
    yield evaluate()


def final_metrics(**settings):
    return next(metrics_along_the_way(every=math.inf, **settings))


def gap(actual, expected):
    return ((actual.cpu().double() - expected.cpu().double()).norm() / expected.double().norm().cpu()).item()


def write_clients(sizes=(6, 9, 12, 5, 2, 9), shape=(3,), path="clients.npz"):
    """A synthetic dataset of unequal clients."""
    rng = np.random.default_rng(7)
    client = np.repeat(np.arange(len(sizes)), sizes)
    x = (rng.normal(size=(len(client), *shape)).T + client / 3).T
    y = np.arange(len(client)) % 3 == 0
    np.savez(path, x=x, y=y, client=client, x_test=x[:40], y_test=y[:40])
    return path


def weights(folder):
    tensors = load_file(Path(folder, "model.safetensors"))
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


def metrics(folder):
    with Path(folder, "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def without_seconds(folder):
    return [{**row, "seconds": 0} for row in metrics(folder)]


def assert_same_run(actual, expected):
    assert torch.equal(weights(actual), weights(expected)), actual
    np.testing.assert_equal(without_seconds(actual), without_seconds(expected), str(actual))


def status(folder):
    return json.loads(Path(folder, "status.json").read_text())


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def reached(folder, round):
    return status_of(Path(folder)).get("round", -1) >= round


def execute(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)


def torchrun_options(ranks):
    return ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]


def torchrun_command(ranks, *program, python=sys.executable):
    return [python, "-m", "torch.distributed.run", *torchrun_options(ranks), *program]


def torchrun(ranks, *program, python=sys.executable, **options):
    return execute(*torchrun_command(ranks, *program, python=python), **options)


def forking_torchrun(ranks, script, *arguments, imports=()):
    """`imports` are further modules that every rank will need, and that take long."""
    environment = os.environ | {"SHARED_IMPORTS": " ".join(imports)}
    return execute(sys.executable, FORKING_TORCHRUN, *torchrun_options(ranks), script, *arguments, env=environment)


def torchrun_on_gpus(ranks, script, *arguments):
    """Forks save the stand-in's slow start. A real GPU may not work in one."""
    return (forking_torchrun if ON_THE_STANDIN else torchrun)(ranks, script, *arguments)


@contextmanager
def started(*command, log="log"):
    """A process in the background, with both of its streams in the file `log`."""
    with Path(log).open("a") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def ranks_of(launcher):
    """The process ids of a launcher's ranks, in rank order."""
    return sorted(map(int, Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()))
