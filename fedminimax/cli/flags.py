"""A command's own arguments and the settings as flags, and how `--help` shows them."""

import argparse
import re
import shutil
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fedminimax.config import Config, values
from fedminimax.config.declaration import read_flag, read_named
from fedminimax.config.roles import Role
from fedminimax.config.settings import SETTINGS
from fedminimax.distributed.rank import this_rank
from fedminimax.errors import InputError, flag, suggestion

WIDEST = 120
# Where the flags' descriptions start.
COLUMN = 29

# Warnings print these flags for one column at a time, so a second one adds to the first.
ADDING_UP = {"recode", "missing", "drop_columns", "categorical", "numeric"}
BY_TYPE = {bool: "BOOL", int: "N", float: "NUMBER", Sequence[str]: "NAME,…", Sequence[int]: "N,…"}
BY_READER = {
    values.keywords: "NAME=VALUE…",
    values.duration: "TIME",
    values.interval: "LOW,HIGH",
    values.share: "SHARE",
    values.dataset: "NAME|PATH",
    values.path: "DIR",
    values.optional_file: "PATH",
}
# By the last word of a setting's name.
BY_WORD = {
    "lr": "RATE",
    "column": "COLUMN",
    "label": "COLUMN",
    **dict.fromkeys(("columns", "categorical", "numeric"), "COLUMN,…"),
    **dict.fromkeys(("positive", "missing"), "VALUE,…"),
    **dict.fromkeys(("share", "imratio"), "SHARE"),
    **dict.fromkeys(("folds", "steps", "seed"), "N"),
    **dict.fromkeys(("factor", "momentum"), "NUMBER"),
    "recode": "COLUMN:OLD=NEW,…",
    "header": "LINE",
    "init": "NAME|PATH",
}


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
        # The command's own arguments, as against settings: what a message calls each, its reader and its default.
        self._own: dict[str, tuple[str, values.Reader, Any]] = {}

    def add(
        self, name: str, metavar: str, help: str, read: values.Reader = str, default: Any = None, **shape: Any
    ) -> None:
        """With `nargs`, `read` takes the list of words. The help ends in the default."""
        action = self.add_argument(name, metavar=metavar, help=f"{help} [{default}]" if default else help, **shape)
        self._own[action.dest] = (name if action.option_strings else metavar, read, default)

    def add_switch(self, name: str, help: str) -> None:
        self._own[self.add_argument(name, action="store_true", help=help).dest] = (name, bool, False)

    def add_settings(self, names: Collection[str]) -> None:
        self.add_argument("--config", metavar="FILE.toml", help="settings from a file; flags win over it")
        groups: dict[str, Any] = {}
        for name in names:
            setting = SETTINGS[name]
            if Role.NO_FLAG in setting.roles:
                continue
            title = setting.group if len(names) == len(SETTINGS) else "settings"  # A few need no headings.
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            groups[title].add_argument(flag(name), metavar=metavar(name), help=described(name), **_shape(name))

    def parse(self, words: list[str]) -> dict[str, Any]:
        parsed, unknown = self.parse_known_args([_with_dashes(word) for word in words])
        if unknown and unknown[0].startswith("-"):
            typed = unknown[0].partition("=")[0]
            hint = suggestion(typed, self._option_string_actions) or " --help lists the flags."
            raise InputError(f"unknown flag {typed}.{hint}")
        if unknown:
            raise InputError(f"{unknown[0]!r} belongs to no flag. Join a list with commas, and put a command first.")
        found = vars(parsed)
        for name in found.keys() & ADDING_UP:
            found[name] = [item for typed in found[name] for item in read_flag(name, SETTINGS[name].reader, typed)]
        return found

    def read(self, words: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The command's own arguments, of which one that is left out and has no default is None, and the settings."""
        own, given = argparse.Namespace(), self.parse(words)
        for name, (shown, reader, default) in self._own.items():
            value = given.pop(name, default)
            setattr(own, name, None if value is None else read_named(shown, reader, value))
        return own, given

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See --help.")


def config_from(parsed: dict[str, Any]) -> Config:
    settings: dict[str, Any] = {
        name: " ".join(value) if name.endswith("_args") else value for name, value in parsed.items()
    }
    file = settings.pop("config", None)
    return Config(**settings) if file is None else Config.from_file(file, **settings)


def path(word: str) -> Path:
    return Path(values.path(word))


def is_leader() -> bool:
    """Known from the environment, before the ranks have met."""
    return this_rank().number == 0


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.lower().replace("_", "-") + equals + value if word.startswith("--") else word


def _shape(name: str) -> dict[str, Any]:
    setting = SETTINGS[name]
    if name in ADDING_UP:
        return {"action": "append"}
    if setting.reader is values.boolean:
        return {"nargs": "?", "const": True}
    if setting.reader is values.keywords:
        return {"nargs": "+", "action": "extend"}
    return {}


def metavar(name: str) -> str:
    """What stands for a setting's value."""
    by_word, by_reader = BY_WORD.get(name.rpartition("_")[2]), BY_READER.get(SETTINGS[name].reader)
    return by_word or by_reader or BY_TYPE.get(Config.__annotations__[name], "NAME")


def described(name: str) -> str:
    setting = SETTINGS[name]
    default = str(setting.default).lower() if isinstance(setting.default, bool) else setting.default
    return setting.help if default in (None, (), {}, "") else f"{setting.help} [{default}]"


class Formatter(argparse.HelpFormatter):
    """Wraps prose, but never at a flag's hyphen, and leaves a paragraph with indented lines as it is."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=COLUMN, width=min(shutil.get_terminal_size().columns, WIDEST))

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = (
            each if "\n  " in each else "\n".join(self._split_lines(each, width - len(indent)))
            for each in text.split("\n\n")
        )
        return textwrap.indent("\n\n".join(paragraphs), indent)

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        says_many = str(action.metavar).endswith("…")
        return str(action.metavar) if says_many else super()._format_args(action, default_metavar)
