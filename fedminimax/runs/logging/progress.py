"""What a run shows while it trains: a bar on a terminal, plain lines anywhere else."""

import math
import sys
import time
from collections.abc import Mapping

from tqdm import tqdm


class Progress:
    def __init__(self, first: int, rounds: int, leave: bool = True) -> None:
        self._first, self._rounds = first, rounds
        self._start = time.perf_counter()
        layout = "{percentage:3.0f}%|{bar}| round {n}/{total}, {remaining} left{postfix}"
        self._bar = tqdm(
            initial=first,
            leave=leave,
            total=rounds,
            file=sys.stdout,
            disable=None,
            bar_format=layout,
            dynamic_ncols=True,
        )

    def advance(self) -> None:
        self._bar.update()

    def say(self, line: str) -> None:
        self._bar.write(line, file=sys.stdout)

    def show(self, round: int, metrics: Mapping[str, float]) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(figures(metrics))
            return
        elapsed, done = time.perf_counter() - self._start, round - self._first
        left = f"  {tqdm.format_interval(elapsed * (self._rounds - round) / done)} left" if done else ""
        print(f"round {round:>{len(str(self._rounds))}}/{self._rounds}  {figures(metrics)}{left}", flush=True)

    def close(self) -> None:
        self._bar.close()


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {_figure(value)}" for name, value in metrics.items())


def _figure(value: float) -> str:
    return "undefined" if math.isnan(value) else f"{value:{'d' if isinstance(value, int) else '#.4g'}}"
