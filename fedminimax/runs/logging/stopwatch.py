"""Time spent in each phase of a run."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("setup", "training", "evaluation", "logging", "checkpoints"), 0.0)

    def add(self, earlier: Mapping[str, float]) -> None:
        self.seconds = {phase: seconds + earlier.get(phase, 0) for phase, seconds in self.seconds.items()}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[phase] += time.perf_counter() - start
