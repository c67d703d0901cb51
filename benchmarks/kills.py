"""Kill a run at random moments and start it again each time: python -m benchmarks.kills

It must end with the model and metrics of a run that was never killed.
"""

import argparse
import csv
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks.options import parse
from fedminimax.runs.storage.resume import status_of

# A checkpoint every round, and client state that outgrows memory, so that much of the time is spent writing.
FLAGS = "--algorithm CODASCA --model-args hidden=512 --local-steps 2 --client-memory 4 --ema 0.9 --validation-share 0.1"
FLAGS += " --checkpoint-every 1 --eval-every 3 --charts no"
ROUNDS_PER_KILL = 8


def is_saving(folder: Path) -> bool:
    """A save has written the server's state, but not yet removed the oldest."""
    return len(list(folder.glob("checkpoint/server-*"))) > 2


def wait_for(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    while not condition():
        if process.poll() is not None:
            raise SystemExit(f"the run ended by itself, with status {process.returncode}")
        time.sleep(0.0005)


def kill_once(command: list[str], folder: Path, moment: str, target_round: int, rng: random.Random) -> None:
    before = status_of(folder)
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    wait_for(lambda: status_of(folder) != before, process)  # Before this it has written nothing.
    if moment != "start-up":
        wait_for(lambda: status_of(folder)["round"] >= target_round, process)
    if moment == "save":
        wait_for(lambda: is_saving(folder), process)
    else:
        time.sleep(rng.uniform(0, 0.05))
    ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    for pid in (*map(int, ranks), process.pid):
        os.kill(pid, signal.SIGKILL)
    process.wait()


def outcome(folder: Path) -> tuple[list[dict[str, str]], dict[str, torch.Tensor]]:
    with (folder / "metrics.csv").open() as file:
        rows = [row | {"seconds": ""} for row in csv.DictReader(file)]
    files = ("model.safetensors", "best.safetensors")
    return rows, {f"{file}/{name}": tensor for file in files for name, tensor in load_file(folder / file).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parse(parser, kills=1)

    os.environ |= {"NPROC_PER_NODE": str(options.ranks), "OMP_NUM_THREADS": "1"}
    program = "fedminimax.cli.launch" if options.ranks > 1 else "fedminimax"
    rounds = ROUNDS_PER_KILL * options.kills
    command = [sys.executable, "-m", program, *FLAGS.split(), "--rounds", str(rounds + 30), "--out"]
    rng, inside_saves = random.Random(options.seed), 0
    with tempfile.TemporaryDirectory() as temporary:
        killed, unbroken = Path(temporary, "killed"), Path(temporary, "unbroken")
        for kill, round in enumerate(sorted(rng.sample(range(3, rounds), options.kills))):
            moment = ("anywhere", "save", "start-up")[kill % 3]
            kill_once([*command, str(killed)], killed, moment, round, rng)
            inside_saves += is_saving(killed)
        for folder in (killed, unbroken):
            subprocess.run([*command, str(folder)], stdout=subprocess.DEVNULL, check=True)
        (rows, weights), (expected_rows, expected_weights) = outcome(killed), outcome(unbroken)
    if rows != expected_rows:
        raise SystemExit("the metrics differ from the unbroken run's")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    print(
        f"{options.kills} kills, at least {inside_saves} inside a save: the same models and {len(rows)} rows of metrics"
    )


if __name__ == "__main__":
    main()
