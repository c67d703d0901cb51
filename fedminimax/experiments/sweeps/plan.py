"""From a sweep's grids to its trials. Whatever the settings alone can show to be wrong is refused here."""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedminimax.algorithms import Algorithm
from fedminimax.config import Config
from fedminimax.config.catalog import ALGORITHMS, TASKS
from fedminimax.config.code_digests import digest_of, is_own
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, check_honoured, with_role
from fedminimax.config.user_code import load, load_class
from fedminimax.data.images.files import files_below
from fedminimax.errors import InputError
from fedminimax.experiments.sweeps.earlier_formats import implied_by_format
from fedminimax.experiments.sweeps.grids import Axes, Grid
from fedminimax.experiments.sweeps.trials import Trial, format_of, spelled
from fedminimax.tasks import Task
from fedminimax.training.build import build_algorithm, with_own_defaults

VALIDATION_SHARE = 0.1
# A run's charts would take longer than a small run does, and the report has its own.
DEFAULTS = {"charts": False}
LONGEST_NAME = 120
SOURCES = with_role(Role.CODE | Role.ROWS)


class Plan:
    def __init__(self, grids: Sequence[Grid], folder: Path) -> None:
        self.folder = folder
        self.trials: list[Trial] = []
        # What `Config` takes for each run, by the name of its folder.
        self.settings: dict[str, dict[str, Any]] = {}
        self._folders = {path.name.rpartition(",")[2]: path.name for path in folder.glob("*,*")}
        self._tuned_problems = {problem for grid in grids if grid.tune for problem in _problems(grid)}
        self._used: set[str] = set()
        self._format = format_of(folder)
        self._contents = functools.cache(_contents)
        self._load, self._portable = functools.cache(load_class), functools.cache(self._portable_path)
        for number, grid in enumerate(grids):
            for compared in _combinations(grid.compare):
                self._add_line(number, grid, compared)
        self._varied_parts = [part for part in ("task", "dataset") if len({getattr(t, part) for t in self.trials}) > 1]
        asked = {key for grid in grids for key in grid.settings | grid.compare | grid.tune}
        for key in sorted(asked - self._used):
            if key.startswith("algorithm_args."):
                raise InputError(f"no algorithm of the sweep takes {key}. Check its name.")
        self.warnings = [f"{key} is ignored: no run of the sweep uses it." for key in sorted(asked - self._used)]

    def label(self, trial: Trial) -> str:
        return trial.label(self._varied_parts)

    def _add_line(self, number: int, grid: Grid, compared: dict[str, Any]) -> None:
        """A line has only the settings that its task and algorithm use, so no run is repeated under another name."""
        for tuned in _combinations(grid.tune):
            try:
                config = config_of(grid.settings | compared | tuned)
                uses = self._uses(config)
                unused = (key for key in compared | tuned if not uses(key))
                if any((compared | tuned)[key] != (grid.compare | grid.tune)[key][0] for key in unused):
                    continue
                own = [{k: v for k, v in part.items() if uses(k)} for part in (grid.settings, compared, tuned)]
                self._used.update(*own)
                self._add_seeds(number, grid, config, own[0] | self._validation(config), *own[1:])
                checked = config_of(self.settings[self.trials[-1].folder])
                check_honoured(checked)
                algorithm = self._load(ALGORITHMS, config.algorithm, Algorithm)
                build_algorithm(algorithm, with_own_defaults(checked))  # It may refuse.
            except InputError as error:
                where = ", ".join(filter(None, [grid.name, spelled(compared | tuned)]))
                raise InputError(f"for {where}: {error}" if where else str(error)) from None

    def _add_seeds(
        self,
        number: int,
        grid: Grid,
        config: Config,
        common: dict[str, Any],
        compared: dict[str, Any],
        tuned: dict[str, Any],
    ) -> None:
        if config.folds and not config.fold:
            raise InputError("each trial is one run. Add its folds to [compare], as in fold = [1, 2, 3].")
        uses = self._uses(config)
        parts = (config.task, config.dataset if uses("dataset") else "", config.algorithm)
        implied = implied_by_format(self._format, config)
        defaults = DEFAULTS | {name: value for name, value in implied.items() if uses(name)}
        for seed in grid.seeds:
            varied = compared | tuned | {"seed": seed}
            folder = self._folder_of(common, varied, config.algorithm)
            self.settings[folder] = _nested(defaults | common | varied)
            trial = Trial(
                folder,
                number,
                grid.name,
                *parts,
                compared,
                tuned,
                seed,
                config.rounds,
                grid.metric,
                grid.target,
                grid.direction,
            )
            self.trials.append(trial)

    def _uses(self, config: Config) -> Callable[[str], bool]:
        algorithm, task = self._load(ALGORITHMS, config.algorithm, Algorithm), self._load(TASKS, config.task, Task)
        used = {*algorithm.settings(), *task.settings}
        used |= {f"algorithm_args.{field.name}" for field in dataclasses.fields(algorithm)}

        def uses(key: str) -> bool:
            name = key if key.startswith("algorithm_args.") else key.partition(".")[0]
            return name in used or (name in SETTINGS and SETTINGS[name].used_by not in ("algorithm", "task"))

        return uses

    def _validation(self, config: Config) -> dict[str, float]:
        """If one line is tuned then all on its task and dataset hold rows out, so that they train on the same."""
        is_tuned = (config.task, config.dataset) in self._tuned_problems
        if not is_tuned or config.validation_share or not self._uses(config)("validation_share"):
            return {}
        if "validation_share" in config.given and not config.split_column:
            raise InputError("[tune] picks on validation rows, and validation_share is 0. Raise it, or remove it.")
        return {} if config.split_column else {"validation_share": VALIDATION_SHARE}

    def _folder_of(self, common: dict[str, Any], varied: dict[str, Any], algorithm: str) -> str:
        """A run is known by what it computes, so it is found again however the file's grids are changed around it."""
        fixed = {key: value for key, value in common.items() if _tells_apart(key)} | varied
        named = {key: self._portable(value) if isinstance(value, str) else value for key, value in fixed.items()}
        # The runs of a sweep that was stored without these contents keep their folders.
        if (mark := _mark(named)) not in self._folders:
            sources = {key: self._contents(x) for key, x in fixed.items() if key in SOURCES and isinstance(x, str)}
            mark = _mark(named | {key: contents for key, contents in sources.items() if contents})
        words = re.sub(r"[^\w=,.+-]", "", spelled({"algorithm": algorithm} | varied), flags=re.ASCII)
        return self._folders.setdefault(mark, f"{words[:LONGEST_NAME]},{mark}")

    def _portable_path(self, value: str) -> str | list[str]:
        """A project may move, but once a file of code or data has changed, its runs are others."""
        if not Path(value).is_absolute():
            return value
        relative, file = os.path.relpath(value, self.folder), Path(re.sub(r"(?<=\.py):\w+$", "", value))
        if not file.is_file():
            return relative
        return [Path(value).name, _file_digest(file)]


