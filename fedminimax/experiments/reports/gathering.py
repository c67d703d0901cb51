"""From folders to panels. A panel is one task on one dataset, and each of its lines is one contender.

A sweep says how its runs belong together, and other runs show it by their settings.
"""

import json
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import InputError, suggestion
from fedminimax.experiments.directions import direction_of, undeclared
from fedminimax.experiments.sweeps.trials import MANIFEST, Trial, read_manifest, short, spelled
from fedminimax.runs.storage.logged import Run
from fedminimax.runs.storage.resume import is_private_part, status_of

DEEPEST = 3
MOST_SETTINGS_IN_A_LABEL = 3
# Runs that differ only in these are repeats of one line.
REPEATS = ("seed", "partition_seed", "fold")
UNNAMED = re.compile(r"\d{8}-\d{6}-")
WITH_A_FLAG = "Give --direction min or --direction max."


@dataclass(frozen=True)
class Candidate:
    """One choice of the tuned settings, with a run for each seed."""

    tuned: dict[str, Any]
    runs: list[Run] = field(default_factory=list)

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.has_finished]

    def count(self, condition: str) -> int:
        return sum(run.condition == condition for run in self.runs)

    def mean(self, column: str) -> float:
        return statistics.fmean([run.final(column) for run in self.finished] or [math.nan])

    def validation(self, metric: str) -> float:
        return self.mean(self.finished[0].judging_column(metric)) if self.finished else math.nan


@dataclass
class Line:
    label: str
    # The settings in which it differs from its neighbours, its algorithm among them.
    compared: dict[str, Any]
    candidates: list[Candidate]
    # Which sweep and group it comes from.
    origin: tuple[str, int] = ("", 0)

    @property
    def runs(self) -> list[Run]:
        return [run for candidate in self.candidates for run in candidate.runs]

    def count(self, condition: str) -> int:
        return sum(candidate.count(condition) for candidate in self.candidates)

    @property
    def axes(self) -> dict[str, list[Any]]:
        """The tuned settings that take several values."""
        return varying([candidate.tuned for candidate in self.candidates])


@dataclass
class Panel:
    title: str
    metric: str
    target: float | None
    lines: list[Line]
    # "min" or "max". Without either, the lines are drawn and not ranked.
    direction: str = ""
    # Whether the user has chosen the order of its lines.
    is_ordered: bool = False
    # The column that its table counts.
    counted_bytes: str = "bytes"

    @property
    def higher_is_better(self) -> bool:
        return self.direction == "max"

    def settle_direction(self, given: str) -> None:
        self.direction = direction_of(self.metric, (run for line in self.lines for run in line.runs), given)
        tuned = (candidate for line in self.lines if line.axes for candidate in line.candidates)
        if not self.direction and any(not math.isnan(candidate.validation(self.metric)) for candidate in tuned):
            raise undeclared(self.metric, WITH_A_FLAG)

    def merit(self, value: float) -> float:
        """Higher is better, and an undefined value is worst."""
        return -math.inf if math.isnan(value) else value if self.higher_is_better else -value

    def differences(self) -> dict[str, list[Any]]:
        """Each setting that is not the same in all the lines, with each line's value, or None where it is not used."""
        runs = [next((run for run in self.chosen(line).runs if run.settings), None) for line in self.lines]
        settings = [_computed(run) if run else {} for run in runs]
        names = [name for name in SETTINGS if any(name in own for own in settings)]
        differing = varying([{name: own.get(name) for name in names} for own in settings if own])
        return {name: [own.get(name) for own in settings] for name in differing}

    def chosen(self, line: Line) -> Candidate:
        """The best mean on the validation rows. Settings that finish on every seed come before those that do not."""

        def rank(candidate: Candidate) -> tuple[int, int, float]:
            return len(candidate.finished), -candidate.count("collapsed"), self.merit(candidate.validation(self.metric))

        return max(line.candidates, key=rank)


