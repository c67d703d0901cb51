"""Seconds a round, against a plain PyTorch loop doing the same work: python -m benchmarks.round_speed"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.plain_loop import PlainLoop
from fedminimax import Config
from fedminimax.assembly import assemble
from fedminimax.communication import SingleProcess

CHECKED_ROUNDS = 3


class Ours:
    def __init__(self, config: Config) -> None:
        self.parts = assemble(config, SingleProcess(torch.device("cpu")))
        self.state = self.parts.algorithm.start(self.parts.server.game.read()[0])

    def play_round(self) -> None:
        self.state = self.parts.algorithm.round(self.state, self.parts.server)
        self.parts.server.end_round()


def seconds_a_round(play_round: Callable[[], None], rounds: int) -> float:
    start = time.perf_counter()
    for _ in range(rounds):
        play_round()
    return (time.perf_counter() - start) / rounds


def compare(name: str, config: Config, rounds: int, repeats: int) -> str:
    ours = Ours(config)
    plain = PlainLoop(ours.parts)
    for side in (ours, plain):
        seconds_a_round(side.play_round, CHECKED_ROUNDS)
    gap = ((ours.state.z - plain.flat()).norm() / plain.flat().norm()).item()
    if gap > 1e-4:
        raise SystemExit(f"{name}: the two sides differ by {gap:.1e}, so they did not do the same work")
    # The sides take turns on the same rounds, so that both see the same cohorts and the same machine load.
    pairs = [[seconds_a_round(side.play_round, rounds) for side in (ours, plain)] for _ in range(repeats)]
    ratios = [theirs / mine for mine, theirs in pairs]
    mine, theirs = (1000 * statistics.median(column) for column in zip(*pairs, strict=True))
    speed_up = f"{statistics.median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f})"
    return f"| {name} | {config.algorithm} | {theirs:.0f} | {mine:.1f} | {speed_up} |"


def synthetic_table(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(75_000, 48)).astype(np.float32)
    np.savez(folder / "table.npz", x=x, y=x[:, 0] * x[:, 1] > 1)
    return folder / "table.npz"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="rounds in each timing")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    with tempfile.TemporaryDirectory() as folder:
        table = {"dataset": synthetic_table(Path(folder)), "model_args": {"hidden": 64}, "clients": 500}
        cases: dict[str, dict[str, Any]] = {
            "LeNet, Fashion-MNIST, 8 a round, drop 0.5": {"dataset": "fashion-mnist"},
            "48-64-2 MLP, synthetic rows, 64 a round": {**table, "clients_per_round": 64},
        }
        print(f"torch {torch.__version__}, {options.threads} threads\n")
        print("| Setting | Algorithm | Plain loop, ms | fedminimax, ms | Speed-up: median (range) |")
        print("|---|---|---|---|---|")
        for name, settings in cases.items():
            for algorithm in ("CODASCA", "CDMA_ONE"):
                config = Config(algorithm=algorithm, prox=0, **settings)
                print(compare(name, config, options.rounds, options.repeats), flush=True)


if __name__ == "__main__":
    main()