def config_of(entries: Mapping[str, Any]) -> Config:
    """A key may name one entry of a setting, as model_args.hidden does."""
    return Config(**_nested(entries))


def _contents(value: str) -> list[str]:
    """Of a folder of data, or of code together with what it imports."""
    if Path(value).is_absolute() and Path(value).is_dir():
        return [_mark({file.relative_to(value).as_posix(): _file_digest(file) for file in files_below(Path(value))})]
    if is_own(value) and not Path(value).exists():
        load(value)
        return [Path(value).name, digest_of(value)]
    return []


def _file_digest(file: Path) -> str:
    try:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {file} ({error.strerror}). Replace or remove it.") from None


def _mark(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def _problems(grid: Grid) -> Iterator[tuple[str, str]]:
    """The tasks and datasets of a grid's lines."""
    for compared in _combinations(grid.compare):
        settings = grid.settings | compared
        config = Config(**{key: settings[key] for key in ("task", "dataset", "recipe", "algorithm") if key in settings})
        yield config.task, config.dataset


def _tells_apart(key: str) -> bool:
    """Return whether runs that differ in this setting are different trials. More rounds carry the same one on."""
    setting = SETTINGS[key.partition(".")[0]]
    return setting.fixed or (Role.DECIDES in setting.roles and key != "rounds")


def _combinations(axes: Axes) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, choice, strict=True)) for choice in itertools.product(*axes.values()))


def _nested(entries: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in entries.items():
        name, _, entry = key.partition(".")
        settings[name] = settings.get(name, {}) | {entry: value} if entry else value
    return settings
