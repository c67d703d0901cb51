"""Defaults that depend on the task, dataset and algorithm. They are kept in the TOML files beside this one."""

import functools
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Self

from fedminimax.config.catalog import ALGORITHMS, TASKS, is_hub_name
from fedminimax.config.data_kinds import kind_of
from fedminimax.config.values import AUTO

FILES = ("recipes.toml", "papers.toml")


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    # The recipe applies when each setting named here has one of the listed values. There are more keys: `data` is the
    # dataset's kind, `folder` whether it is one, `asynchronous` whether there is a --max-delay, `timm` whether the
    # model is timm's, `trained` whether there is an --init, `published` whether --recipe names a publication,
    # `own_task` whether the task is a user's that extends no built-in one, `auto` whether the primal rate is automatic,
    # and `personalised` whether there are --personal layers. A subclass of a built-in part counts as that part.
    when: dict[str, list[Any]]
    settings: dict[str, Any]
    # More settings, each for one algorithm.
    by_algorithm: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, name: str, table: dict[str, Any]) -> Self:
        """Algorithms that share a line of `for` have their names in one key."""
        lines = table.pop("for", {}).items()
        by_algorithm = {algorithm: settings for names, settings in lines for algorithm in names.split()}
        return cls(name, table.pop("summary"), table.pop("when"), table, by_algorithm)


@functools.cache
def all_recipes() -> list[Recipe]:
    texts = (resources.files(__package__).joinpath(name).read_text(encoding="utf-8") for name in FILES)
    return [Recipe.read(name, table) for text in texts for name, table in tomllib.loads(text).items()]


def settings_for(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What the matching recipes set, later ones winning."""
    settings: dict[str, Any] = {}
    kind = functools.cache(kind_of)
    for recipe in all_recipes():
        so_far = {**defaults, **settings, **given}
        so_far |= {"data": kind(so_far["dataset"]), "folder": os.path.isdir(so_far["dataset"])}  # noqa: PTH112
        so_far |= {"asynchronous": bool(so_far["max_delay"]), "auto": so_far["primal_lr"] == AUTO}
        so_far |= {"timm": is_hub_name(so_far["model"]), "trained": bool(so_far["init"])}
        so_far |= {"published": so_far["recipe"] != "tuned", "own_task": so_far["task"] not in TASKS}
        if so_far["own_task"] and so_far["base_task"]:
            so_far |= {"task": so_far["base_task"], "own_task": False}
        if so_far["algorithm"] not in ALGORITHMS and so_far["base_algorithm"]:
            so_far["algorithm"] = so_far["base_algorithm"]
        so_far["personalised"] = bool(so_far["personal"])
        if so_far["image_column"]:
            so_far["data"] = "listed images"
        if all(so_far[name] in accepted for name, accepted in recipe.when.items()):
            settings |= recipe.settings | recipe.by_algorithm.get(so_far["algorithm"], {})
    return settings
