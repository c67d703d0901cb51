"""How time and memory grow with the clients, the cohort, the rounds and the ranks."""

import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed.cases import EIGHT_RANKS, ONE_THREAD, TABLE
from benchmarks.speed.racing import Line
from benchmarks.speed.teams import Team

# Every client draws from all the rows, so the data is the same for any number of clients.
BASE = {**TABLE, "partition": "shared", "clients": 1000, "device": "cpu"}
GROWN = {
    "100,000 clients / 1,000": ({"clients": 100_000}, 1, 1.2),
    "1,000,000 clients / 1,000": ({"clients": 1_000_000}, 1, 1.2),
    "1,000 a round / 100": ({"clients_per_round": 1000}, 1, 10),
    "100 rounds / 10": ({}, 10, 10),
}
SMALL_CLIENTS = {"dataset": "small-table.npz", "model_args": {"hidden": 64}, "batch_size": 32, "device": "cpu"}
SMALL_CLIENTS |= {"clients": 1000, "clients_per_round": 100}
# The settings of the unequal clients, and of the equal ones.
UNEQUAL_STEPS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "12 steps": ({}, {}),
    "2 to 20 steps": ({"local_steps": "2:20"}, {"local_steps": 11}),
    "one epoch": ({"local_epochs": 1}, {"local_epochs": 1}),
    "five epochs": ({"local_epochs": 5}, {"local_epochs": 5}),
}
FROZEN = "--dataset scans.npz --model timm/resnet18 --freeze backbone --algorithm CODASCA --rounds 50 --device cpu "
FROZEN += "--clients 20 --clients-per-round 8 --local-steps 4 --batch-size 32 --eval-every 5"
ROUNDS = 10
FLAT = 1.2


def growth(folder: Path, repeats: int) -> list[Line]:
    lines = []
    for name, (change, longer, target) in GROWN.items():
        with ExitStack() as stack:
            teams = [stack.enter_context(closing(Team(ONE_THREAD, folder))) for _ in range(2)]
            for team, settings in zip(teams, (BASE | change, BASE), strict=True):
                team.ask("start", "ours", settings)
                team.ask("play", 1)
            counts = list(zip(teams, (longer * ROUNDS, ROUNDS), strict=True))
            times = [[rounds * team.ask("play", rounds)[0] for team, rounds in counts] for _ in range(repeats)]
            memory = [team.ask("memory")[0] for team in teams]
        values = " / ".join(f"{1000 * statistics.median(column):,.0f}" for column in zip(*times, strict=True))
        lines.append(Line(f"Time, {name}", "", f"{values} ms", [grown / base for grown, base in times], target, True))
        lines.append(Line(f"Memory, {name}", "", _megabytes(*memory), [memory[0] / memory[1]], FLAT, True))
    return lines


def unequal_clients(folder: Path, repeats: int) -> Iterator[Line]:
    with closing(Team(ONE_THREAD, folder)) as unequal, closing(Team(ONE_THREAD, folder)) as equal:
        for algorithm, (steps, (own, usual)) in itertools.product(("CDMA_ONE", "CODASCA"), UNEQUAL_STEPS.items()):
            for team, settings in ((unequal, own | {"partition": "quantity"}), (equal, usual | {"partition": "iid"})):
                team.ask("start", "ours", SMALL_CLIENTS | settings | {"algorithm": algorithm})
                team.ask("play", 2)
            times = [[team.ask("play", ROUNDS)[0] for team in (unequal, equal)] for _ in range(repeats)]
            values = " / ".join(f"{1000 * statistics.median(column):,.0f}" for column in zip(*times, strict=True))
            name = f"{algorithm}, 100 of 1,000 clients of about 32 rows, {steps}"
            if not own:
                yield Line(name, "unequal / equal sizes", f"{values} ms", [a / b for a, b in times], 1.3, True)
                continue
            work = unequal.ask("gradients")[0] / equal.ask("gradients")[0]
            ratios, values = [a / b / work for a, b in times], f"{values} ms, for {work:.2f} of the gradients"
            yield Line(name, "unequal / equal, for each sample's gradient", values, ratios, 1.5, True)


def frozen_backbone(folder: Path) -> Line:
    """Whole runs, since the first rounds pay for the others. Speed does not depend on the weights, which are random."""
    rng = np.random.default_rng(0)
    np.savez(folder / "scans.npz", x=rng.integers(256, size=(5000, 3, 64, 64), dtype=np.uint8), y=np.arange(5000) % 2)
    seconds = []
    for fuse in ("false", "true"):
        words = f"{FROZEN} --fuse {fuse} --out frozen-{fuse}".split()
        subprocess.run([sys.executable, "-m", "fedminimax", *words], capture_output=True, check=True, cwd=folder)
        spent = json.loads((folder / f"frozen-{fuse}/status.json").read_text())["seconds"]
        seconds.append(spent["training"] + spent["evaluation"])
    name = "CODASCA, ResNet-18 with `--freeze backbone`, 50 rounds on 4,000 images of 64×64"
    return Line(
        name, "`--fuse false` / fedminimax", "{:.0f} / {:.0f} s".format(*seconds), [seconds[0] / seconds[1]], 10, False
    )


def dataset_copies(folder: Path) -> Line:
    rows = np.random.default_rng(0).standard_normal((1_000_000, 48), dtype=np.float32)
    used = []
    for count in (10_000, len(rows)):
        np.savez(folder / "rows.npz", x=rows[:count], y=rows[:count, 0] > 0)
        with closing(Team(EIGHT_RANKS, folder)) as team:
            team.ask("start", "ours", BASE | {"dataset": "rows.npz", "partition": "iid"})
            team.ask("play", 20)
            used.append(sum(team.ask("memory")))
    added = (used[1] - used[0], rows[10_000:].nbytes)
    return Line(
        "Copies of the dataset on 8 ranks",
        "added memory / added data",
        _megabytes(*added),
        [added[0] / added[1]],
        1.5,
        True,
    )


def command_times(repeats: int) -> list[Line]:
    def seconds(words: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fedminimax", *words.split()], capture_output=True)
        return time.perf_counter() - start

    commands = ("--help", "list", "--rouds 5")
    return [
        Line(f"`fedminimax {words}`", "", "seconds", [seconds(words) for _ in range(repeats)], 0.5, True)
        for words in commands
    ]


def _megabytes(*sizes: Any) -> str:
    return " / ".join(f"{size / 1e6:,.0f}" for size in sizes) + " MB"
