"""The settings as flags."""

import argparse
import re
from collections.abc import Collection
from typing import Any, NoReturn

from fedminimax.cli.help import Formatter, described, metavar
from fedminimax.config import Config, values
from fedminimax.config.declaration import Setting
from fedminimax.config.settings import SETTINGS
from fedminimax.distributed.rank import this_rank
from fedminimax.errors import InputError, flag, suggestion


class Parser(argparse.ArgumentParser):
    """Treats `-` and `_` in flags alike, takes no abbreviations, and raises `InputError` instead of exiting."""

    def __init__(self, usage: str, description: str, add_help: bool = True) -> None:
        super().__init__(
            prog="fedminimax",
            usage=f"fedminimax {usage}",
            description=description,
            add_help=add_help,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=Formatter,
        )
        # No flag starts with a digit, so -1e-3 and -1,2 are values.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def add_settings(self, names: Collection[str]) -> None:
        self.add_argument("--config", metavar="FILE.toml", help="settings from a file; flags win over it")
        groups: dict[str, Any] = {}
        for name in names:
            setting = SETTINGS[name]
            title = setting.group if len(names) == len(SETTINGS) else "settings"  # A few need no headings.
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            groups[title].add_argument(flag(name), metavar=metavar(name), help=described(name), **_shape(setting))

    def parse(self, words: list[str]) -> dict[str, Any]:
        parsed, unknown = self.parse_known_args([_with_dashes(word) for word in words])
        if unknown and unknown[0].startswith("-"):
            typed = unknown[0].partition("=")[0]
            hint = suggestion(typed, self._option_string_actions) or " --help lists the flags."
            raise InputError(f"unknown flag {typed}.{hint}")
        if unknown:
            raise InputError(f"{unknown[0]!r} belongs to no flag. Join a list with commas, and put a command first.")
        return vars(parsed)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def config_from(parsed: dict[str, Any]) -> Config:
    settings: dict[str, Any] = {
        name: " ".join(value) if name.endswith("_args") else value for name, value in parsed.items()
    }
    path = settings.pop("config", None)
    return Config(**settings) if path is None else Config.from_file(path, **settings)


def is_leader() -> bool:
    """Known from the environment, before the ranks have met."""
    return this_rank().number == 0


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.lower().replace("_", "-") + equals + value if word.startswith("--") else word


def _shape(setting: Setting) -> dict[str, Any]:
    if setting.reader is values.boolean:
        return {"nargs": "?", "const": True}
    if setting.reader is values.keywords:
        return {"nargs": "+", "action": "extend"}
    return {}