def varying(settings: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The keys that take several values, each with those values. Numbers are in order."""
    axes = {}
    for key in dict.fromkeys(key for each in settings for key in each):
        choices = list({repr(each[key]): each[key] for each in settings if key in each}.values())
        if len(choices) > 1:
            axes[key] = sorted(choices) if are_numbers(choices) else choices
    return axes


def are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)


class Found(NamedTuple):
    line: Line
    task: str
    dataset: str
    metric: str = ""
    target: float | None = None
    direction: str = ""


def gather(folders: Sequence[Path], metric: str = "", direction: str = "") -> list[Panel]:
    sources = dict.fromkeys(source.resolve() for folder in folders for source in _sources(folder))
    sweeps = [folder for folder in sources if (folder / MANIFEST).exists()]
    found = [each for sweep in sweeps for each in _sweep_lines(sweep)]
    found += _loose_lines([Run.read(folder) for folder in sources if folder not in sweeps])
    by_panel = defaultdict(list)
    for each in found:
        by_panel[each.task, each.dataset].append(each)
    panels = [panel for place, members in by_panel.items() if (panel := _panel(*place, members, metric))]
    if not panels:
        raise InputError("none of these runs has logged a round yet. Train them first.")
    if metric and all(panel.metric != metric for panel in panels):
        known = list(dict.fromkeys(name for each in found for run in each.line.runs for name in run.metrics))
        raise InputError(f"no run has the metric {metric!r}.{suggestion(metric, known)} They have: {', '.join(known)}.")
    for panel in panels_of(metric, panels, "--direction") if direction else ():
        panel.direction = direction
    for panel in panels:
        panel.settle_direction(panel.direction)
    return panels


def panels_of(metric: str, panels: Sequence[Panel], flag: str) -> list[Panel]:
    """Return the panels that a flag about --metric applies to."""
    metrics = dict.fromkeys(panel.metric for panel in panels)
    if len(metrics) > 1 and not metric:
        raise InputError(f"{flag} could be of {' or '.join(metrics)}. Say which with --metric.")
    return [panel for panel in panels if metric in ("", panel.metric)]


def _sources(folder: Path) -> list[Path]:
    def search(place: Path, depth: int) -> Iterator[Path]:
        if (place / MANIFEST).exists() or (status_of(place) and (place / "metrics.csv").exists()):
            yield place
        elif depth:
            for part in sorted(part for part in place.glob("[!.]*") if part.is_dir() and not is_private_part(part)):
                yield from search(part, depth - 1)

    if not folder.exists():
        hint = suggestion(folder.name, [path.name for path in folder.parent.glob("*")]) or " Check the path."
        raise InputError(f"{folder} does not exist.{hint}")
    if not (sources := list(search(folder, DEEPEST))):
        raise InputError(f"{folder} holds no run. Give the folder of a run or a sweep, or one that holds some.")
    return sources


def _sweep_lines(folder: Path) -> Iterator[Found]:
    by_line: dict[str, list[Trial]] = defaultdict(list)
    for trial in read_manifest(folder):
        by_line[json.dumps([trial.group, trial.compared])].append(trial)
    for trials in by_line.values():
        first, candidates = trials[0], dict[str, Candidate]()
        for trial in trials:
            candidate = candidates.setdefault(json.dumps(trial.tuned), Candidate(trial.tuned))
            candidate.runs.append(Run.read(folder / Path(trial.folder).name, trial.rounds))
        compared = {key: value for key, value in first.compared.items() if key not in ("task", "dataset")}
        label = spelled(compared if first.name else {"algorithm": first.algorithm} | compared)
        line = Line(
            label=", ".join(filter(None, [first.name, label])),
            compared={"algorithm": first.algorithm} | compared,
            candidates=list(candidates.values()),
            origin=(str(folder), first.group),
        )
        yield Found(line, first.task, first.dataset, first.metric, first.target, first.direction)


def _loose_lines(runs: list[Run]) -> Iterator[Found]:
    alike: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        alike[json.dumps(_computed(run), sort_keys=True)].append(run)
    for repeats in alike.values():
        settings = repeats[0].settings
        # The same seed again is no repeat that a band could be drawn over.
        seeds = {tuple(run.settings.get(key) for key in REPEATS) for run in repeats}
        for group in [repeats] if len(seeds) == len(repeats) else [[run] for run in repeats]:
            label, name = short(settings.get("algorithm", "")), group[0].folder.name
            if len(group) == 1 and not UNNAMED.match(name):
                label = name if label.lower() in name.lower() else f"{name} ({label})"
            line = Line(label, {"algorithm": settings.get("algorithm", "")}, [Candidate({}, group)])
            yield Found(line, settings.get("task", ""), settings.get("dataset", ""))


def _computed(run: Run) -> dict[str, Any]:
    """What decides a run's results, but for its seeds: its settings, and the version of any code of the user's."""
    counts = (name for name in run.settings if SETTINGS[name].fixed or Role.DECIDES in SETTINGS[name].roles)
    return {name: run.settings[name] for name in counts if name not in REPEATS} | {"code": run.status["code"]}


def _panel(task: str, dataset: str, members: list[Found], metric: str) -> Panel | None:
    lines = [each.line for each in members]
    if not (begun := next((run for line in lines for run in line.runs if run.columns), None)):
        return None
    _tell_apart(lines)
    own = next(filter(None, (each.metric for each in members)), begun.main_metric)
    is_logged = any(metric in run.metrics for line in lines for run in line.runs)
    if not is_logged and own not in begun.metrics:
        raise InputError(f"the sweep's metric is {own!r}, and its runs have: {', '.join(begun.metrics)}. Change it.")
    target = next((each.target for each in members if each.target is not None), None)
    title = " on ".join(filter(None, map(short, (task, dataset))))
    shown = metric if is_logged else own
    directions = (each.direction for each in members if (each.metric or begun.main_metric) == shown)
    return Panel(title, shown, target if shown == own else None, lines, next(filter(None, directions), ""))


def _tell_apart(lines: list[Line]) -> None:
    """Lines with one label get the settings in which they differ, or failing that a number."""
    for label in [label for label, count in Counter(line.label for line in lines).items() if count > 1]:
        twins = [line for line in lines if line.label == label]
        settings = [next((_computed(run) for run in line.runs if run.settings), {}) for line in twins]
        names = dict.fromkeys(key for own in settings for key in own if not any(key in line.axes for line in twins))
        keys = list(varying([{key: own.get(key) for key in names} for own in settings]))[:MOST_SETTINGS_IN_A_LABEL]
        for line, own in zip(twins, settings, strict=True):
            shown = {key: own[key] for key in keys if key in own}
            line.label, line.compared = ", ".join(filter(None, [label, spelled(shown)])), line.compared | shown
    counts, seen = Counter(line.label for line in lines), Counter[str]()
    for line in lines:
        if counts[line.label] > 1:
            seen[line.label] += 1
            line.label += f" ({seen[line.label]})"
