"""Defaults that depend on other settings. Each kind of part has its own in a file of `defaults/`.

A recipe's place in its file means nothing. A later layer wins over an earlier one, and within a layer a recipe with
more conditions wins over one with fewer. A recipe's conditions see what the recipes that it wins over have set.
"""

import functools
import itertools
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Self

from fedminimax.config.catalog import ALGORITHMS, TASKS, is_hub_name
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.values import AUTO

LAYERS = ("published", "implied", "data", "tasks", "models", "algorithms", "overrides", "papers")


@dataclass(frozen=True)
class Recipe:
    name: str
    layer: str
    summary: str
    # The recipe applies if each setting or fact that is named here has one of the listed values. See `facts_of`.
    when: dict[str, list[Any]]
    settings: dict[str, Any]
    # More settings, each for one algorithm.
    by_algorithm: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, name: str, layer: str, table: dict[str, Any]) -> Self:
        """Read a recipe's table. Algorithms that share a line of its `for` have their names in one key."""
        lines = table.pop("for", {}).items()
        by_algorithm = {algorithm: settings for names, settings in lines for algorithm in names.split()}
        return cls(name, layer, table.pop("summary"), table.pop("when"), table, by_algorithm)

    @property
    def rank(self) -> tuple[int, int]:
        return LAYERS.index(self.layer), len(self.when)

    def settings_under(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        if not all(facts[name] in accepted for name, accepted in self.when.items()):
            return {}
        return self.settings | self.by_algorithm.get(facts["algorithm"], {})


@functools.cache
def all_recipes() -> list[Recipe]:
    """Return the recipes from the lowest rank to the highest."""
    found = []
    for layer in LAYERS:
        text = (resources.files(__package__) / "defaults" / f"{layer}.toml").read_text(encoding="utf-8")
        found += [Recipe.read(name, layer, table) for name, table in tomllib.loads(text).items()]
    return sorted(found, key=lambda recipe: (recipe.rank, recipe.name))


def settings_for(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the recipes set for a run with these given settings."""
    settings: dict[str, Any] = {}
    kind = functools.cache(kind_of)  # It reads the start of a file.
    for _, equals in itertools.groupby(all_recipes(), lambda recipe: recipe.rank):
        so_far = {**defaults, **settings, **given}
        facts = so_far | facts_of(so_far, kind(so_far["dataset"]))
        for recipe in equals:
            settings |= recipe.settings_under(facts)
    return settings


def facts_of(settings: Mapping[str, Any], kind_of_data: str) -> dict[str, Any]:
    """Return what a recipe may ask beside the settings. A subclass of a built-in part counts as that part."""
    task, algorithm = settings["task"], settings["algorithm"]
    return {
        "task": task if task in TASKS else settings["base_task"] or "own",
        "algorithm": algorithm if algorithm in ALGORITHMS else settings["base_algorithm"],
        "data": "listed images" if settings["image_column"] else kind_of_data,
        "folder": os.path.isdir(settings["dataset"]),  # noqa: PTH112 - never raises
        "asynchronous": bool(settings["max_delay"]),
        "auto": settings["primal_lr"] == AUTO,
        "timm": is_hub_name(settings["model"]),
        "trained": bool(settings["init"]),
        "published": settings["recipe"] != "tuned",
        "personalised": bool(settings["personal"]),
    }
