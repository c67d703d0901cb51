"""A sweep file as grids: one for each [[group]], or one for the whole file."""

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from fedminimax.config import migrations, stored, values
from fedminimax.config.catalog import normalised
from fedminimax.config.declaration import read_named
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS, with_role
from fedminimax.errors import InputError, suggestion
from fedminimax.experiments.directions import DIRECTION

MOST_RUNS = 20_000
KEYS = ("name", "seeds", "metric", "direction", "target", "compare", "tune")

# A key is a setting's name, or one entry of a setting such as model_args.hidden.
Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Grid:
    name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    # Each combination of these is a line of the report.
    compare: Axes = field(default_factory=dict)
    # Of these combinations, validation picks one for each line.
    tune: Axes = field(default_factory=dict)
    seeds: tuple[int, ...] = (0,)
    metric: str = ""
    direction: str = ""
    target: float | None = None

    def __len__(self) -> int:
        return min(MOST_RUNS + 1, len(self.seeds) * math.prod(map(len, (self.compare | self.tune).values())))

    def under(self, table: Mapping[str, Any]) -> Self:
        """This grid with a table laid over it. What the table says of a setting replaces all that was said before."""
        table = _normalised(table)
        if isinstance(table.get("seed"), list) or isinstance(table.get("seeds"), int):
            raise InputError("several seeds are a list of their numbers. Write seeds = [0, 1, 2], or seed = 3 for one.")
        settings = {key: _value(key, value) for key, value in _entries(table, leaving=KEYS).items()}
        compare, tune = (_axes(name, table.get(name, {})) for name in ("compare", "tune"))
        said = [*settings, *compare, *tune]
        for key in said:
            if said.count(key) > 1:
                raise InputError(f"{key} is given twice. Keep one of: a single value, [compare], or [tune].")
        if "seed" in settings and "seeds" in table:
            raise InputError("seed and seeds are both given. Keep seeds.")
        seeds = table.get("seeds", settings.pop("seed", self.seeds))
        metric = read_named("metric", values.optional_text, table.get("metric", self.metric))
        # A direction that was given for one metric says nothing of another.
        direction = self.direction if self.metric in ("", metric) else ""

        def unsaid(earlier: dict[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in earlier.items() if key not in said}

        return type(self)(
            name=read_named("name", values.optional_text, table.get("name", self.name)),
            settings=unsaid(self.settings) | settings,
            compare=unsaid(self.compare) | compare,
            tune=unsaid(self.tune) | tune,
            seeds=tuple(_distinct("seeds", list(read_named("seeds", values.several(SETTINGS["seed"].reader), seeds)))),
            metric=metric,
            direction=read_named("direction", DIRECTION, table.get("direction", direction)),
            target=read_named("target", values.number(-1e30), table["target"]) if "target" in table else self.target,
        )


def read(source: Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> tuple[list[Grid], str]:
    """The grids of a file or of its like, and its `out` if it has one. `overrides` win over all of it."""
    path, table = (source, stored.parse(source)) if isinstance(source, Path) else (Path("the grid"), _as_read(source))
    if not table:
        raise InputError(f"{path} is empty. Give it values to try, as in compare.primal_lr = [0.1, 0.3].")
    table = migrations.SWEEP_FILE.read(table, path)
    try:
        table = _normalised(table)
        out, groups = read_named("out", values.optional_text, table.pop("out", "")), table.pop("group", [{}])
        if not (groups and isinstance(groups, list) and all(isinstance(group, dict) for group in groups)):
            raise InputError("start each group with [[group]], in double brackets.")
        common = Grid().under(table)
        grids = [common.under(group) for group in groups]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    grids = [grid.under(overrides) for grid in grids]
    if sum(map(len, grids)) > MOST_RUNS:
        raise InputError(f"{path} asks for more than {MOST_RUNS:,} runs. Give fewer values, or split it.")
    return grids, out


def _as_read(value: Any) -> Any:
    """As a file would give it."""
    if isinstance(value, Mapping):
        return {str(key): _as_read(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_as_read, value))
    if isinstance(value, str | os.PathLike | numbers.Real):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    raise InputError(
        f"the grid holds a {type(value).__name__}, and each run is a process of its own. Name code as file.py:name, "
        "and data by a file or by a function that returns it."
    )


def _axes(title: str, table: Any) -> Axes:
    if not isinstance(table, dict):
        raise InputError(f"{title} must be a table. Write [{title}], and under it lines such as prox = [0, 0.1].")
    table = _normalised(table)
    for key in table:
        if key in (*KEYS, "seed"):
            raise InputError(
                f"[{title}] cannot hold {key}. Put {'seeds = [0, 1, 2]' if 'seed' in key else 'it'} above."
            )
    axes = {}
    for key, choices in _entries(table).items():
        if not isinstance(choices, list):
            raise InputError(f"[{title}] {key} must be a list. Write [{choices!r}], or move the line above [{title}].")
        if title == "tune" and key in with_role(Role.NEVER_TUNED | Role.YARDSTICK):
            raise InputError(f"validation cannot choose {key}, which changes what is measured. Move it to [compare].")
        axes[key] = _distinct(key, [_value(key, choice) for choice in choices])
    return axes


def _entries(table: Mapping[str, Any], leaving: tuple[str, ...] = ()) -> dict[str, Any]:
    """The table's settings, with those that are tables themselves taken apart."""
    entries: dict[str, Any] = {}
    for name, value in table.items():
        if name in leaving:
            continue
        if name in ("out", "overwrite"):
            raise InputError(f"a sweep manages its runs' folders, and takes no {name} here. Remove it.")
        if name not in SETTINGS:
            hint = suggestion(name, [*SETTINGS, *KEYS, "group"]) or " `fedminimax --help` lists the settings."
            hint += f" A setting of your own algorithm is algorithm_args.{name}."
            is_table = isinstance(value, dict)
            raise InputError(f"unknown key {name!r}.{' Lists go under [compare] or [tune].' if is_table else hint}")
        if SETTINGS[name].reader is values.keywords and not isinstance(value, list):
            entries |= {f"{name}.{key}": item for key, item in read_named(name, values.keywords, value).items()}
        elif SETTINGS[name].reader is values.keywords:
            raise InputError(f"{name} takes a list for each of its entries, as in {name}.hidden = [32, 64].")
        else:
            entries[name] = value
    return entries


def _value(key: str, value: Any) -> Any:
    if key not in SETTINGS:
        return value
    try:
        read = SETTINGS[key].reader(value)
    except InputError as error:
        hint = " To try several, put the list under [compare] or [tune]." if isinstance(value, list) else ""
        raise InputError(f"{key}: {error}{hint}") from None
    return list(read) if isinstance(read, tuple) else read


def _distinct(key: str, choices: list[Any]) -> list[Any]:
    if not choices:
        raise InputError(f"{key} is an empty list. Give it a value, or remove it.")
    if len(set(map(repr, choices))) < len(choices):
        raise InputError(f"{key} lists a value twice. Remove one.")
    return choices


def _normalised(table: Mapping[str, Any]) -> dict[str, Any]:
    if len(result := {normalised(key): value for key, value in table.items()}) < len(table):
        raise InputError("a key is given twice, in two spellings. Remove one.")
    return result
