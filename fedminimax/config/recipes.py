"""Defaults that depend on the task, dataset and algorithm. They are kept in `recipes.toml`."""

import functools
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

from fedminimax.config.catalog import is_hub_name
from fedminimax.config.data_kinds import kind_of


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    # The recipe applies when each setting named here has one of the listed values. There are more keys: `data` is the
    # dataset's kind, `folder` whether it is one, `asynchronous` whether there is a --max-delay, `timm` whether the
    # model is timm's, and `trained` whether there is an --init.
    when: dict[str, list[Any]]
    settings: dict[str, Any]


@functools.cache
def all_recipes() -> list[Recipe]:
    tables = tomllib.loads(resources.files(__package__).joinpath("recipes.toml").read_text(encoding="utf-8"))
    return [Recipe(name, table.pop("summary"), table.pop("when"), table) for name, table in tables.items()]


def settings_for(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What the matching recipes set, later ones winning."""
    settings: dict[str, Any] = {}
    kind = functools.cache(kind_of)
    for recipe in all_recipes():
        so_far = {**defaults, **settings, **given}
        so_far |= {"data": kind(so_far["dataset"]), "folder": os.path.isdir(so_far["dataset"])}  # noqa: PTH112
        so_far["asynchronous"] = bool(so_far["max_delay"])
        so_far |= {"timm": is_hub_name(so_far["model"]), "trained": bool(so_far["init"])}
        if so_far["image_column"]:
            so_far["data"] = "listed images"
        if all(so_far[name] in accepted for name, accepted in recipe.when.items()):
            settings |= recipe.settings
    return settings
