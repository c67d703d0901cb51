"""Real sites on loopback, over TLS: the cost of a round with many sites, and of a large model.

Each site is a process of its own, forked from one that has done the imports. The rows are synthetic.
"""

import argparse
import contextlib
import csv
import json
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.options import parse
from fedminimax.cli import main as fedminimax
from fedminimax.federation.messages import Replies, Request
from fedminimax.federation.worker import Worker
from fedminimax.runs.logging import folder_recorder  # noqa: F401 - imported before the forks
from fedminimax.sites.coordinator import serve  # noqa: F401
from fedminimax.sites.site import joining  # noqa: F401
from fedminimax.training.trainer import Trainer

FEATURES, ROWS = 20, 200
MOST_SECONDS = 240


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("case", choices=["many", "large", "heart"], help="heart has the size of an MLP for that table")
    flags.add_argument("--sites", type=int, help="default: 50 for many, 2 for large")
    flags.add_argument("--rounds", type=int, help="default: 200 for many, 5 for large")
    flags.add_argument("--secure-aggregation", default="false")
    flags.add_argument("--algorithm", default="FedAvg")
    flags.add_argument("--megabytes", type=float, default=100, help="of the large model")
    options = parse(flags, sites=2, rounds=3, megabytes=0.1)
    is_large = options.case == "large"
    sites, rounds = options.sites or (2 if is_large else 50), options.rounds or (5 if is_large else 200)
    width = round((options.megabytes * 1e6 / 4) ** 0.5)
    settings = {
        "algorithm": options.algorithm,
        "rounds": rounds,
        "clients_per_round": sites,
        "local_steps": 12 if options.case == "heart" else 1,
    }
    settings["secure_aggregation"] = options.secure_aggregation
    settings |= {
        "model": "mlp",
        "score": "sigmoid",
        "ema": 0,
        "model_args": f"hidden={width},{width}" if is_large else "hidden=64",
        "primal_lr": 0.01,
        "dual_lr": 0.01,
    }
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        names = [f"site{number:02}" for number in range(sites)]
        for number, name in enumerate(names):
            x = np.random.default_rng(number).normal(size=(ROWS, FEATURES))
            np.savez(name, x=x, y=x[:, 0] + x[:, 1] > 1)
        report(federate(names, settings), sites)


def federate(names: list[str], settings: dict[str, object], suffix: str = ".npz") -> list[dict[str, float]]:
    """For each round, when it ended and the memory in use."""
    with contextlib.redirect_stdout(None):
        fedminimax(["invite", *names])
    words = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    processes = [start("serve", "serve", "--listen", "127.0.0.1:0", "--out", "run", "--charts", "false", *words)]
    deadline = time.monotonic() + MOST_SECONDS
    try:
        while not (listening := re.search(r"Listening on (\S+)\.", Path("serve.log").read_text())):
            if not processes[0].is_alive() or time.monotonic() > deadline:
                sys.exit(Path("serve.log").read_text())
            time.sleep(0.05)
        for name in names:
            own = ["--dataset", name + suffix, "--address", listening[1], "--baselines", "false", "--state-dir", "."]
            processes.append(start(name, "join", f"federation/{name}.invitation", *own))
        Path("site.pid").write_text(str(processes[1].pid))
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            if process.exitcode != 0:
                sys.exit(f"{process.name} did not finish:\n{Path(f'{process.name}.log').read_text()}")
    finally:
        for process in processes:
            process.kill()
    return [json.loads(line) for line in Path("marks").read_text().splitlines()]


def start(name: str, *words: str) -> multiprocessing.Process:
    def run() -> None:
        with Path(f"{name}.log").open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # The parent may have had its own redirected.
        mark_rounds()
        time_training()
        sys.exit(fedminimax(words))

    Path(f"{name}.log").touch()
    process = multiprocessing.get_context("fork").Process(target=run, name=name)
    process.start()
    return process


def mark_rounds() -> None:
    play = Trainer.play_round

    def marked(trainer: Trainer) -> None:
        started = time.perf_counter()
        play(trainer)
        mark = {"start": started, "end": time.perf_counter(), "coordinator": resident("self")}
        mark["processor"] = time.process_time()
        with Path("marks").open("a") as marks:
            print(json.dumps(mark | {"site": resident(Path("site.pid").read_text())}), file=marks)

    Trainer.play_round = marked


def resident(process: str) -> float:
    return int(Path("/proc", process, "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def time_training() -> None:
    """A site adds the processor time of its local steps to the file `training`."""
    answer, log = Worker.answer, Path("training").open("a", buffering=1)  # noqa: SIM115 - for the life of the process

    def timed(worker: Worker, request: Request, clients: np.ndarray) -> list[Replies]:
        started = time.thread_time()
        replies = list(answer(worker, request, clients))
        if len(clients) and request.round:
            print(time.thread_time() - started, file=log)
        return replies

    Worker.answer = timed


def report(marks: list[dict[str, float]], sites: int) -> None:
    with Path("run/metrics.csv").open() as file:
        last = list(csv.DictReader(file))[-1]
    rounds, cores = len(marks), min(sites, len(os.sched_getaffinity(0)))
    playing = statistics.fmean(mark["end"] - mark["start"] for mark in marks[1:])
    whole = (marks[-1]["start"] - marks[0]["start"]) / (rounds - 1)
    shared = sum(map(float, Path("training").read_text().split())) / (rounds - 1) / cores
    megabytes = Path("run/model.safetensors").stat().st_size / 1e6
    print(f"{sites} sites on {cores} cores, {rounds} rounds, a model of {megabytes:.3g} MB")
    sent = sum(
        json.loads(line)["bytes"] for log in Path("runs").glob("*/sent.jsonl") for line in log.read_text().splitlines()
    )
    print(f"moved: {int(last['bytes_down']) / 1e6:,.1f} MB of models down, and {sent / 1e6:,.1f} MB in all up")
    print(f"a round: {1e3 * playing:,.0f} ms, of which the sites' training on these cores is {1e3 * shared:,.0f} ms")
    print(f"overhead: {1e3 * (playing - shared):,.0f} ms")
    print(f"overhead with evaluations and checkpoints: {1e3 * (whole - shared):,.0f} ms")
    own = (marks[-1]["processor"] - marks[0]["processor"]) / (rounds - 1)
    print(f"the coordinator's processor time: {1e3 * own:,.0f} ms a round")
    for who in ("coordinator", "site"):
        shown = dict.fromkeys(max(1, rounds * tenths // 10) for tenths in (1, 5, 10))
        print(f"{who}'s memory: " + ", ".join(f"{marks[at - 1][who]:,.0f} MB at round {at}" for at in shown))


if __name__ == "__main__":
    main()
