"""Timing a case. The contenders take turns on the same rounds, so that all see the same cohorts and machine load."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import load_file

from benchmarks.speed.cases import Case, Ratio
from benchmarks.speed.teams import Side, Team

# Of the first round's move. Rounding differs, and a ReLU that flips magnifies it: to 3% in DenseNet-121.
SAME_WORK = 0.05
SAME_QUALITY, SAME_NOISY_QUALITY = 0.03, 0.1


class Line(NamedTuple):
    """A row of the table."""

    case: str
    compared: str
    values: str
    ratios: list[float]
    target: float
    at_most: bool

    @property
    def met(self) -> bool:
        median = statistics.median(self.ratios)
        return median <= self.target if self.at_most else median >= self.target


def race(case: Case, team_of: Callable[[Side], Team], folder: Path, repeats: int, device: str) -> list[Line]:
    teams = {side: team_of(side) for ratio in case.ratios for side in (*ratio.slow, *ratio.fast)}
    moves = {}
    for side, team in teams.items():
        team.ask("start", side.kind, side.settings_for({**case.settings, "device": device}))
        team.ask("play", 1)
        if not case.is_noisy and team.ask("save_move", str(folder / "move"))[0]:
            moves[side] = load_file(folder / "move")["move"]
        if case.warm_up:
            team.ask("play", case.warm_up)
    first = next(iter(moves.values()), None)
    for side, move in moves.items():
        if not (gap := (((move - first) ** 2).sum() / (first**2).sum()) ** 0.5) < SAME_WORK:
            raise SystemExit(f"{case.name}: {side} is {gap:.1e} of a round's move away, so it did other work")

    times: dict[Side, list[float]] = {side: [] for side in teams}
    for _ in range(repeats):
        for side, team in teams.items():
            times[side].append(max(team.ask("play", case.rounds)))
    reached = [quality for team in teams.values() if (quality := team.ask("quality")[0]) is not None]
    if reached and max(reached) - min(reached) > (SAME_NOISY_QUALITY if case.is_noisy else SAME_QUALITY):
        raise SystemExit(f"{case.name}: the contenders end at unlike quality: {reached}")
    return [_line(case, ratio, times) for ratio in case.ratios]


def _line(case: Case, ratio: Ratio, times: dict[Side, list[float]]) -> Line:
    medians = {side: statistics.median(seconds) for side, seconds in times.items()}
    slow, fast = (min(sides, key=medians.__getitem__) for sides in (ratio.slow, ratio.fast))
    values = " / ".join(f"{1000 * medians[side]:,.{int(medians[side] < 0.1)}f}" for side in (slow, fast)) + " ms"
    ratios = [theirs / mine for theirs, mine in zip(times[slow], times[fast], strict=True)]
    return Line(case.name, f"{slow} / {fast}", values, ratios, ratio.target, ratio.at_most)
