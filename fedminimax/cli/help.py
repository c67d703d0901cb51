"""How flags are shown in `--help`, and its first screen, which is all of `-h`."""

import argparse
import shutil
import textwrap
from collections.abc import Mapping, Sequence

from fedminimax.cli.commands import COMMANDS
from fedminimax.config import Config, values
from fedminimax.config.catalog import TASKS
from fedminimax.config.settings import SETTINGS
from fedminimax.errors import flag

WIDEST = 120
# Where the flags' descriptions start.
COLUMN = 29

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
    "header": "LINE",
    "init": "NAME|PATH",
}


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


USAGE = "[COMMAND] [FLAGS]"
EXAMPLES = (
    "fedminimax --algorithm CODASCA",
    "fedminimax --task gan --dataset fashion-mnist --out runs/gan",
    "fedminimax --dataset visits.csv --label ill --client-column hospital",
    "torchrun --nproc_per_node=8 -m fedminimax --dataset mnist --rounds 100",
)
USUAL_SETTINGS = {
    "task": ", ".join(TASKS.names),
    "algorithm": "one of `fedminimax list algorithms`, or file.py:Class",
    "dataset": "a built-in one, a table, an .npz or a folder of images",
    "model": "one of `fedminimax list models`, or file.py:name",
    "clients": "how many share the data",
    "rounds": "how long to train",
    "primal_lr": "the model's rate; its adversary's is --dual-lr",
    "out": "the run's folder; give it again to resume",
}


def overview() -> str:
    commands = {name: command.summary for name, command in COMMANDS.items()}
    flags = {f"{flag(name)} {metavar(name)}": line for name, line in USUAL_SETTINGS.items()}
    flags["--dry-run"] = "check it all and print the settings, without training"
    paragraphs = (
        "Federated minimax learning: one process, or any number of ranks under torchrun.",
        "\n  ".join(("Examples:", *EXAMPLES)),
        _table("Commands, each with a --help of its own:", commands),
        _table("The flags that most runs need:", flags),
    )
    return "\n\n".join(paragraphs)


def _table(title: str, rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n  ".join((title, *(f"{name:<{width}}  {line}" for name, line in rows.items())))
