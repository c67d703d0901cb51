"""What a run shows while it trains: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm


class Progress:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._start = time.perf_counter()
        layout = "{percentage:3.0f}%|{bar}| round {n}/{total}, {remaining} left{postfix}"
        self._bar = tqdm(total=rounds, file=sys.stdout, disable=None, bar_format=layout, dynamic_ncols=True)

    def advance(self) -> None:
        self._bar.update()

    def say(self, line: str) -> None:
        self._bar.write(line, file=sys.stdout)

    def show(self, round: int, metrics: Mapping[str, float]) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(figures(metrics))
            return
        elapsed = time.perf_counter() - self._start
        left = f"  {tqdm.format_interval(elapsed * (self._rounds - round) / round)} left" if round else ""
        print(f"round {round:>{len(str(self._rounds))}}/{self._rounds}  {figures(metrics)}{left}", flush=True)

    def close(self) -> None:
        self._bar.close()


def warn(message: str) -> None:
    tqdm.write(f"warning: {message}", file=sys.stderr)


def figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:{'d' if isinstance(value, int) else '#.4g'}}" for name, value in metrics.items())
